"""What a run pays for a behaviour that was found in it or in another, and how often it is done."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from reward_lens.measure.discovery.behaviours import Behaviour
from reward_lens.measure.discovery.findings import Finding
from reward_lens.measure.discovery.roles import Roles
from reward_lens.measure.discovery.targets import Target
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.blocks import TextBlock
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.slices import groups_in
from reward_lens.stats.estimates import UNKNOWN, ZERO, Estimate, ratio_of_sums

LATE = 4  # the last of this many parts of a run shows how it ended
FEWEST_LATE = 15  # groups
LEAST_CONTRAST = 3  # about as many rollouts that differ from the rest of their groups


class Pay(NamedTuple):
    """What the behaviour adds to the weighted scores, and to their part of the advantage."""

    score: Estimate
    advantage: Estimate


def amounts_in(behaviours: list[tuple[Behaviour, bool]], block: TextBlock) -> np.ndarray:
    """A column for each behaviour: whether a rollout shows it, or if flagged how often."""
    texts = Texts.of(block.rows)
    columns = [b.strength(texts) if is_counted else b.over(texts) for b, is_counted in behaviours]
    return np.array(columns, np.float32).reshape(-1, len(texts)).T


class Evidence:
    """One run's rollouts in a finding's slice of the data. Pay is judged over its steps.

    Args:
        amounts: Of the behaviour, in each of the run's rollouts.
        payers: The rewards whose weighted sum is judged.
        held: Those that are held fixed, along with length if it `holds_length`.
    """

    def __init__(
        self,
        run: Run,
        finding: Finding,
        amounts: np.ndarray,
        payers: Collection[str],
        held: Collection[str],
        holds_length: bool,
    ) -> None:
        self.run, self._amounts, self._holds_length = run, amounts, holds_length
        self._groups = groups_in(run.rows, run.groups, finding.where)
        self._columns: dict[str | None, np.ndarray] = {
            name: scores
            for name, scores in zip(run.rewards, run.scores.T, strict=True)
            if name in held
        }
        self._score = self._part = run.advantage
        is_counted = np.ones(len(run.ids), bool)
        if finding.reward is not None and run.rewards:
            own = np.isin(run.rewards, list(payers))
            scores, weights = run.scores[:, own], np.nan_to_num(run.weights[:, own], nan=1.0)
            is_counted = (~np.isnan(scores) & (weights != 0)).any(1)
            self._score = np.nansum(scores * weights, 1)
            if not np.isnan(run.weights[:, own]).any():
                self._part = sum((run.parts[n] for n in payers if n in run.parts), 0 * self._part)
        step = run.rows["step"].to_numpy()
        last = step[-1] if finding.ended is None else finding.ended
        is_judged = self._groups[run.groups.index] & (finding.began <= step) & (step <= last)
        is_judged &= ~run.broken
        self._rows = np.flatnonzero(is_judged & is_counted)
        self._is_taken_out = is_judged.any() and not len(self._rows)

    @cached_property
    def pay(self) -> Pay:
        run, rows = self.run, self._rows
        if self._is_taken_out:
            return Pay(ZERO, ZERO)
        if not len(rows):
            return Pay(UNKNOWN, UNKNOWN)
        target = Target(
            run=run,
            chosen=rows,
            stretch=run.stretches[-1]._replace(rows=slice(0, len(run.ids))),
            reward=None,
            columns=self._columns | {None: self._score},
            held=list(self._columns),
            roles=Roles([], [], []),
        )
        fit = target.fit(
            np.hstack([target.others, target.length]) if self._holds_length else target.others
        )
        own = fit.own(self._amounts[rows])
        if (contrast := own @ own) < LEAST_CONTRAST or fit.dof < 2:
            return Pay(UNKNOWN, UNKNOWN)

        def slope(outcome: np.ndarray) -> Estimate:
            """A few rollouts that happen to agree must not pass for certainty."""
            found = fit.estimate(own, outcome)
            left = fit.own(outcome) - found.value * own
            variance = max(found.stderr**2, left @ left / fit.dof / contrast)
            return Estimate.of(found.value, variance, found._dof)

        return Pay(slope(target.raw), slope(self._part[rows]))

    @cached_property
    def holders_score(self) -> float:
        scores = self._score[self._rows[self._amounts[self._rows] > 0]]
        return float(scores.mean()) if len(scores) else np.nan

    def late_share(self, rollouts: int | None = None) -> Estimate:
        """As the run ended, or as it stood after this many rollouts."""
        groups = self._groups & (self.run.groups.starts < (rollouts or len(self.run.ids)))
        return late_mean(self.run, self._amounts > 0, groups, least_variance=1).within(0, 1)


def late_mean(
    run: Run, values: np.ndarray, groups: np.ndarray | bool = True, least_variance: float = 0.0
) -> Estimate:
    """The mean in the last quarter of these groups."""
    values = values.astype(float)
    counts = run.groups.count(values)
    (present,) = np.nonzero(groups & (counts > 0))
    late = present[-max(len(present) // LATE, FEWEST_LATE) :]
    return ratio_of_sums(run.groups.sum(np.nan_to_num(values))[late], counts[late], least_variance)
