"""Notes on a result, and reasons why a number is absent. A ledger stores their codes and facts."""

from collections.abc import Mapping
from typing import Any

from reward_lens.result import Foremost
from reward_lens.wording.sentences.books import OF_SELECTION, OF_THE_BOOKS
from reward_lens.wording.sentences.movement import OF_MOVEMENT
from reward_lens.wording.sentences.probes import WHY_NOT_PROBED

_FOREMOST = {
    "superseded": "A newer record lies beside this one, in {newer}. This is an older run.",
    "branch": "This is abandoned branch {number}: the run as it stood at step {step}, before a "
    "resume went back to a checkpoint.",
    "torn": "The record is torn, as by a power cut, and is read only up to step {step}.",
    "gap": "The record has a gap from step {since} to step {until}, where rows were lost.",
    "added_beside": "{name!r} was added beside {near!r}, which still counts. To replace it, "
    "give the new reward the name {near!r}.",
    "changed": "At step {step}, {changes}.",
    "stretches": "The {count} stretches are analysed apart, each under its own settings. A figure "
    "for the whole run averages over them.",
}
_OF_THE_RECORD = {
    "late_start": "The record begins at step {step}, and holds nothing of the run before that.",
    "stopped": "stop_when ended training at step {step}, on a warning of kind {warning}.",
    "fault": "The audit's {part} failed at step {step} ({error}).",
    "dropped": "The dataset column {column!r} was left out where it was not plain data, or took "
    "over {limit:,} bytes as JSON.",
    "abandoned": "A resume abandoned steps {first} to {last}, which are not counted. To analyse "
    "them, open branch {number}.",
    "reread": "Steps {first} to {last} were read again, because their files or what those show "
    "changed. Their first reading is not counted, and is branch {number}.",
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
    "latest_turn_only": "ms-swift logs only the latest batch at each logging step, and of a "
    "conversation only the model's last turn is taken as its text.",
    "evaluations_left_out": "What an evaluation logged at step(s) {steps} was left out.",
    "rows_held_out": "{count:,} row(s) that {column!r} marks as evaluation were left out. To keep "
    "them, rename that column.",
    "traces_left_out": "{count:,} trace(s) {which} were left out.",
    "last_outputs_only": "Where a rollout has several outputs, verl compares only the last, so "
    "{count:,} earlier one(s) were left out.",
    "effective_only": "These are only the rollouts that passed the trainer's filters, so rates "
    "and trends may differ from those of all that were sampled.",
    "other_turns": "Some completions hold turns of a tool or a user, known by their tags or role "
    "names. Those are kept in the messages, and left out of the model's text.",
    "weights_folded_in": "The weight of {reward} differs between rollouts, so its scores here are "
    "the weighted ones.",
    "file_cut": "{file} stops short, so its last step was left out.",
    "grouped_by_row": "Groups are the completions that one row lists for one prompt.",
    "grouped_by_line": "Each line is a group, and its prompt is what its conversations share.",
    "grouped_as_traced": "Groups are an agent's traces of a step that share a group, or else a "
    "task.",
    "steps_less_one": "Steps here are the logged ones less 1.",
    "grouped_by": "Groups are the rows of a step that share {column!r}.",
    "roles": "Columns were read as: {roles}.",
    "equal_weights": "The rewards were added with equal weights.",
    "total_is_sum": "On every row {total} is the sum of {weights}.",
    "total_is_no_sum": "No one weighting of {parts} adds up to {total}, so they are kept as "
    "features and selection is not split among them.",
}
_OF_RECORDING = {
    "not_finite": "The reward at timestep {timestep:,} is not a finite number, which will ruin "
    "the weights.",
    "saved": "stop_when ended training. The model is in {file}.",
    "fault_ends": "The audit's {part} failed at step {step}: {message}. The record ends here, and "
    "training is unaffected.",
    "fault_passes": "The audit's {part} failed at step {step}: {message}. Recording goes on, and "
    "training is unaffected.",
    "failed": "The audit's {part} failed.",
    "gives_rollouts": "This run can have rollouts, rewards, advantages, findings and warnings, "
    "but no update digests, paired movement or budget. {reason}",
    "gives_digests": "This run can have rollouts, rewards, advantages, findings, warnings and "
    "update digests, but no paired movement or budget. {reason}",
    "gives_movement": "This run can have rollouts, rewards, advantages, findings, warnings, update "
    "digests and paired movement, but no budget. {reason}",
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
    | WHY_NOT_PROBED
    | OF_SELECTION
    | OF_MOVEMENT
    | OF_THE_BOOKS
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
    told = [change(name, before.get(name), after.get(name)) for name in differing]
    return [say("changed", step=step, changes=", and ".join(told))] if told else []


def weighting(weights: Mapping[str, float]) -> str:
    return ", ".join(
        f"{weight:g} × {name}" if weight == weight else f"{name} (constant, weight unknown)"
        for name, weight in weights.items()
    )


def change(name: str, old: Any, new: Any) -> str:
    old, new = (
        "unset" if value is None else f"{value:g}" if isinstance(value, float) else repr(value)
        for value in (old, new)
    )
    return f"{name} changed" if len(old + new) > 60 else f"{name} changed from {old} to {new}"
