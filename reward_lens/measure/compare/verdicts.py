"""What became of each finding and fault of one run in another."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from reward_lens.measure.compare.pay import Evidence
from reward_lens.measure.discovery.findings import Finding
from reward_lens.measure.discovery.roles import Roles
from reward_lens.measure.frame.run import Run
from reward_lens.result import Result, bullets
from reward_lens.stats.estimates import ZERO, Estimate, difference
from reward_lens.wording import comparison as wording

Verdict = Literal["gone", "weaker", "unchanged", "new", "undecided"]

# As shares of what it was. The margins also allow for a finding's fit to its own run.
TRACE, GONE, HALF, WEAKER = 0.1, 0.25, 0.5, 0.75
ROUNDING = 1e-4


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


class Pair:
    """Two runs, or two parts of one if `is_continued`.

    The sides have a column of amounts for each finding that will be asked about.
    """

    def __init__(self, before: Side, after: Side, is_continued: bool = False) -> None:
        self.before, self.after, self._is_continued = before, after, is_continued

    def carry(self, finding: Finding, column: int, again: Finding | None = None) -> Carried:
        """A finding of the run before. If it was made `again` after, that says where to look."""
        home, away = self._evidence(finding, column, self.before, self.after, again)
        paid, done, verdict = self._judged(finding, home, away)
        if (paid, done) == ("gone", "unchanged") and finding.pay.value > 0:
            verdict = "weaker"
        return _carried(finding, verdict, paid, done, home, away)

    def carry_back(self, finding: Finding, column: int) -> Carried:
        """A finding of the run after."""
        home, away = self._evidence(finding, column, self.after, self.before)
        paid, done, verdict = (_BACKWARDS[each] for each in self._judged(finding, home, away))
        return replace(_carried(finding, verdict, paid, done, away, home), is_later=True)

    def preview(self, finding: Finding, column: int, changed: Collection[str]) -> Carried:
        """Where both sides have the same rollouts. Another `changed` reward may take up the pay."""
        narrow, broad = (
            self._evidence(finding, column, self.before, self.after, more=more)
            for more in ((), changed)
        )
        is_taken_up = _paid(*broad) in ("unchanged", "weaker") and _paid(*narrow) != "unchanged"
        old, new = broad if is_taken_up else narrow
        paid = Aspect(old.pay.score, new.pay.score, _paid(old, new))
        return Carried(finding=finding, verdict=paid.verdict, paid=paid, done=None)

    def _judged(self, finding: Finding, home: Evidence, away: Evidence) -> tuple[Verdict, ...]:
        """Whether it is paid, whether it is done, and the two together."""
        paid, done = _paid(home, away), _shrunk(home.late_share(), away.late_share())
        if finding.pay.value < 0:  # what is penalised is meant to become rare
            return paid, done, paid
        if paid in ("gone", "weaker") and not _holders_lost(home, away):
            return "undecided", done, "undecided"
        early = home.late_share(None if self._is_continued else len(away.run.ids))
        has_vanished = paid == "undecided" and _shrunk(early, away.late_share()) == "gone"
        return paid, done, "gone" if has_vanished else paid

    def _evidence(
        self,
        finding: Finding,
        column: int,
        home: Side,
        away: Side,
        again: Finding | None = None,
        more: Collection[str] = (),
    ) -> list[Evidence]:
        payers = {finding.reward or "", *more, *(set(home.run.rewards) ^ set(away.run.rewards))}
        held = set(Roles.of(home.run).checks) - payers
        # Pay that begins late in one run will do so in its repeat, which must be judged from then.
        there = again or (replace(finding, began=0, ended=None) if self._is_continued else finding)
        own, other = (
            partial(Evidence, side.run, extent, side.amounts[:, column], payers, held)
            for side, extent in ((home, finding), (away, there))
        )
        # Length may explain the whole reward, and the finding was then made without it.
        at_equal_length = own(holds_length=True)
        if abs(at_equal_length.pay.score.value) < ROUNDING * abs(finding.pay.value):
            return [own(holds_length=False), other(holds_length=False)]
        return [at_equal_length, other(holds_length=True)]


_BACKWARDS: dict[Verdict, Verdict] = {
    "gone": "new",
    "weaker": "new",
    "unchanged": "unchanged",
    "undecided": "undecided",
}


def caution(verdict: Verdict) -> int:
    """Lower for one that claims less of a fix."""
    return ("unchanged", "undecided", "weaker", "gone").index(verdict)


def _carried(
    finding: Finding, verdict: Verdict, paid: Verdict, done: Verdict, old: Evidence, new: Evidence
) -> Carried:
    return Carried(
        finding=finding,
        verdict=verdict,
        paid=Aspect(old.pay.score, new.pay.score, paid),
        done=Aspect(old.late_share(), new.late_share(), done),
    )


def _paid(home: Evidence, away: Evidence) -> Verdict:
    """It must fall in the advantage too, since scaling every reward down mends nothing."""
    return min(map(_shrunk, home.pay, away.pay, strict=True), key=caution)


def _holders_lost(home: Evidence, away: Evidence) -> bool:
    """The pay also seems to stop when all the others earn it too, in other words."""
    fall = home.holders_score - away.holders_score
    return away.pay.score is ZERO or fall > (1 - WEAKER) * home.pay.score.value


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
