"""The updates table as arrays, with the link from each update to the rollouts that it used."""

from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.measure.frame.blocks import floats
from reward_lens.stats.arithmetic import divide


class Updates:
    def __init__(self, table: pa.Table, ids: np.ndarray) -> None:
        self.table, self._ids = table, ids
        self.steps = table["step"].to_numpy()
        self.learning_rate = self.column("learning_rate")
        norm = self.column("grad_norm")
        applied = np.isfinite(norm) & (self.column("skipped") == 0)
        self.clip = np.where(applied, divide(self.column("clipped_grad_norm"), norm, 1.0), 0.0)
        self.rate = self.learning_rate * self.clip  # η
        self.had_gradient = applied & (norm > 0)

    def __len__(self) -> int:
        return len(self.steps)

    def column(self, name: str) -> np.ndarray:
        return floats(self.table[name])

    def between(self, start: int, stop: int) -> slice:
        """The updates that took the weights from step `start` to step `stop`."""
        return slice(*np.searchsorted(self.steps, (start, stop), side="right"))

    @cached_property
    def loss_weights(self) -> sparse.csr_array:
        """w, shape (updates, rollouts): the weight that each update's loss gave each rollout."""
        ids, weights = (self.table[c].combine_chunks() for c in ("rollout_ids", "loss_weights"))
        values = np.nan_to_num(weights.flatten().to_numpy().astype(np.float64), posinf=0, neginf=0)
        offsets = ids.offsets.to_numpy()
        used = ids.flatten().to_numpy()
        places = np.minimum(self._ids.searchsorted(used), len(self._ids) - 1)
        is_held = self._ids[places] == used  # and not lost in a gap, or of another stretch
        bounds = np.append(0, np.cumsum(is_held))[offsets - offsets[0]]
        entries = values[is_held], places[is_held], bounds
        return sparse.csr_array(entries, shape=(len(self), len(self._ids)))
