"""The paired route: movement from the scores of a fresh batch, with no second sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reward_lens.measure.frame.probes import Probe
from reward_lens.measure.frame.run import NEIGHBOURS, Run
from reward_lens.measure.movement.curve import Changes
from reward_lens.stats.arithmetic import divide, running_total, window_sum
from reward_lens.stats.groups import Groups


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
    jumps = np.diff(value, axis=0) ** 2 / 2
    borrowed = (np.concatenate([jumps[:1], jumps]) + np.concatenate([jumps, jumps[-1:]])) / 2
    variance[counts == 1] = borrowed[counts == 1]
    return Sampled(value, variance, np.where(counts == 1, 2 / 3, counts - 1))


class PairedSpans:
    """z(θ_stop) − z(θ_start) for each probe and feature, with variances pooled over neighbours."""

    def __init__(self, run: Run, probes: Sequence[Probe]) -> None:
        self.starts = np.array([probe.start for probe in probes])
        self.stops = np.array([probe.stop for probe in probes])
        self.flags = [probe.flag for probe in probes]
        self.trusted = np.array([flag is None for flag in self.flags])
        self.value, self.variance = np.zeros((2, len(probes), len(run.names)))
        self.own_dof, self.dof = np.zeros((2, len(probes)))

        # Noise grows with the length of the step, so it is pooled per unit of distance, and only
        # among spans of a kind: one batch long, longer, or flagged.
        first, last = run.batch_at(self.starts), run.batch_at(self.stops)
        long = last - first > 1
        if min(np.sum(long & self.trusted), np.sum(~long & self.trusted)) < 3:
            long[:] = False
        distance = np.array([probe.distance for probe in probes])
        kinds = np.where(distance == 0, 0, np.where(self.trusted, 1 + long, 3))
        for kind in np.unique(kinds[distance > 0]):
            (members,) = np.nonzero(kinds == kind)
            self._pool(run, [probes[i] for i in members.tolist()], members, distance[members, None])
        self.dof[distance == 0] = self.own_dof[distance == 0] = np.inf
        self.variance = np.maximum(self.variance, _least_variance(run, probes, first, last))

    def changes(self, feature: int) -> Changes:
        return Changes(self.starts, self.stops, self.value[:, feature], self.variance[:, feature])

    def _pool(self, run: Run, probes: list[Probe], at: np.ndarray, distance: np.ndarray) -> None:
        unit = from_groups([observed_change(run, probe) / probe.distance for probe in probes])
        count = window_sum(np.ones((len(probes), 1)), NEIGHBOURS)
        self.value[at] = unit.value * distance
        self.variance[at] = window_sum(unit.variance, NEIGHBOURS) / count * distance**2
        self.own_dof[at], self.dof[at] = unit.dof, window_sum(unit.dof, NEIGHBOURS)


def _least_variance(
    run: Run, probes: Sequence[Probe], first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """A floor for rare features, which may vary in no probed group and so seem to have no error.

    It is a quarter of what the variance would be if the gain and the feature were independent.
    """
    squares, dof = (running_total(run.by_step.sum(x)) for x in (run.squares, run.dof))
    low, high = np.maximum(first - NEIGHBOURS, 0), np.minimum(last + NEIGHBOURS + 1, len(run.steps))
    feature = divide(squares[high] - squares[low], dof[high] - dof[low])
    gain = np.empty((len(probes), 1))
    for i, probe in enumerate(probes):
        groups = Groups(run.groups.index[probe.first_row : probe.first_row + len(probe.gain)])
        gain[i] = np.sum(groups.centre(probe.gain) ** 2) / (len(probe.gain) - len(groups)) ** 2
    return gain * feature / 4
