"""A verified record as arrays, in the form that every estimator reads."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.measure.frame.blocks import DEFAULT, floats, prefixed
from reward_lens.measure.frame.diversity import diversity
from reward_lens.measure.frame.importance import importance_ratios
from reward_lens.measure.frame.probes import Probe, read_probes
from reward_lens.measure.frame.series import Series, metrics_of
from reward_lens.measure.frame.slices import Slice, slices_of, sources_among
from reward_lens.measure.frame.stretches import Stretch, split_run
from reward_lens.measure.frame.updates import Updates
from reward_lens.record import Feature
from reward_lens.record.history import Gap
from reward_lens.record.schema import FEATURE, METRICS, PROBES, REWARD, UPDATES, WEIGHT
from reward_lens.record.settings import Settings
from reward_lens.stats.advantage import GRPO, Scaling, advantage_parts, closest_scaling, tied_groups
from reward_lens.stats.arithmetic import divide, window_sum
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import say

Features = Mapping[str, Feature] | None

UNATTRIBUTED = "(unattributed)"
NEIGHBOURS = 10
SHAPED = 0.02  # a spread of advantages that rounding does not give


class Frame(NamedTuple):
    """What a `Run` is made from: the numbers of a whole record, or of some of its steps."""

    rows: pa.Table
    settings: Mapping[int, Settings]  # from each step on
    updates: pa.Table = UPDATES.empty_table()
    probes: pa.Table = PROBES.empty_table()
    gaps: Sequence[Gap] = ()
    notes: Sequence[str] = ()
    head: str = ""
    metrics: pa.Table = METRICS.empty_table()


class Run:
    """Rows are rollouts and columns are features.

    Attributes:
        groups: The rollouts that were compared with each other.
        by_step: The runs of groups that were sampled at one step, and `steps` those steps.
        broken: The rollouts of groups that had an infinite reward, and so select nothing.
        units: Each group's independent sampling unit.
        is_window: Whether earlier rollouts are left out, as they are in the live checks.
        settings: The latest. `every_setting` has each stretch's.
    """

    states_drift = False  # whether means also move because the policy reaches other states
    has_critic = False
    no_selection: str | None = None  # why the record has no advantages

    def __init__(self, frame: Frame) -> None:
        self._take(frame, frame.rows)
        rows, step = self.rows, self.rows["step"].to_numpy()
        self.ids: np.ndarray = rows["id"].to_numpy()
        self.is_window = bool(self.ids[0])
        self._set_groups(rows["group"].to_numpy(), step)
        self.units = np.arange(len(self.groups))
        self._set_features(_features(rows))

        self.rewards = list(prefixed(rows, REWARD))
        self.scores, self.weights = self._by_reward(REWARD), self._by_reward(WEIGHT)
        self.advantage = floats(rows["advantage"]).copy()
        self.stretches, notes = split_run(step, self.weights, self.rewards, frame.settings)
        self.notes += notes
        # TRL turns an infinite advantage into the largest float32.
        infinite = np.isinf(self.scores).any(1) | ~(np.abs(self.advantage) < 1e30)
        self.broken = self.groups.any(infinite)[self.groups.index]
        self.infinite_rewards = list(compress(self.rewards, np.isinf(self.scores).any(0)))
        if self.broken.any():
            self.advantage[self.broken], self.scores[self.broken] = 0, np.nan
            count = self.groups.any(infinite).sum()
            self.notes.append(say("infinite_rewards", count=count, step=step[infinite][0]))

    @cached_property
    def updates(self) -> Updates:
        return Updates(self.frame.updates, self.ids)

    @cached_property
    def probes(self) -> list[Probe]:
        return read_probes(self.frame.probes, self.ids, self.frame.gaps, self.importance)

    @cached_property
    def importance(self) -> np.ndarray | None:
        """Each rollout's π_trainer/π_sampler, if another engine sampled and they can be used."""
        return importance_ratios(self.updates.mismatch)

    @cached_property
    def by_stretch(self) -> list[tuple[Stretch, Run]]:
        """Each stretch as a run of its own, with its updates and metrics and no probes."""
        if len(self.stretches) == 1:
            return [(self.stretches[0], self)]
        return [(each, self._part(each.rows, {0: each.settings})) for each in self.stretches]

    def head(self, rollouts: int) -> Run:
        """The steps that it took to sample this many rollouts, with no probes."""
        step = self.rows["step"].to_numpy()
        stop = step.searchsorted(step[:rollouts][-1], "right")
        return self._part(slice(0, stop), self.frame.settings)

    def _part(self, rows: slice, settings: Mapping[int, Settings]) -> Run:
        step, frame = self.rows["step"].to_numpy(), self.frame
        updates = frame.updates[self.updates.between(step[rows][0], step[rows][-1] + 1)]
        # A metric belongs with the rollouts before it, and the first with those that follow.
        first, last = np.concatenate([[-np.inf], step[1:], [np.inf]])[[rows.start, rows.stop]]
        logged = frame.metrics["step"].to_numpy()
        metrics = frame.metrics.filter((first < logged) & (logged <= last))
        part = Run(Frame(self.rows[rows], settings, updates, metrics=metrics))
        part.is_window = self.is_window
        return part

    @cached_property
    def metrics(self) -> dict[str, Series]:
        return metrics_of(self.frame.metrics, self.frame.updates)

    @cached_property
    def scored_metrics(self) -> list[str]:
        """The evaluation metrics in which higher is better."""
        table = self.frame.metrics
        names = table["name"].filter(table["is_score"]).unique().to_pylist()
        return [name for name in names if name in self.metrics]

    @cached_property
    def diversity(self) -> np.ndarray:
        """The share of each group's pairs of completions that differ."""
        return diversity(self.rows["fingerprint"].to_numpy(), self.groups)

    def by_group(self, values: np.ndarray) -> Series:
        """Each group's mean of a value of its rollouts, at the group's step."""
        return Series(self.steps[self.by_step.index], self.groups.mean(values))

    @cached_property
    def pooled(self) -> Run:
        """The run as the batch route groups it."""
        return self

    def weighted_sums(self, values: np.ndarray) -> np.ndarray:
        """Σ_b w_b v_b for each update, with the weights that its loss gave the rollouts."""
        return self.updates.loss_weights @ values

    @cached_property
    def batches(self) -> Groups:
        """The runs of rows that the trainer scored together."""
        return Groups(self.rows["batch"].to_numpy())

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """The advantage by reward function, and whatever of it they do not account for."""
        known = ~np.isnan(self.weights).all(0)
        matrix = self.split(self.scores[:, known], self.weights[:, known])
        if self.broken.any():  # an infinite score can also void its whole batch
            voided = self.batches.any(self.broken) & ~self.batches.any(self.advantage != 0)
            matrix[voided[self.batches.index]] = 0
        parts = dict(zip(np.array(self.rewards)[known].tolist(), matrix.T, strict=True))
        rest = self.advantage - matrix.sum(1)
        return parts | ({UNATTRIBUTED: rest} if np.abs(rest).max() > 1e-5 else {})

    def split(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The advantage's parts under any rewards, with each stretch's own scaling."""
        parts = [
            advantage_parts(scores[rows], weights[rows], *self._within(rows), scaling)
            for rows, scaling in self._scalings
        ]
        return np.concatenate(parts)

    @cached_property
    def prompts(self) -> np.ndarray:
        """Each group's place among the distinct prompts."""
        firsts = self.rows["prompt_digest"].take(self.groups.starts)
        return firsts.combine_chunks().dictionary_encode().indices.to_numpy()

    @cached_property
    def slices(self) -> dict[Slice, np.ndarray]:
        """Which groups are in each slice of the data."""
        return slices_of(self.rows, self.groups)

    @cached_property
    def sources(self) -> dict[Slice, np.ndarray]:
        """The slices that stand for a kind of prompt."""
        return sources_among(self.slices, self.rows, self.prompts)

    @cached_property
    def tied(self) -> np.ndarray:
        """The groups whose rewards leave nothing to choose between their rollouts."""
        known = ~np.isnan(self.weights).all(0)
        if not known.any():
            return ~self.groups.any(self.groups.centre(self.advantage) != 0)
        tied = []
        for rows, scaling in self._scalings:
            weighted, groups = (self.weights * self.scores)[rows, known], self._within(rows)[0]
            sums = weighted.T[:, :, None] if scaling.by == "each_reward" else [weighted]
            tied.append(np.all([tied_groups(each, groups) for each in sums], 0))
        # A loop's own advantages may rest on more than the rewards that it gave us.
        spread = self.groups.spread(self.advantage)
        is_shaped = (spread > SHAPED) & (self.settings.scaling is None)
        return np.concatenate(tied) & ~is_shaped

    @cached_property
    def loss_tilt(self) -> np.ndarray | None:
        """Each rollout's mean loss weight over that of its batch, less 1. 0 until it is used."""
        if not self.updates.are_weighted:
            return None
        weights = self.updates.loss_weights
        mean = divide(
            weights.sum(0), np.bincount(weights.indices, minlength=weights.shape[1]), np.nan
        )
        batches = self.batches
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
        presence = self.presence[self.by_step.index[self.groups.index[first_row]]]
        return divide(sums, presence * np.mean(groups.sizes - 1))

    @cached_property
    def _scalings(self) -> list[tuple[slice, Scaling]]:
        """Where the trainer did not say how it scaled, the advantages themselves do."""
        scalings = []
        for *_, rows, settings in self.stretches:
            scaling, weights = settings.scaling, self.weights[rows]
            if scaling is None and not np.isnan(weights).all():
                data = self.scores[rows], weights, *self._within(rows), self.advantage[rows]
                scaling = closest_scaling(*data)
            scalings.append((rows, scaling or GRPO))
        return scalings

    def _within(self, rows: slice) -> tuple[Groups, Groups]:
        return Groups(self.groups.index[rows]), Groups(self.batches.index[rows])

    def _take(self, frame: Frame, rows: pa.Table) -> None:
        self.frame, self.rows, self.notes = frame, rows, list(frame.notes)
        self.every_setting = list(frame.settings.values())
        self.settings = self.every_setting[-1]

    def _set_groups(self, labels: np.ndarray, step: np.ndarray) -> None:
        self.groups = Groups(labels)
        self.by_step = Groups(step[self.groups.starts])
        self.steps = step[self.groups.starts[self.by_step.starts]]

    def _set_features(self, columns: Mapping[str, np.ndarray]) -> None:
        self.names = list(columns)
        self.values = np.column_stack(list(columns.values()))
        self.centred = self.groups.centre(self.values)  # Φ
        self.dof = self.groups.dof(self.values)
        self.squares = self.groups.sum(self.centred**2)
        self.spread = np.sqrt(divide(self.squares.sum(0), self.dof.sum(0)))
        # Each feature's share of the degrees of freedom near each batch: 1 if never missing.
        possible = window_sum(self.by_step.sum(self.groups.sizes - 1), NEIGHBOURS)
        self.presence = divide(
            window_sum(self.by_step.sum(self.dof), NEIGHBOURS), possible[:, None]
        )

    def _by_reward(self, prefix: str) -> np.ndarray:
        columns: list[pa.ChunkedArray] = [self.rows[prefix + name] for name in self.rewards]
        return np.array([floats(c) for c in columns]).reshape(-1, self.rows.num_rows).T


def _features(rows: pa.Table) -> dict[str, np.ndarray]:
    """The user's features, those stored during the run, then the defaults. NaN is missing."""
    counts = {"response_tokens": rows["tokens"], "truncated": rows["truncated"]}
    defaults = (
        prefixed(rows, DEFAULT)
        | {name: floats(c) for name, c in counts.items() if c.null_count < len(c)}
        | {REWARD + name: scores for name, scores in prefixed(rows, REWARD).items()}
    )
    values = prefixed(rows, FEATURE)
    for name, column in defaults.items():
        values.setdefault(name, np.where(np.isfinite(column), column, np.nan))
    return values
