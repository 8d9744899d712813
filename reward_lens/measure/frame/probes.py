"""One row of the probes table, as arrays."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from reward_lens.record.history import Gap
from reward_lens.record.schema import DIRECTIONS
from reward_lens.stats.arithmetic import rms

# Past this root-mean-square log-ratio, one batch no longer stands for both policies.
LONGEST_SPAN = 0.5
MOST_UNCOVERED = 0.01


class Probe:
    """`first_row` and `first_column` are places among the rows that have these `ids`."""

    def __init__(self, row: pa.StructScalar, ids: np.ndarray) -> None:
        self._row = row
        self.start: int = row["start"].as_py()
        self.stop: int = row["step"].as_py()
        self.first_row = int(ids.searchsorted(row["first_row"].as_py()))
        self.first_column = int(ids.searchsorted(row["first_column"].as_py() or 0))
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


def read_probes(table: pa.Table, ids: np.ndarray, gaps: Sequence[Gap]) -> list[Probe]:
    """The probes, less any that touch a gap or came after the weights stopped being finite."""
    probes = (Probe(row, ids) for batch in table.to_batches() for row in batch.to_struct_array())
    return [
        probe
        for probe in probes
        if np.isfinite(probe.log_ratio).all()
        and not any(probe.start <= gap.until and gap.since <= probe.stop for gap in gaps)
    ]
