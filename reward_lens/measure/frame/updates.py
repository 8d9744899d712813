"""The updates table as arrays, with the link from each update to the rollouts that it used."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.measure.frame.blocks import floats
from reward_lens.record.schema import SAMPLER_COLUMNS, UPDATES
from reward_lens.stats.arithmetic import divide

FAINT = 0.01  # a weight that is as good as a mask


class Mismatch(NamedTuple):
    """For each rollout, how its sampler differed from the trainer. NaN where that is not known."""

    log_ratio: np.ndarray  # log π_trainer − log π_sampler
    weight: np.ndarray  # that the loss applied for it, which `loss_weights` include

    @property
    def masked_share(self) -> float:
        """Of the rollouts whose weight is known."""
        known = int(np.count_nonzero(~np.isnan(self.weight)))
        return float(np.count_nonzero(self.weight < FAINT) / max(known, 1))


class Updates:
    def __init__(self, table: pa.Table, ids: np.ndarray) -> None:
        # A record of format 1 lacks some columns.
        self.table = pa.concat_tables([UPDATES.empty_table(), table], promote_options="permissive")
        self._ids = ids
        self.steps = table["step"].to_numpy()
        self.learning_rate = self.column("learning_rate")
        norm = self.column("grad_norm")
        applied = np.isfinite(norm) & (self.column("skipped") == 0)
        self.clip = np.where(applied, divide(self.column("clipped_grad_norm"), norm, 1.0), 0.0)
        self.rate = self.learning_rate * self.clip  # η
        self.had_gradient = applied & (norm > 0)

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def are_weighted(self) -> bool:
        """Whether any says how its loss weighted the rollouts."""
        return bool(self.table["loss_weights"].null_count < len(self))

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

    @cached_property
    def is_left_out(self) -> np.ndarray:
        """The rollouts that were given to the loss, and had no weight in it."""
        weights = self.loss_weights
        return (np.bincount(weights.indices, minlength=len(self._ids)) > 0) & (weights.sum(0) == 0)

    @cached_property
    def mismatch(self) -> Mismatch | None:
        """None unless another engine sampled, and gave its log-probabilities."""
        table = self.table.filter(self.table["sampler_weights"].is_valid())
        if not table.num_rows:
            return None
        used, sampler, trainer, weight = (
            table[name].combine_chunks().flatten().to_numpy()
            for name in ("rollout_ids", *SAMPLER_COLUMNS)
        )
        _, places, firsts = np.intersect1d(self._ids, used, return_indices=True)
        found = Mismatch(*np.full((2, len(self._ids)), np.nan))
        found.log_ratio[places], found.weight[places] = (trainer - sampler)[firsts], weight[firsts]
        return found
