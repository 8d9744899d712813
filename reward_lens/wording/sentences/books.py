"""Notes on selection, the budget, the slope and the cost."""

OF_SELECTION = {
    "off_policy": "{name} learns off-policy from a replay buffer, so no transition has an "
    "advantage. Its record supports verify, replay and movement.",
    "no_advantages": "The record has no advantages. In SB3, finish a rollout buffer with the "
    "callback passed to learn(). In your own loop, call AuditWrapper.add_advantages.",
    "no_finite_advantage": "Every batch has an advantage that is not finite.",
    "broken_batches": "{count} batch(es) had an advantage that is not finite, and count as "
    "selecting nothing.",
    "infinite_rewards": "{count} group(s) had an infinite reward, first at step {step}, and count "
    "as selecting nothing.",
    "scheduled_weights": "The rewards' weights changed {count} times. Each step is split under its "
    "own, and the figures average over them.",
    "buffers": "Selection compares the transitions of one buffer, so a behaviour also counts as "
    "selected if it is common in the states that the critic undervalues.",
    "constant": "constant within every group",
    "collinear": "collinear with other features",
    "no_forecast": "This is the immediate pressure that these rewards would put on the recorded "
    "rollouts. It is no forecast: a policy trained on them would write other rollouts.",
    "one_run_each": "The intervals are for these two runs. Another seed could explore otherwise.",
    "guessed_scaling": "The record does not fix every weight, so its scaling may be a guess too.",
}
OF_THE_BOOKS = {
    "batch_budget": "The budget uses batch means alone. {reason}",
    "when_probed": "When probed: {reason}",
    "zero_u_stale": "Every update used a batch sampled from its own weights.",
    "zero_u_clip": "No ratio was clipped and no token was masked out of the loss.",
    "zero_u_KL": "The loss had no KL penalty.",
    "zero_u_entropy": "The loss had no entropy bonus.",
    "zero_u_curv": "The probes measured movement to first order.",
    "zero_u_value": "The value loss moves no layer of the policy.",
    "nothing_selects": "It is constant within every group, so nothing selects it.",
    "nothing_moved": "Nothing moved it in any probed span. Set probe_every=1.",
    "never_moved": "The weights never moved, so there was nothing to account for. Check the "
    "learning rate, the weights' type and that the loss has a gradient.",
    "seldom_moved": "The model changed in only {count} of the spans that were checked, and the "
    "test needs {fewest}. Train for longer, or set probe_every=1.",
    "masked_by_mismatch": "{share:.0%} of the rollouts were masked because the sampler's "
    "probabilities are not the trainer's, so they do not stand for the model. Mend that first.",
    "mostly_masked": "{share:.0%} of the rollouts were left out of the loss, so the check would "
    "rest on the few others. Raise the length cap, or stop masking completions that reach it.",
    "uncovered": "The probes cannot see {share:.0%} of the update, which went to parameters that "
    "they cannot score. Freeze those parameters for a run, or train adapters in their place.",
    "error_as_noise": "The probes and the trainer disagree by {share:.0%} of the update, which is "
    "too much to put down to noise. Check that the loss scores the distribution that was sampled, "
    "or try a run in float32 without top-k or top-p.",
    "dropout_as_noise": "Dropout adds noise of {share:.0%} of the update. Turn it off for a run.",
    "blind_to_rounding": "It moved by less than the gradients' rounding. Try a run in float32.",
    "blind_batches": "Batch means are too noisy to show a hidden force as large as the rewards' "
    "own. The check needs probes. {reason}",
    "no_prediction": "The record has no updates, so nothing is predicted.",
    "unweighted": "How this trainer's loss weights rollouts is not known, so nothing is predicted.",
    "rarely_varies": "It varies in too few groups to test. Train for longer.",
    "few_spans": "Only {count} span(s) were probed and the test needs {fewest}. Train for longer, "
    "or set probe_every=1.",
    "not_finite": "A probed update holds numbers that are not finite.",
    "few_batches": "The test needs {fewest} batches. Train for longer.",
    "no_scatter": "Groups of one batch never differ, so their error cannot be measured.",
    "needs_budget": "It needs the budget.",
    "few_independent": "It needs {fewest} unflagged probed spans, each with others apart from it "
    "to supply G, after an adaptive optimiser's first {warm_up} updates. This run has {count}. "
    "Train for longer, or set probe_every=1.",
    "unclear_metric": "The probes do not show G clearly enough. Train for longer, or lower "
    "probe_every.",
    "no_step_size": "The record has no updates, so no step size is known.",
    "needs_batches": "It needs {fewest} batches. Train for longer.",
    "none_predicted": "No feature was predicted to move.",
    "needs_neighbours": "It needs probes on consecutive batches.",
    "needs_halves": "It needs two groups a batch, or four rollouts in a group.",
    "rung_0": "Rung 0 assumes that all variation can be reached. Rung 2 measures it.",
    "scored": "Scored {count} rollouts of steps {first} to {last} at step {step}.",
    "other_steps": "Rollouts of other steps stand for this policy only if it moved little.",
}
