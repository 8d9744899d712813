"""The paired route: movement from the scores of a fresh batch, with no second sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reward_lens.measure.frame.probes import Probe
from reward_lens.measure.frame.run import NEIGHBOURS, Run
from reward_lens.stats.arithmetic import divide, running_total, window_sum

# The bias of a first-order span, as a share of its mean δ² times the feature's spread.
CURVATURE = 0.25


def observed_change(run: Run, probe: Probe, rollouts: int | None = None) -> np.ndarray:
    """Each group's estimate of z(θ_stop) − z(θ_start), shape (groups, features)."""
    gain = probe.gain[:rollouts]
    present = ~np.isnan(run.values[probe.first_row : probe.first_row + len(gain)])
    # A feature that can be missing is a conditional mean, and its condition's chance moves too.
    shift = divide((gain - gain.mean()) @ present, present.sum(0))
    return run.contributions(probe.first_row, gain[:, None])[:, 0] / np.maximum(1 - shift, 0.1)


class Sampled(NamedTuple):
    """Estimates from a sequence of batches, with spans along axis 0."""

    value: np.ndarray
    variance: np.ndarray
    dof: np.ndarray  # of each span's own variance estimate, shape (spans,)


def from_groups(contributions: Sequence[np.ndarray]) -> Sampled:
    """Average each span's groups, and take its variance from their scatter.

    A batch of one group has no scatter of its own. It borrows half the squared difference from its
    neighbours, which errs on the large side when the true value changes between them.
    """
    value = np.array([c.mean(0) for c in contributions])
    counts = np.array([len(c) for c in contributions])
    variance = np.array([c.var(0, ddof=min(1, len(c) - 1)) / len(c) for c in contributions])
    if len(value) == 1:
        return Sampled(value, variance if counts[0] > 1 else variance + np.inf, counts - 1.0)
    variance[counts == 1] = _between_spans(value)[counts == 1]
    return Sampled(value, variance, np.where(counts == 1, 2 / 3, counts - 1))


def _between_spans(value: np.ndarray) -> np.ndarray:
    """Half the squared difference from each neighbour, averaged."""
    if len(value) == 1:
        return np.full(value.shape, np.inf)
    jumps = np.diff(value, axis=0) ** 2 / 2
    return (np.concatenate([jumps[:1], jumps]) + np.concatenate([jumps, jumps[-1:]])) / 2


class Changes(NamedTuple):
    """Estimates of the change over spans that do not overlap."""

    starts: np.ndarray
    stops: np.ndarray
    value: np.ndarray
    variance: np.ndarray  # of errors that are independent
    bias: np.ndarray  # the likely size of an error that all the spans share

    def only(self, kept: np.ndarray) -> Changes:
        return Changes(*(column[kept] for column in self))

    def between(self, knots: np.ndarray) -> Changes:
        """The changes from each knot to the next. Each span is spread evenly over its steps."""
        sums = (self._spread(column, knots) for column in (self.value, self.variance, self.bias))
        return Changes(knots[:-1], knots[1:], *sums)

    def covers(self, knots: np.ndarray) -> np.ndarray:
        """Whether every update from each knot to the next is in a span."""
        return self._spread(self.stops - self.starts, knots) > np.diff(knots) - 0.5

    @property
    def covariance(self) -> np.ndarray:
        return np.diag(self.variance) + np.outer(self.bias, self.bias)

    def _spread(self, values: np.ndarray, knots: np.ndarray) -> np.ndarray:
        ends = np.column_stack([self.starts, self.stops]).ravel()
        return np.diff(np.interp(knots, ends, np.repeat(running_total(values), 2, 0)[1:-1]))


class PairedSpans:
    """z(θ_stop) − z(θ_start) for each probe and feature, with variances pooled over neighbours."""

    def __init__(self, run: Run, probes: Sequence[Probe]) -> None:
        self.starts = np.array([probe.start for probe in probes])
        self.stops = np.array([probe.stop for probe in probes])
        self.flags = [probe.flag for probe in probes]
        self.trusted = np.array([flag is None for flag in self.flags])
        self.value, self.variance, self.bias = np.zeros((3, len(probes), len(run.names)))
        self.own_dof, self.dof = np.full((2, len(probes)), np.inf)

        # Noise grows with the length of the step, so it is pooled per unit of distance, and only
        # among spans of a kind: one batch long, longer, or flagged.
        long = run.batch_at(self.stops) - run.batch_at(self.starts) > 1
        if min(np.sum(long & self.trusted), np.sum(~long & self.trusted)) < 3:
            long[:] = False
        moved = np.array([probe.distance > 0 for probe in probes])
        kinds = np.where(self.trusted, long, 2)
        for kind in np.unique(kinds[moved]):
            (members,) = np.nonzero(moved & (kinds == kind))
            self._pool(run, [probes[i] for i in members.tolist()], members)

    def changes(self, feature: int) -> Changes:
        columns = (each[:, feature] for each in (self.value, self.variance, self.bias))
        return Changes(self.starts, self.stops, *columns)

    def _pool(self, run: Run, probes: list[Probe], at: np.ndarray) -> None:
        distance = np.array([[probe.distance] for probe in probes])
        unit = from_groups([observed_change(run, probe) / probe.distance for probe in probes])
        self.value[at] = unit.value * distance
        self.own_dof[at], self.dof[at] = unit.dof, window_sum(unit.dof, NEIGHBOURS)

        scatter = _pooled(unit.variance)
        # A sketch's error is shared by a batch's groups, so it shows only from span to span.
        sketched = np.array([probe.sketched_share < 1 for probe in probes])
        between = _pooled(_between_spans(unit.value)) if sketched.any() else scatter
        scatter[sketched] = np.maximum(scatter, between)[sketched]

        if not any(probe.is_scored.any() for probe in probes):
            self.variance[at] = np.inf
            return
        square, feature = _mean_square(probes), _within_variance(run, probes)
        least = square * _least_variance(run, probes, feature)
        seen: np.ndarray = scatter * distance**2
        self.variance[at] = np.maximum(seen, least)
        first_order = np.array([not probe.has_both_ends for probe in probes])
        self.bias[at] = first_order[:, None] * CURVATURE * square * np.sqrt(feature)


def _pooled(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():  # as for a single span with no scatter to go by
        return values
    mean = window_sum(values, NEIGHBOURS) / window_sum(np.ones((len(values), 1)), NEIGHBOURS)
    return np.maximum(mean, values / 5)  # a span that is unlike its neighbours keeps its own


def _mean_square(probes: Sequence[Probe]) -> np.ndarray:
    """Each span's mean δ², from the rollouts that were scored in it and near it."""
    squares = np.array([probe.log_ratio @ probe.log_ratio / probe.distance**2 for probe in probes])
    counts = np.array([np.count_nonzero(probe.is_scored) for probe in probes])
    # The run's mean counts as one more rollout, for the stretches in which none was scored.
    near = window_sum(squares, NEIGHBOURS) + squares.sum() / counts.sum()
    near /= window_sum(counts, NEIGHBOURS) + 1
    return (near * [probe.distance**2 for probe in probes])[:, None]


def _within_variance(run: Run, probes: Sequence[Probe]) -> np.ndarray:
    """Each feature's variance within groups, in and around each span."""
    first, last = run.batch_at(np.array([(probe.start, probe.stop) for probe in probes])).T
    squares, dof = (running_total(run.by_step.sum(x)) for x in (run.squares, run.dof))
    low, high = np.maximum(first - NEIGHBOURS, 0), np.minimum(last + NEIGHBOURS + 1, len(run.steps))
    return divide(squares[high] - squares[low], dof[high] - dof[low])


def _least_variance(run: Run, probes: Sequence[Probe], feature: np.ndarray) -> np.ndarray:
    """A floor for each unit of mean δ², as if δ and the feature were independent.

    A rare feature may vary in no probed group, and a rollout with a small chance is seldom scored,
    so both can seem to have no error. The floor is a quarter of the variance with every rollout
    scored, and all of what leaving some to chance adds.
    """
    index = run.groups.index
    dof = np.array([[len(p.chance) - 1 - np.ptp(index[p.rows])] for p in probes])
    by_chance = np.array([(1 / p.chance - 1) @ run.centred[p.rows] ** 2 for p in probes])
    unevenness = 1 if run.importance is None else np.mean(run.importance**2)
    return unevenness * divide(feature / 4 + divide(by_chance, dof), dof)
