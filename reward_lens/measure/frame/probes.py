"""One row of the probes table, as arrays."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from reward_lens.record.history import Gap
from reward_lens.record.schema import DIRECTIONS, PROBES
from reward_lens.stats.arithmetic import rms

# Past this root-mean-square log-ratio, one batch no longer stands for both policies.
LONGEST_SPAN = 0.5
MOST_UNCOVERED = 0.01


class Probe:
    """`first_row` and `first_column` are places among the rows that have these `ids`.

    With `weights`, the scored rollouts stand for the whole batch as the trainer's policy would have
    sampled it. `importance` is that policy's probability over the sampler's, for every row.
    """

    def __init__(
        self, row: pa.StructScalar, ids: np.ndarray, importance: np.ndarray | None = None
    ) -> None:
        self._row = row
        self.start: int = row["start"].as_py()
        self.stop: int = row["step"].as_py()
        self.first_row = int(ids.searchsorted(row["first_row"].as_py()))
        self.first_column = int(ids.searchsorted(row["first_column"].as_py() or 0))
        self.distance: float = row["distance"].as_py()
        self.uncovered_share: float = row["uncovered_share"].as_py()
        self.sketched_share: float = row["sketched_share"].as_py() or 1.0
        # With scores at both ends Δ = log π_stop − log π_start. Otherwise it is of first order.
        self.has_both_ends = self.has("log_ratio")
        self.log_ratio = self.array("log_ratio" if self.has_both_ends else "delta")
        ones = np.ones(len(self.log_ratio))
        self.chance = self.array("chance") if self.has("chance") else ones  # of being scored
        self.is_scored = (self.array("is_scored") if self.has("chance") else ones) > 0
        self.rows = slice(self.first_row, self.first_row + len(ones))
        self.weights = self.is_scored / self.chance
        if importance is not None:
            self.weights *= importance[self.rows]

    def evened(self) -> Probe:
        """With equal weights on the scored rollouts. That is biased, and far less noisy."""
        even = copy.copy(self)
        vars(even).pop("gain", None)
        even.weights = self.weights * self.chance / (self.is_scored.mean() or 1)
        return even

    def has(self, name: str) -> bool:
        return self._row[name].is_valid

    def array(self, name: str) -> np.ndarray:
        """As stored, with 0 for a rollout that was not scored."""
        return self._row[name].values.to_numpy(zero_copy_only=False).astype(np.float64)

    def weighted(self, name: str) -> np.ndarray:
        """Each scored rollout also stands for those like it that were not."""
        values = self.array(name)
        return values * self.weights[: len(values)]

    @property
    def kernel(self) -> np.ndarray:
        """With its rows weighted."""
        kernel = self.array("kernel").reshape(-1, self._row["columns"].as_py())
        return kernel * self.weights[: len(kernel), None]

    @property
    def has_kernel(self) -> bool:
        """A float16 gradient of one part of the loss can overflow although their sum does not."""
        names = ("kernel", "delta", *(f"along_{direction}" for direction in DIRECTIONS))
        stored = map(self.array, filter(self.has, names))
        return self.has("kernel") and all(np.isfinite(values).all() for values in stored)

    @property
    def has_budget(self) -> bool:
        """Whether each part of the loss was measured too, apart from the trainer's own pass."""
        return self.has("along_update") and self.has_kernel

    @cached_property
    def gain(self) -> np.ndarray:
        """1 − π_start/π_stop, weighted. Its covariance with a feature is the change in its mean."""
        ratio = self.log_ratio
        return self.weights * (-np.expm1(-np.maximum(ratio, -30)) if self.has_both_ends else ratio)

    @cached_property
    def flag(self) -> str | None:
        """Why this span's paired estimate is not to be trusted."""
        if self.uncovered_share > MOST_UNCOVERED:
            return "unscored parameters moved"
        # The gain averages 0, unless the old policy wrote things that the new one no longer does.
        lost = self.gain.mean() > max(0.02, 4 * self.gain.std() / np.sqrt(len(self.gain)))
        is_long = rms(self.log_ratio[self.is_scored]) > LONGEST_SPAN
        return "too long" if is_long or (lost and self.has_both_ends) else None


def read_probes(
    table: pa.Table, ids: np.ndarray, gaps: Sequence[Gap], importance: np.ndarray | None = None
) -> list[Probe]:
    """The probes, less any that touch a gap or came after the weights stopped being finite."""
    table = pa.concat_tables([PROBES.empty_table(), table], promote_options="permissive")
    rows = (row for batch in table.to_batches() for row in batch.to_struct_array())
    probes = (Probe(row, ids, importance) for row in rows if not _touches(row, gaps))
    return [probe for probe in probes if np.isfinite(probe.log_ratio).all()]


def _touches(row: pa.StructScalar, gaps: Sequence[Gap]) -> bool:
    return any(row["start"].as_py() <= g.until and g.since <= row["step"].as_py() for g in gaps)
