"""One feature's movement: by the batch route, and with the paired route joined to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, overload

import numpy as np

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.curve import Changes, Curve, Fit
from reward_lens.measure.movement.paired import PairedSpans
from reward_lens.result import Result, table
from reward_lens.stats.arithmetic import running_total
from reward_lens.stats.estimates import UNKNOWN, ZERO, Estimate, satterthwaite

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
        start, stop, value, variance = (column[index] for column in self._changes)
        change = Estimate.of(value, variance, self._dof[index])
        return Span(int(start), int(stop), change, self._flags[index])

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


@dataclass(frozen=True, repr=False, kw_only=True)
class FeatureMovement(Result):
    """How far one feature's mean moved between the first batch and the last.

    Attributes:
        total: The best estimate, from the routes that `route` names.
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
        self.run, self.i, self.steps = run, i, means.steps
        self.mean, self.variance, self.dof = means.mean[:, i], means.variance[:, i], means.dof[i]
        self.is_measured = np.count_nonzero(~np.isnan(self.mean)) >= 2

    def by_batch(self) -> FeatureMovement:
        if not self.is_measured:
            return FeatureMovement(total=UNKNOWN, batch=UNKNOWN, curve=Curve((), (), ()), spans=())
        steps, variance, count = self.steps, self.variance, len(self.steps) - 1
        changes = Changes(steps[:-1], steps[1:], np.diff(self.mean), variance[1:] + variance[:-1])
        spans = Spans(changes, np.full(count, self.dof), [None] * count)
        total = self._total(self._alone, self.dof)
        return FeatureMovement(total=total, batch=total, curve=self._alone.curve(), spans=spans)

    def combined(self, paired: PairedSpans) -> FeatureMovement:
        """One fit to both routes, where they agree and the probes can be trusted."""
        if not self.is_measured:
            return self.by_batch()
        run, dof, changes = self.run, self.dof, paired.changes(self.i)
        result = replace(self.by_batch(), spans=Spans(changes, paired.dof, paired.flags))
        # Where a feature was never present its scores say nothing, rather than that it stood still.
        present = run.presence[run.batch_at(paired.stops), self.i] > 0
        usable = paired.trusted & present & np.isfinite(changes.variance)
        if not usable.any():
            return result
        starts, stops, value, variance = (column[usable] for column in changes)
        paired_dof = satterthwaite(variance, paired.own_dof[usable])
        summed = Estimate.of(value.sum(), variance.sum(), paired_dof)
        expected, uncertainty = self._alone.change(starts, stops)
        variances = np.array([variance.sum(), uncertainty])
        both_dof = satterthwaite(variances, np.array([paired_dof, dof]))
        gap = Estimate.of(summed.value - expected, variances.sum(), both_dof)
        result, batch = replace(result, paired=summed, agreement=gap), result.batch
        if any(settings.truncated_sampling for settings in run.every_setting):
            return result
        if gap.excludes_zero(DISAGREEMENT_RATE / len(run.names)):
            moved = Estimate.of(batch.value + gap.value, batch.stderr**2 + gap.stderr**2, both_dof)
            either = _spanning(summed, batch) if usable.all() else _spanning(batch, moved)
            return replace(result, total=either, route="disputed")
        both = Fit(self.steps, self.mean, self.variance, changes.merged(usable))
        total = self._total(both, paired_dof if usable.all() else min(paired_dof, dof))
        return replace(result, total=total, route="combined", curve=both.curve())

    def summed(self, paired: PairedSpans) -> FeatureMovement:
        """Where the spans hold the states fixed, and batch means do not."""
        if np.isnan(self.mean).all():
            return self.by_batch()
        # The log-ratios are exact, so a long span is noisy but unbiased, and leaving it out is not.
        changes = paired.changes(self.i)
        dof = satterthwaite(changes.variance, paired.own_dof)
        total = Estimate.of(changes.value.sum(), changes.variance.sum(), dof)
        pieces = changes.merged(np.ones(len(changes.value), bool))
        curve = Curve(
            (int(changes.starts[0]), *pieces.stops.tolist()),
            tuple((self.mean[~np.isnan(self.mean)][0] + running_total(pieces.value)).tolist()),
            tuple(np.sqrt(running_total(pieces.variance)).tolist()),
        )
        spans = Spans(changes, paired.dof, paired.flags)
        return replace(
            self.by_batch(), total=total, route="paired", paired=total, curve=curve, spans=spans
        )

    @cached_property
    def _alone(self) -> Fit:
        return Fit(self.steps, self.mean, self.variance)

    @cached_property
    def _is_constant(self) -> bool:
        values = self.run.values[:, self.i]
        return bool(np.nanmin(values) == np.nanmax(values))

    def _total(self, fit: Fit, dof: float) -> Estimate:
        if self._is_constant or not np.any(self.variance[np.isfinite(self.variance)]):
            return ZERO
        return Estimate.of(*fit.change(self.steps[:1], self.steps[-1:]), dof)


def _spanning(first: Estimate, second: Estimate) -> Estimate:
    """The first's value, with an interval that holds whichever of the two is right."""
    low, high = min(first.low, second.low), max(first.high, second.high)
    return Estimate(first.value, max(first.value - low, high - first.value) / 1.96, low, high)
