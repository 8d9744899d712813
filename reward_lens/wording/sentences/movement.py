"""Notes on how movement was measured."""

OF_MOVEMENT = {
    "batch_alone": "Movement comes from batch means alone. {reason}",
    "batch_alone_drifting": "Movement comes from batch means alone, which also move when the "
    "policy reaches other states. {reason}",
    "fixed_states": "Movement holds the state distribution fixed: each span is the change in what "
    "the policy does in the states of the buffer that ends it. The batch route does not.",
    "unmeasured": "The {count} update(s) after step {step} are unmeasured.",
    "one_batch": "It takes two batches.",
    "spans_too_long": "The spans were too long for the paired route. Lower probe_every.",
    "spans_apart": "The probed spans leave gaps, as after loading a model.",
    "some_too_long": "In {count} of {spans} probed spans the policy moved too far for the paired "
    "route, so batch means stand in there. A smaller probe_every shortens them.",
    "few_scored": "Probes scored only {share:.0%} of their rollouts, which widens the intervals. "
    "Tied groups and a strong KL penalty do this. Set probe_every=1 to score them all.",
    "unscored": "Parameters that the probe cannot score held up to {share:.2%} of a span's squared "
    "update. Batch means stand in where that is above 1%, and the budget leaves them out.",
    "truncated_sampling": "Sampling was truncated (top-k, top-p or min-p), so the paired spans "
    "hold the kept tokens fixed. Totals and curves come from batch means.",
    "disputed": "The two routes disagree on {features}, so the interval covers both. Prompts or "
    "rewards that change during the run move batch means, but not the policy.",
    "sampler_weighted": "Another engine sampled. Movement is that of the trainer's policy, with "
    "rollouts weighted for the difference.",
    "cannot_weight": "The probes need rollouts that stand for the trainer's policy.",
    "sampler_too_far": "The sampler's probabilities are too far from the trainer's to correct for. "
    "Movement is that of the sampler's rollouts, and its intervals may not hold the trainer's.",
    "sampler_unknown": "Another engine sampled and gave no probabilities. Movement takes it to "
    "match the trainer's policy, and its intervals may not hold if it does not.",
    "dropout": "Dropout was on, and the probes cannot see the masks that sampled, so the paired "
    "route is approximate. With the model's dropout at 0 it is exact.",
}
