"""Cause: how much the advantage favoured each feature, and which reward function did it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from reward_lens.errors import InputError
from reward_lens.stats.groups import Groups
from reward_lens.measure.loading import load, load_language
from reward_lens.measure.frame.run import UNATTRIBUTED, Features, Run
from reward_lens.stats.estimates import UNKNOWN, Estimate, divide, inverse_covariance, ratio_of_sums
from reward_lens.record import RecordLike
from reward_lens.record.rollout import with_data_columns
from reward_lens.record.schema import DATA, REWARD
from reward_lens.result import PerFeature, Result, noted, printable, table

MOST_TASKS = 200


@dataclass(frozen=True, repr=False)
class FeatureSelection(Result):
    """Selection on one feature, in its own units, averaged over the run.

    Attributes:
        mean: S = Cov(A, f) within prompt groups.
        by_reward: S for each reward function's part of the advantage. They add up to `mean`.
        direct: β = C⁺S, with the other behaviours held fixed. None if `limitation` says why.
        length_bias: What the loss's weighting of rollouts adds to S. None without updates.
        spread: The feature's standard deviation within groups.
    """

    mean: Estimate
    by_reward: Mapping[str, Estimate]
    direct: Estimate | None
    length_bias: Estimate | None
    spread: float
    limitation: str | None

    @property
    def source(self) -> str | None:
        """The reward function that contributes most in the direction of `mean`."""
        return main_source(self.by_reward, self.mean.value)

    def __str__(self) -> str:
        rows: list[tuple[str, object]] = [("selection S", self.mean)]
        rows += [(f"  from {name}", part) for name, part in self.by_reward.items()]
        rows += [("direct β", self.direct or self.limitation)]
        rows += [("loss weighting", self.length_bias)] if self.length_bias else []
        return table(("", "estimate [95% interval]"), rows)


@dataclass(frozen=True, repr=False)
class Selection(PerFeature[FeatureSelection]):
    """`shares` splits the advantage's variance by reward function: Cov(part, A) / Var(A)."""

    shares: Mapping[str, float]
    groups: int

    def __str__(self) -> str:
        header = ("feature", "selection S", *(f"from {name}" for name in self.shares))
        rows: list[tuple[object, ...]] = [
            (name, f.mean, *f.by_reward.values()) for name, f in self.items()
        ]
        if self.shares:
            rows.append(("share of the advantage", "", *map("{:.0%}".format, self.shares.values())))
        return noted(self.notes, table(header, rows))


@dataclass(frozen=True, repr=False)
class SelectionByTask(Result, Mapping[Any, Selection]):
    """Maps each value of a dataset column to the selection on its prompts."""

    column: str
    tasks: Mapping[Any, Selection]
    notes: tuple[str, ...]

    def __getitem__(self, task: Any) -> Selection:
        return self.tasks[task]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __str__(self) -> str:
        parts = (
            f"{printable(self.column)} = {printable(task)} ({part.groups:,} groups)\n{part}"
            for task, part in self.items()
        )
        return noted(self.notes, *parts)


def main_source(by_reward: Mapping[str, Estimate], direction: float) -> str | None:
    source = max(by_reward, key=lambda name: by_reward[name].value * direction, default=None)
    return None if source == UNATTRIBUTED else source


@overload
def selection(record: RecordLike, features: Features = None) -> Selection: ...
@overload
def selection(record: RecordLike, features: Features = None, *, by: str) -> SelectionByTask: ...
def selection(
    record: RecordLike, features: Features = None, *, by: str | None = None
) -> Selection | SelectionByTask:
    """Estimate each feature's covariance with the advantage, within prompt groups.

        S = Σ_g Σ_k A_gk (f_gk − f̄_g) / Σ_g (K_g − 1)

    Groups are the sampling unit. A rollout on which a feature is missing is left out of it.

    Args:
        by: A dataset column. The result then maps each of its values to a `Selection`.
    """
    run = load(record, features) if by is None else load_language(record, features, "by=")
    if run.no_selection:
        raise InputError(run.no_selection)
    if by is None:
        return select(run, run.advantage, run.parts, notes=run.notes)
    tasks = {
        task: select(run, run.advantage, run.parts, chosen) for task, chosen in _tasks(run, by)
    }
    return SelectionByTask(by, tasks, tuple(run.notes))


def _tasks(run: Run, column: str) -> Iterator[tuple[Any, np.ndarray]]:
    """Each value of a dataset column, and the groups that have it."""
    data = with_data_columns(run.rows.select(["data"]))
    known = [name.removeprefix(DATA) for name in data.column_names[1:]]
    if column not in known:
        raise InputError(
            f"The record has no dataset column {column!r}. "
            + (f"It has: {', '.join(known)}." if known else "Add one to the training dataset.")
        )
    coded = data[DATA + column].combine_chunks().dictionary_encode("encode")
    codes = coded.indices.to_numpy()
    if run.groups.centre(codes.astype(float)).any():
        raise InputError(f"{column!r} differs within a group. Split by a column of the prompt.")
    if len(coded.dictionary) > MOST_TASKS:
        raise InputError(
            f"{column!r} has {len(coded.dictionary):,} values, and the limit is {MOST_TASKS}. "
            "Split by a coarser column."
        )
    for code, task in enumerate(coded.dictionary.to_pylist()):
        yield task, np.flatnonzero(codes[run.groups.starts] == code)


def select(
    run: Run,
    advantage: np.ndarray,
    parts: Mapping[str, np.ndarray],
    chosen: np.ndarray | None = None,
    notes: Sequence[str] = (),
) -> Selection:
    """Selection under any advantage, on the `chosen` groups or on all."""
    if reason := run.no_selection:
        unknown = FeatureSelection(UNKNOWN, {}, None, None, 0.0, reason)
        return Selection(dict.fromkeys(run.names, unknown), (reason,), {}, 0)
    rows = slice(None) if chosen is None else np.flatnonzero(np.isin(run.groups.index, chosen))
    groups = Groups(run.units[run.groups.index[rows]])
    centred, advantage = run.centred[rows], advantage[rows]
    dof = Groups(run.units).sum(run.dof) if chosen is None else run.dof[chosen]

    def covariances(vector: np.ndarray) -> list[Estimate]:
        sums = groups.sum(vector[:, None] * centred)
        return list(map(ratio_of_sums, sums.T, dof.T, strict=True))

    means = covariances(advantage)
    by_reward = {name: covariances(part[rows]) for name, part in parts.items()}
    is_weighted = len(run.updates) and not run.is_control
    tilt = covariances(run.loss_tilt[rows] * advantage) if is_weighted else None
    direct = _direct(run.names, centred, advantage, groups)
    spread = np.sqrt(divide(np.sum(centred**2, axis=0), dof.sum(0)))
    features = {
        name: FeatureSelection(
            means[i],
            {reward: part[i] for reward, part in by_reward.items()},
            beta if isinstance(beta := direct[i], Estimate) else None,
            tilt[i] if tilt else None,
            float(spread[i]),
            beta if isinstance(beta, str) else None,
        )
        for i, name in enumerate(run.names)
    }
    total = advantage @ advantage or 1.0
    shares = {name: float(part[rows] @ advantage / total) for name, part in parts.items()}
    return Selection(features, tuple(notes), shares, len(groups))


def _direct(
    names: Sequence[str], features: np.ndarray, advantage: np.ndarray, groups: Groups
) -> dict[int, Estimate | str]:
    """β for each feature, or why it has none.

    The rewards' own scores explain the advantage by construction, so behaviours are held against
    behaviours and rewards against rewards.
    """
    is_reward = np.array([name.startswith(REWARD) for name in names])
    direct: dict[int, Estimate | str] = {}
    for family in filter(len, (np.flatnonzero(is_reward), np.flatnonzero(~is_reward))):
        centred = features[:, family]
        gram = centred.T @ centred
        inverse = inverse_covariance(gram)
        beta = inverse @ (centred.T @ advantage)
        influence = groups.sum(centred * (advantage - centred @ beta)[:, None]) @ inverse
        free = len(groups) - int(np.count_nonzero(np.diag(gram)))
        variance = np.sum(influence**2, axis=0) * len(groups) / max(free, 1)
        identified = np.diag(inverse @ gram) > 1 - 1e-6
        for i, feature in enumerate(family.tolist()):
            if not gram[i, i]:
                direct[feature] = "constant within every group"
            elif not identified[i]:
                direct[feature] = "collinear with other features"
            else:
                direct[feature] = Estimate.of(beta[i], variance[i], free)
    return direct
