"""The updates table as arrays, with the link from each update to the rollouts that it used."""

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.measure.frame.features import numbers
from reward_lens.stats.estimates import divide


class Updates:
    def __init__(self, table: pa.Table) -> None:
        self.table = table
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
        return numbers(self.table[name])

    def between(self, start: int, stop: int) -> slice:
        """The updates that took the weights from step `start` to step `stop`."""
        return slice(*np.searchsorted(self.steps, (start, stop), side="right"))

    def loss_weights(self, rollouts: int) -> sparse.csr_array:
        """w, shape (updates, rollouts): the weight that each update's loss gave each rollout."""
        ids, weights = (self.table[c].combine_chunks() for c in ("rollout_ids", "loss_weights"))
        values = np.nan_to_num(weights.flatten().to_numpy().astype(np.float64), posinf=0, neginf=0)
        offsets = ids.offsets.to_numpy()
        entries = (values, ids.flatten().to_numpy().copy(), offsets - offsets[0])
        return sparse.csr_array(entries, shape=(len(self), rollouts))
