"""One feature's movement: by the batch route, and with the paired route joined to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, overload

import numpy as np

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.blend import Blend
from reward_lens.measure.movement.curve import Curve, traced
from reward_lens.measure.movement.levels import Levels, knots_of
from reward_lens.measure.movement.paired import Changes, PairedSpans
from reward_lens.result import Result, table
from reward_lens.stats.estimates import UNKNOWN, Estimate, satterthwaite

DISAGREEMENT_RATE = 0.01  # how often a run's routes are said to disagree when they do not


@dataclass(frozen=True, repr=False)
class Span(Result):
    """z(θ_stop) − z(θ_start). A `flag` says why the estimate is not to be trusted."""

    start: int
    stop: int
    change: Estimate
    flag: str | None

    def __str__(self) -> str:
        flag = f" ({self.flag})" if self.flag else ""
        return f"steps {self.start} to {self.stop}: {self.change}{flag}"


class Spans(Sequence[Span]):
    """Builds each span when it is asked for, as a long run has very many."""

    def __init__(self, changes: Changes, dof: np.ndarray, flags: Sequence[str | None]) -> None:
        self._changes, self._dof, self._flags = changes, dof, flags

    def __len__(self) -> int:
        return len(self._flags)

    @overload
    def __getitem__(self, index: int) -> Span: ...
    @overload
    def __getitem__(self, index: slice) -> list[Span]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, stop, value, variance, bias = (column[index] for column in self._changes)
        change = Estimate.of(value, variance + bias**2, self._dof[index])
        return Span(int(start), int(stop), change, self._flags[index])

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


@dataclass(frozen=True, repr=False, kw_only=True)
class FeatureMovement(Result):
    """How far one feature's mean under the policy moved, from the first batch to the last.

    Attributes:
        total: The best estimate, from the routes that `route` names. `curve` ends on it.
        paired: The sum of the unflagged paired spans. None without probes.
        batch: The total from batch means alone.
        agreement: Paired less batch route over the same spans. It should include 0.
        spans: The probed spans, or without probes the differences of consecutive batch means.
        by_reward: Each reward function's push, summed over the probed updates.
    """

    total: Estimate
    route: Literal["combined", "paired", "batch", "disputed"] = "batch"
    paired: Estimate | None = None
    batch: Estimate
    agreement: Estimate | None = None
    curve: Curve
    spans: Sequence[Span]
    by_reward: Mapping[str, Estimate] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [(f"total ({self.route})", self.total), ("batch route", self.batch)]
        rows += [("paired route", self.paired)] if self.paired else []
        rows += [(f"probed push of {name}", push) for name, push in self.by_reward.items()]
        return table(("", "estimate [95% interval]"), rows)


class Routes:
    """The estimates of feature `i`'s movement."""

    def __init__(self, run: Run, means: BatchMeans, i: int) -> None:
        self.run, self.means, self.i = run, means, i
        values = run.values[:, i]
        self.bounds = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        levels = means.levels(i)
        self.alone = levels and levels.within(*self.bounds)

    def by_batch(self) -> FeatureMovement:
        if not self.alone:
            return FeatureMovement(total=UNKNOWN, batch=UNKNOWN, curve=Curve(), spans=())
        means, count = self.means, len(self.means.steps) - 1
        steps, value, variance = means.steps, means.mean[:, self.i], means.variance[:, self.i]
        errors = variance[1:] + variance[:-1], np.zeros(count)
        changes = Changes(steps[:-1], steps[1:], np.diff(value), *errors)
        spans = Spans(changes, np.full(count, means.dof[self.i]), [None] * count)
        curve, total = traced(self.alone, self.bounds)
        return FeatureMovement(total=total, batch=total, curve=curve, spans=spans)

    def combined(self, paired: PairedSpans) -> FeatureMovement:
        """Both routes, where they agree and the probes can be trusted."""
        if not (alone := self.alone):
            return self.by_batch()
        changes, usable = paired.changes(self.i), self._usable(paired)
        result = replace(self.by_batch(), spans=Spans(changes, paired.dof, paired.flags))
        if not usable.any():
            return result
        changes = changes.only(usable)
        dof = satterthwaite(changes.variance, paired.own_dof[usable])
        result = replace(result, paired=_sum_of(changes, dof))
        if not (covered := changes.covers(alone.steps)).any():
            return result
        both = Blend(alone, changes.between(alone.steps), covered, dof)
        result = replace(result, agreement=both.gap)
        if any(settings.truncated_sampling for settings in self.run.every_setting):
            return result
        if alone.covariance.any() and both.gap.excludes_zero(self._rate):
            first, rival = (both.at(1), alone) if covered.all() else (alone, both.at(1))
            curve, total = traced(first, self.bounds, rival)
            return replace(result, total=total, route="disputed", curve=curve)
        curve, total = traced(both.at(both.best), self.bounds)
        # A smaller variance can still give a wider interval, if it has fewer degrees of freedom.
        if total.high - total.low > result.batch.high - result.batch.low:
            return result
        return replace(result, total=total, route="combined", curve=curve)

    def summed(self, paired: PairedSpans) -> FeatureMovement:
        """Where the spans hold the states fixed, and batch means do not."""
        means = self.means.mean[:, self.i]
        if np.isnan(means).all():
            return self.by_batch()
        # The log-ratios are exact, so a long span is noisy but unbiased, and leaving it out is not.
        changes = paired.changes(self.i)
        dof = satterthwaite(changes.variance, paired.own_dof)
        steps = np.append(changes.starts[0], changes.stops)
        knots = steps[knots_of(steps).starts]
        pieces = changes.between(knots)
        levels = Levels(knots, means[~np.isnan(means)][0], pieces.value, pieces.covariance, dof)
        curve, total = traced(levels, self.bounds)
        spans = Spans(changes, paired.dof, paired.flags)
        return replace(
            self.by_batch(), total=total, route="paired", paired=total, curve=curve, spans=spans
        )

    @property
    def _rate(self) -> float:
        return DISAGREEMENT_RATE / len(self.run.names)

    def _usable(self, paired: PairedSpans) -> np.ndarray:
        run, i = self.run, self.i
        # The sampler's shift of such a mean also shifts its condition, which the weights miss.
        if self.means.shifted[i] and np.isnan(run.values[:, i]).any():
            return np.zeros_like(paired.trusted)
        # Where a feature was never present its scores say nothing, rather than that it stood still.
        present = run.presence[run.batch_at(paired.stops), i] > 0
        return paired.trusted & present & np.isfinite(paired.variance[:, i])


def _sum_of(changes: Changes, dof: float) -> Estimate:
    return Estimate.of(changes.value.sum(), changes.variance.sum() + changes.bias.sum() ** 2, dof)
