"""What became of each finding and fault of one run in another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from reward_lens.measure.compare.pay import Evidence
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.diagnose.signal import signal_faults
from reward_lens.measure.discovery.findings import Finding
from reward_lens.measure.discovery.roles import Roles
from reward_lens.measure.frame.run import Run
from reward_lens.result import Result, bullets
from reward_lens.stats.estimates import Estimate, difference
from reward_lens.wording import comparison as wording

Verdict = Literal["gone", "weaker", "unchanged", "new", "undecided"]

# As shares of what it was. The margins also allow for a finding's fit to its own run.
TRACE, GONE, HALF, WEAKER = 0.1, 0.25, 0.5, 0.75
# A fault is gone if it was plain at the first rate, and is not even hinted at by the second.
PLAIN, HINTED = 1e-4, 0.2


class Side(NamedTuple):
    """A run, and the amount of each finding's behaviour in its rollouts."""

    run: Run
    amounts: np.ndarray


@dataclass(frozen=True)
class Aspect:
    before: Estimate
    after: Estimate
    verdict: Verdict


@dataclass(frozen=True, repr=False)
class Carried(Result):
    """A finding of either run, measured in both.

    Attributes:
        paid: What its reward pays for it, times that reward's weight. A reward that only one of
            the runs has is counted in.
        done: Its share of the answers as each run ended. None in a preview.
        is_later: Whether it is a finding of the run after.
    """

    finding: Finding
    verdict: Verdict
    paid: Aspect
    done: Aspect | None
    is_later: bool = False

    _sentences = ("headline", "evidence")

    @property
    def headline(self) -> str:
        return wording.headline(self.verdict, self.finding)

    @property
    def evidence(self) -> str:
        return wording.evidence(self)

    def __str__(self) -> str:
        return bullets([f"{self.headline} {self.evidence}"])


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


class Pair:
    """Two runs, or two parts of one if `is_continued`.

    The sides have a column of amounts for each finding that will be asked about.
    """

    def __init__(self, before: Side, after: Side, is_continued: bool = False) -> None:
        self.before, self.after, self._is_continued = before, after, is_continued

    def carry(self, finding: Finding, column: int, is_later: bool = False) -> Carried:
        """A finding that `is_later` was made after, and is judged backwards."""
        sides = (self.after, self.before) if is_later else (self.before, self.after)
        home, away = self._evidence(finding, column, *sides)
        paid, done = _paid(home, away), _shrunk(home.late_share(), away.late_share())
        if finding.pay.value < 0:  # what is penalised is meant to become rare
            verdict = paid
        elif paid == "undecided":
            early = home.late_share(None if self._is_continued else len(away.run.ids))
            verdict = "gone" if _shrunk(early, away.late_share()) == "gone" else paid
        else:
            verdict = "weaker" if (paid, done) == ("gone", "unchanged") and not is_later else paid
        if is_later:
            home, away = away, home
            verdict, paid, done = (_BACKWARDS[each] for each in (verdict, paid, done))
        return Carried(
            finding=finding,
            verdict=verdict,
            paid=Aspect(home.pay.score, away.pay.score, paid),
            done=Aspect(home.late_share(), away.late_share(), done),
            is_later=is_later,
        )

    def preview(self, finding: Finding, column: int) -> Carried:
        """Where both sides have the same rollouts."""
        old, new = self._evidence(finding, column, self.before, self.after)
        paid = Aspect(old.pay.score, new.pay.score, _paid(old, new))
        return Carried(finding=finding, verdict=paid.verdict, paid=paid, done=None)

    def faults(self) -> Iterator[CarriedFault]:
        before, after = self.before.run, self.after.run
        old, new = _faults(before), _faults(after)
        for key, fault in old.items():
            yield CarriedFault(fault, "unchanged" if key in new else _absence(key, before, after))
        for key, fault in new.items():
            if key not in old:
                yield CarriedFault(fault, _BACKWARDS[_absence(key, after, before)])

    def _evidence(self, finding: Finding, column: int, home: Side, away: Side) -> list[Evidence]:
        payers = {finding.reward or "", *(set(home.run.rewards) ^ set(away.run.rewards))}
        held = set(Roles.of(home.run).checks) - payers
        # Pay that begins late in one run will do so in its repeat, which must be judged from then.
        steps = finding.began, math.inf if finding.ended is None else finding.ended
        elsewhere = (0, math.inf) if self._is_continued else steps
        return [
            Evidence(side.run, finding, side.amounts[:, column], payers, held, own)
            for side, own in ((home, steps), (away, elsewhere))
        ]


_BACKWARDS: dict[Verdict, Verdict] = {
    "gone": "new",
    "weaker": "new",
    "unchanged": "unchanged",
    "undecided": "undecided",
}
_CAUTIOUS_FIRST: Sequence[Verdict] = ("unchanged", "undecided", "weaker", "gone")


def _paid(home: Evidence, away: Evidence) -> Verdict:
    """It must fall in the advantage too, since scaling every reward down mends nothing."""
    verdict = min(map(_shrunk, home.pay, away.pay, strict=True), key=_CAUTIOUS_FIRST.index)
    # Once it has spread, those that seem to lack it may only have other words for it. They are
    # then paid as much, and only the holders' own scores can show that the pay has stopped.
    if verdict in ("gone", "weaker") and difference(away.share, home.share).low > 0:
        fall = difference(home.holders_score, away.holders_score).value
        is_sure = fall / home.pay.score.value > 1 - WEAKER or home.pay.score.value < 0
        return verdict if is_sure or away.pay.score.stderr == 0 else "undecided"
    return verdict


def _shrunk(old: Estimate, new: Estimate) -> Verdict:
    def beyond(share: float) -> float:
        """1 if it is clearly over this share of what it was, −1 if clearly under, and else 0."""
        gap = difference(new, old, share)
        return np.sign(gap.value * old.value) if gap.excludes_zero() else 0

    if not old.excludes_zero():
        return "undecided"
    if beyond(GONE) < 0 and beyond(TRACE) <= 0:
        return "gone"
    return "weaker" if beyond(WEAKER) < 0 else "unchanged" if beyond(HALF) > 0 else "undecided"


def _faults(run: Run, *rate: float) -> dict[object, Diagnosis]:
    return {fault.key: fault for fault in signal_faults(run, *rate)}


def _absence(key: object, home: Run, away: Run) -> Verdict:
    """A check's silence counts only if it would have spoken in as many rollouts."""
    was_plain = key in _faults(home.head(len(away.ids)), PLAIN)
    return "gone" if was_plain and key not in _faults(away, HINTED) else "undecided"
