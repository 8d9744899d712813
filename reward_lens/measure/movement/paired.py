"""The paired route: movement from the scores of a fresh batch, with no second sample."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.measure.movement.curve import Changes
from reward_lens.stats.groups import Groups
from reward_lens.measure.frame.run import NEIGHBOURS, Run
from reward_lens.stats.estimates import divide, rms, running_total, window_sum
from reward_lens.record.schema import DIRECTIONS

# Past this root-mean-square log-ratio, one batch no longer stands for both policies.
LONGEST_SPAN = 0.5
MOST_UNCOVERED = 0.01


class Probe:
    """One row of the probes table."""

    def __init__(self, row: pa.StructScalar) -> None:
        self._row = row
        self.start: int = row["start"].as_py()
        self.stop: int = row["step"].as_py()
        self.first_row: int = row["first_row"].as_py()
        self.first_column: int | None = row["first_column"].as_py()
        self.distance: float = row["distance"].as_py()
        self.uncovered_share: float = row["uncovered_share"].as_py()
        self.log_ratio = self.array("log_ratio")  # Δ = log π_stop − log π_start

    def has(self, name: str) -> bool:
        return self._row[name].is_valid

    def array(self, name: str) -> np.ndarray:
        return self._row[name].values.to_numpy().astype(np.float64)

    @property
    def kernel(self) -> np.ndarray:
        return self.array("kernel").reshape(-1, self._row["columns"].as_py())

    @property
    def has_budget(self) -> bool:
        """A float16 gradient of one part of the loss can overflow although their sum does not."""
        names = ("kernel", "delta", *(f"along_{direction}" for direction in DIRECTIONS))
        stored = map(self.array, filter(self.has, names))
        return self.has("kernel") and all(np.isfinite(values).all() for values in stored)

    @cached_property
    def gain(self) -> np.ndarray:
        """1 − π_start/π_stop. Its covariance with a feature is the change in its mean."""
        return -np.expm1(-np.maximum(self.log_ratio, -30))

    @cached_property
    def flag(self) -> str | None:
        """Why this span's paired estimate is not to be trusted."""
        if self.uncovered_share > MOST_UNCOVERED:
            return "unscored parameters moved"
        # The gain averages 0, unless the old policy wrote things that the new one no longer does.
        lost = self.gain.mean() > max(0.02, 4 * self.gain.std() / np.sqrt(len(self.gain)))
        return "too long" if lost or rms(self.log_ratio) > LONGEST_SPAN else None


def read_probes(run: Run) -> list[Probe]:
    """The probes, less any taken after the weights stopped being finite."""
    rows = (row for batch in run.tables.probes.to_batches() for row in batch.to_struct_array())
    return [probe for probe in map(Probe, rows) if np.isfinite(probe.log_ratio).all()]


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
    squares, dof = (running_total(run.batches.sum(x)) for x in (run.squares, run.dof))
    low, high = np.maximum(first - NEIGHBOURS, 0), np.minimum(last + NEIGHBOURS + 1, len(run.steps))
    feature = divide(squares[high] - squares[low], dof[high] - dof[low])
    gain = np.empty((len(probes), 1))
    for i, probe in enumerate(probes):
        groups = Groups(run.groups.index[probe.first_row : probe.first_row + len(probe.gain)])
        gain[i] = np.sum(groups.centre(probe.gain) ** 2) / (len(probe.gain) - len(groups)) ** 2
    return gain * feature / 4
