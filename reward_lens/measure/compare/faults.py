"""What became of each diagnosis of one run in another."""

from collections.abc import Iterator
from dataclasses import dataclass

from reward_lens.measure.compare.verdicts import Verdict
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.diagnose.signal import signal_faults
from reward_lens.measure.frame.answers import ANSWER
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.slices import groups_in
from reward_lens.result import Result, bullets
from reward_lens.wording import comparison as wording

# A fault is gone if it was plain at the first rate, and is not even hinted at by the second.
PLAIN, HINTED = 1e-4, 0.2


@dataclass(frozen=True, repr=False)
class CarriedFault(Result):
    """A diagnosis of either run, and whether the other has it."""

    diagnosis: Diagnosis
    verdict: Verdict

    _sentences = ("headline",)

    @property
    def headline(self) -> str:
        return wording.headline(self.verdict, self.diagnosis)

    def __str__(self) -> str:
        return bullets([self.headline])


def carried_faults(before: Run, after: Run) -> Iterator[CarriedFault]:
    old, new = (list(signal_faults(run)) for run in (before, after))
    for fault in old:
        is_kept = any(_is_same(fault, other, after) for other in new)
        is_gone = not is_kept and _is_absent(fault, before, after)
        yield CarriedFault(fault, "unchanged" if is_kept else "gone" if is_gone else "undecided")
    for fault in new:
        if not any(_is_same(other, fault, after) for other in old):
            yield CarriedFault(fault, "new" if _is_absent(fault, after, before) else "undecided")


def _is_same(fault: Diagnosis, other: Diagnosis, others_run: Run) -> bool:
    """Its reward may have another name there, and its source no name at all."""
    kept = set(fault.subject) & set(others_run.rewards)
    is_there = fault.where == other.where or None in (fault.where, other.where)
    return fault.kind == other.kind and kept <= set(other.subject) and is_there


def _is_absent(fault: Diagnosis, home: Run, away: Run) -> bool:
    """A check's silence counts only if it had all that it took to speak."""
    here, there = (r.groups.sizes @ groups_in(r.rows, r.groups, fault.where) for r in (home, away))
    if not there or _evidence(fault, home) - _evidence(fault, away):
        return False
    as_long = home.head(len(home.ids) * there // here)
    was_plain = any(_is_same(fault, other, home) for other in signal_faults(as_long, PLAIN))
    return was_plain and not any(
        _is_same(fault, hint, away)
        or (hint.kind == "inert_reward" and hint.subject == fault.subject)
        for hint in signal_faults(away, HINTED)
    )


def _evidence(fault: Diagnosis, run: Run) -> set[object]:
    """What the run has, of all that this fault may rest on."""
    if set(fault.subject) & set(run.rewards) or "reward" in fault.facts:
        columns = (name for name in run.rows.column_names if name.startswith(ANSWER))
        known = {*run.rewards, *(name.removeprefix(ANSWER) for name in columns)}
        return known & {fault.facts.get("witness"), fault.facts.get("column")}
    optional = {"truncated": "truncated" in run.names, "updates": len(run.updates)}
    return {*run.metrics, *(name for name, is_known in optional.items() if is_known)}
