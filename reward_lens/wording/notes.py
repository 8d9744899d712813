"""Notes on a result, and reasons why a number is absent. A ledger stores their codes and facts."""

from collections.abc import Mapping
from typing import Any

from reward_lens.result import Foremost

_FOREMOST = {
    "superseded": "A newer record lies beside this one, in {newer}. This is an older run.",
    "branch": "This is abandoned branch {number}: the run as it stood at step {step}, before a "
    "resume went back to a checkpoint.",
    "torn": "The record is torn, as by a power cut, and is read only up to step {step}.",
    "gap": "The record has a gap from step {since} to step {until}, where rows were lost.",
    "changed": "At step {step}, {changes}.",
    "stretches": "The {count} stretches are analysed apart, each under its own settings. A figure "
    "for the whole run averages over them.",
}
_OF_THE_RECORD = {
    "late_start": "The record begins at step {step}, and holds nothing of the run before that.",
    "fault": "The audit's {part} failed at step {step} ({error}).",
    "dropped": "The dataset column {column!r} was left out where it was not plain data, or took "
    "over {limit:,} bytes as JSON.",
    "abandoned": "A resume abandoned steps {first} to {last}, which are not counted. To analyse "
    "them, open branch {number}.",
    "unfinished": "The run has not ended: it is still going, or it was interrupted.",
    "outside_changes": "The weights changed outside the optimiser {count} time(s), first after "
    "step {step}.",
    "past_head": "The ledger goes on past the given head, which vouches for no more.",
    "other_run": "That checkpoint is of the run in {other}. Verify it against that record.",
    "unbound": "The record vouches for {bound}, and not for {unbound}.",
    "replayed_to_gap": "Nothing after that gap can be replayed.",
}
_PROBLEMS = {
    "no_ledger": "The ledger, {file}, is missing.",
    "broken_chain": "The ledger's chain breaks at line {line}, at step {step}: an entry was "
    "edited, removed or moved.",
    "altered": "The {table} of step {step} differ from the ledger.",
    "also_altered": "The {table} of step {step} differ from the ledger. "
    "So do {more} later entries.",
    "missing": "The {table} from step {step} on are missing or unreadable.",
    "surplus": "The {table} hold {count} row(s) past the ledger's end at step {step}.",
    "unknown_head": "The head {head} is not in the ledger, which ends at step {step}: its tail "
    "was cut off, it was rewritten, or the head is another run's.",
    "nothing_bound": "The record holds no digest of the weights saved at step {step}, so it "
    "cannot vouch for those in {checkpoint}.",
    "other_weights": "The weights in {checkpoint} are not those saved at step {step}. {files}",
}
_OF_AN_IMPORT = {
    "imported": "Imported as {format}: {rollouts:,} rollouts in {groups:,} groups over {steps:,} "
    "step(s). The ledger vouches for them only from the import on.",
    "no_updates_imported": "It has no updates, probes or token ids, so it cannot support paired "
    "movement, the budget, Lande's slope and rung 2.",
    "one_step_imported": "With one step it shows no movement at all.",
    "lone_groups": "{count:,} group(s) have one rollout, and add nothing to selection.",
    "advantages_computed": "Advantages were computed as GRPO's: the group's z-score of reward.",
    "no_scaling_fits": "No usual scaling of the rewards gives the advantages, so selection is not "
    "split by reward.",
    "blocks_unweighted": "Groups are blocks of {size} rows, whose advantages sum to 0. No weights "
    "reproduce those advantages in just one way, so selection is not split by reward.",
    "blocks_weighted": "Groups are blocks of {size} rows. The logged advantages are reproduced by "
    "{scaling} and weights in the ratio {weights}.",
    "latest_batch_only": "TRL logs only the latest batch at each logging step, and an evaluation "
    "at that step overwrites it.",
    "steps_less_one": "Steps here are the logged ones less 1.",
    "grouped_by": "Groups are the rows of a step that share {column!r}.",
    "roles": "Columns were read as: {roles}.",
    "equal_weights": "The rewards were added with equal weights.",
    "total_is_sum": "On every row {total} is the sum of {weights}.",
    "total_is_no_sum": "No one weighting of {parts} adds up to {total}, so they are kept as "
    "features and selection is not split among them.",
}
_WHY_NOT_PROBED = {
    "probes_off": 'The run was recorded with probe_every=0. Leave it at "auto".',
    "no_sampling": "Greedy and beam search have no sampling probabilities to score. "
    "Sample instead.",
    "prompt_tuning": "Prompt tuning cannot be probed. Use LoRA or full fine-tuning.",
    "old_fsdp": "This torch's FSDP2 cannot recover from a failed probe. Upgrade torch.",
    "opaque_engine": "DeepSpeed and FSDP1 runs are neither probed nor digested. Use DDP or FSDP2.",
    "sharded": "FSDP2 hides the gradients of the loss's parts. DDP gives the full budget.",
    "unknown_optimizer": "{name}'s step cannot be rebuilt. Use Adam, AdamW, RMSprop or SGD.",
    "reentrant": "Reentrant checkpointing hides the loss's parts. Set use_reentrant=False.",
    "untrained": "Nothing was trained.",
    "own_loop": "A hand-written loop is not probed.",
    "other_algorithm": "Only PPO and A2C are probed, not {name}.",
    "lone_transition": "A buffer of one transition has nothing to compare. Raise n_steps.",
    "state_noise": "With use_sde the actions are not drawn from the policy's own probabilities.",
    "short_ppo": "Splitting all of PPO's minibatch updates costs more than a training iteration, "
    "so by default only a long run has a budget. Set probe_every=4 to get one.",
    "not_yet_probed": "No span has been probed yet. Train for longer.",
    "rollouts_alone": "The record holds rollouts alone.",
}
_OF_SELECTION = {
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
    "guessed_scaling": "The record does not fix every weight, so its scaling may be a guess too.",
}
_OF_MOVEMENT = {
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
    "unscored": "Parameters that the probe cannot score held up to {share:.2%} of a span's squared "
    "update. Batch means stand in where that is above 1%, and the budget leaves them out.",
    "truncated_sampling": "Sampling was truncated (top-k, top-p or min-p), so the paired spans "
    "hold the kept tokens fixed. Totals and curves come from batch means.",
    "disputed": "The two routes disagree on {features}, so the interval covers both. Prompts or "
    "rewards that change during the run move batch means, but not the policy.",
    "dropout": "Dropout was on while sampling and the probes score without it, so the paired route "
    "is approximate. With the model's dropout at 0 it is exact.",
}
_OF_THE_BOOKS = {
    "batch_budget": "The budget uses batch means alone. {reason}",
    "when_probed": "When probed: {reason}",
    "zero_u_stale": "Every update used a batch sampled from its own weights.",
    "zero_u_clip": "No ratio was clipped and no token was masked out of the loss.",
    "zero_u_KL": "The loss had no KL penalty.",
    "zero_u_entropy": "The loss had no entropy bonus.",
    "zero_u_value": "The value loss moves no layer of the policy.",
    "nothing_selects": "It is constant within every group, so nothing selects it.",
    "nothing_moved": "Nothing moved it in any probed span. Set probe_every=1.",
    "no_prediction": "The record has no updates, so nothing is predicted.",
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
_OF_RECORDING = {
    "fault_ends": "The audit's {part} failed at step {step}: {message}. The record ends here, and "
    "training is unaffected.",
    "fault_passes": "The audit's {part} failed at step {step}: {message}. Recording goes on, and "
    "training is unaffected.",
    "failed": "The audit's {part} failed.",
    "disk_full": "The disk refused a write at step {step}: {reason}. Training is unaffected, and "
    "recording goes on as soon as the disk takes writes again.",
    "no_checkpoint": "No record holds this checkpoint, so a new one begins in {path}.",
    "earlier_run": "{earlier} holds an earlier run. This one is recorded in {path}.",
    "resumed_torn": "The record was torn after step {last}, and goes on from step {step}. "
    "The torn files are kept in {kept}.",
}
_SENTENCES = (
    _FOREMOST
    | _OF_THE_RECORD
    | _PROBLEMS
    | _OF_AN_IMPORT
    | _WHY_NOT_PROBED
    | _OF_SELECTION
    | _OF_MOVEMENT
    | _OF_THE_BOOKS
    | _OF_RECORDING
)

Coded = dict[str, Any]


def say(code: str, **facts: Any) -> str:
    sentence = _SENTENCES[code].format(**facts).strip()
    return Foremost(sentence) if code in _FOREMOST else sentence


def coded(code: str, **facts: Any) -> Coded:
    """A note in the form that a ledger stores."""
    return {"code": code, **facts}


def recalled(stored: Coded | str) -> str:
    """A ledger's note. Format 1 stored the sentence, and a later version may know more codes."""
    if isinstance(stored, str):
        return stored
    return say(**stored) if stored["code"] in _SENTENCES else str(stored)


def changes(step: int, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A note on the values that differ, if any do."""
    differing = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    told = [_change(name, before.get(name), after.get(name)) for name in differing]
    return [say("changed", step=step, changes=", and ".join(told))] if told else []


def weighting(weights: Mapping[str, float]) -> str:
    return ", ".join(
        f"{weight:g} × {name}" if weight == weight else f"{name} (constant, weight unknown)"
        for name, weight in weights.items()
    )


def _change(name: str, old: Any, new: Any) -> str:
    old, new = (
        "unset" if value is None else f"{value:g}" if isinstance(value, float) else repr(value)
        for value in (old, new)
    )
    return f"{name} changed" if len(old + new) > 60 else f"{name} changed from {old} to {new}"
