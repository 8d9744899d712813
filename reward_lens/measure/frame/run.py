"""A verified record as arrays, in the form that every estimator reads."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.stats.advantage import advantage_parts, tied_groups
from reward_lens.measure.frame.features import feature_values, numbers
from reward_lens.stats.groups import Groups
from reward_lens.stats.estimates import divide, window_sum
from reward_lens.measure.frame.updates import Updates
from reward_lens.record import Feature
from reward_lens.record.rollout import check_features, reward_names
from reward_lens.record.schema import PROBES, REWARD, WEIGHT

Features = Mapping[str, Feature] | None

UNATTRIBUTED = "(unattributed)"
NEIGHBOURS = 10


class Tables(NamedTuple):
    """What a `Run` is made from: a whole record, or the latest steps of a run in progress."""

    rollouts: pa.Table
    updates: pa.Table
    config: Mapping[str, Any]
    probes: pa.Table = PROBES.empty_table()
    notes: Sequence[str] = ()
    head: str = ""


class Run:
    """Rows are rollouts and columns are features. A batch is all that was sampled at one step."""

    is_control = False
    no_selection: str | None = None  # why the record has no advantages

    def __init__(self, tables: Tables, features: Features = None) -> None:
        self.tables, self.rows, self.config = tables, tables.rollouts, tables.config
        self.notes = list(tables.notes)
        step = self.rows["step"].to_numpy()
        self._set_groups(self.rows["group"].to_numpy(), step)
        self.units = np.arange(len(self.groups))  # each group's independent sampling unit
        self._set_features(feature_values(self.rows, check_features(features)))

        self.rewards = reward_names(self.rows.schema)
        self.scores, self.weights = self._by_reward(REWARD), self._by_reward(WEIGHT)
        self.advantage = numbers(self.rows["advantage"]).copy()
        # TRL turns an infinite advantage into the largest float32.
        infinite = np.isinf(self.scores).any(1) | ~(np.abs(self.advantage) < 1e30)
        self._broken = self.groups.any(infinite)[self.groups.index]
        if self._broken.any():
            self.advantage[self._broken], self.scores[self._broken] = 0, np.nan
            self.notes.append(
                f"{self.groups.any(infinite).sum()} group(s) had an infinite reward, first at step "
                f"{step[infinite][0]}, and count as selecting nothing."
            )

    @cached_property
    def updates(self) -> Updates:
        return Updates(self.tables.updates)

    @cached_property
    def pooled(self) -> Run:
        """The run as the batch route groups it."""
        return self

    def weighted_sums(self, values: np.ndarray) -> np.ndarray:
        """Σ_b w_b v_b for each update, with the weights that its loss gave the rollouts."""
        return self.updates.loss_weights(len(values)) @ values

    @cached_property
    def generations(self) -> Groups:
        """The runs of rows that the trainer scored together."""
        return Groups(self.rows["batch"].to_numpy())

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """The advantage by reward function, and whatever of it they do not account for."""
        known = ~np.isnan(self.weights).all(0)
        matrix = self.split(self.scores[:, known], self.weights[:, known])
        if self._broken.any():  # an infinite score can also void its whole batch
            voided = self.generations.any(self._broken) & ~self.generations.any(self.advantage != 0)
            matrix[voided[self.generations.index]] = 0
        parts = dict(zip(np.array(self.rewards)[known].tolist(), matrix.T, strict=True))
        rest = self.advantage - matrix.sum(1)
        return parts | ({UNATTRIBUTED: rest} if np.abs(rest).max() > 1e-5 else {})

    def split(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return advantage_parts(scores, weights, self.groups, self.generations, self.config)

    @cached_property
    def prompts(self) -> tuple[np.ndarray, pa.Array]:
        """Each group's place in a list of the distinct prompts, and that list."""
        firsts = self.rows["prompt"].cast(pa.large_string()).take(self.groups.starts)
        coded = firsts.combine_chunks().dictionary_encode()
        return coded.indices.to_numpy(), coded.dictionary

    @cached_property
    def tied(self) -> np.ndarray:
        """The groups whose rewards leave nothing to choose between their rollouts."""
        known = ~np.isnan(self.weights).all(0)
        if not known.any():
            return ~self.groups.any(self.groups.centre(self.advantage) != 0)
        weighted = (self.weights * self.scores)[:, known]
        if self.config.get("multi_objective_aggregation") == "normalize_then_sum":
            return np.all([tied_groups(column[:, None], self.groups) for column in weighted.T], 0)
        return tied_groups(weighted, self.groups)

    @cached_property
    def loss_tilt(self) -> np.ndarray:
        """Each rollout's mean loss weight over that of its batch, less 1. 0 until it is used."""
        weights = self.updates.loss_weights(len(self.advantage))
        mean = divide(
            weights.sum(0), np.bincount(weights.indices, minlength=weights.shape[1]), np.nan
        )
        batches = self.generations
        tilt = divide(batches.centre(mean), np.nan_to_num(batches.mean(mean))[batches.index])
        return np.where(np.abs(tilt) < 1e-5, 0, tilt)  # the weights are float32

    @property
    def length(self) -> str:
        """The feature that best measures a completion's length."""
        return "response_tokens" if "response_tokens" in self.names else "response_chars"

    def column(self, name: str) -> np.ndarray:
        return self.values[:, self.names.index(name)]

    def with_features(self, columns: Mapping[str, np.ndarray]) -> Run:
        """The same run with only these features."""
        other = copy.copy(self)
        vars(other).pop("pooled", None)
        other._set_features(columns)
        return other

    def batch_at(self, steps: Any) -> Any:
        """The batch that was sampled at a step, or at each of several."""
        return np.searchsorted(self.steps, steps)

    def contributions(self, first_row: int, vectors: np.ndarray) -> np.ndarray:
        """Each group's estimate of Cov(v, f), for rollouts that begin at `first_row`.

        Args:
            vectors: Shape (rollouts, vectors), over whole groups of one batch.

        Returns:
            Shape (groups, vectors, features). Its mean over groups is the estimate.
        """
        rows = slice(first_row, first_row + len(vectors))
        groups = Groups(self.groups.index[rows])
        sums = groups.sum(vectors[:, :, None] * self.centred[rows, None, :])
        presence = self.presence[self.batches.index[self.groups.index[first_row]]]
        return divide(sums, presence * np.mean(groups.sizes - 1))

    def _set_groups(self, labels: np.ndarray, step: np.ndarray) -> None:
        self.groups = Groups(labels)
        self.batches = Groups(step[self.groups.starts])  # runs of groups, not of rows
        self.steps = step[self.groups.starts[self.batches.starts]]

    def _set_features(self, columns: Mapping[str, np.ndarray]) -> None:
        self.names = list(columns)
        self.values = np.column_stack(list(columns.values()))
        self.centred = self.groups.centre(self.values)  # Φ
        self.dof = self.groups.dof(self.values)
        self.squares = self.groups.sum(self.centred**2)
        self.spread = np.sqrt(divide(self.squares.sum(0), self.dof.sum(0)))
        # Each feature's share of the degrees of freedom near each batch: 1 if never missing.
        possible = window_sum(self.batches.sum(self.groups.sizes - 1), NEIGHBOURS)
        self.presence = divide(
            window_sum(self.batches.sum(self.dof), NEIGHBOURS), possible[:, None]
        )

    def _by_reward(self, prefix: str) -> np.ndarray:
        columns: list[pa.ChunkedArray] = [self.rows[prefix + name] for name in self.rewards]
        return np.array([numbers(c) for c in columns]).reshape(-1, self.rows.num_rows).T
