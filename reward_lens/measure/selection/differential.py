"""Cause: how much the advantage favoured each feature, and which reward function did it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from reward_lens.measure.frame.run import UNATTRIBUTED, Run
from reward_lens.measure.selection.weighting import own_tilt, sampler_weights
from reward_lens.record.schema import REWARD
from reward_lens.result import PerFeature, Result, arrow_table, noted, table
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.estimates import UNKNOWN, Estimate, inverse_covariance, ratio_of_sums
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import say


@dataclass(frozen=True, repr=False)
class FeatureSelection(Result):
    """Selection on one feature, in its own units, averaged over the run.

    Attributes:
        mean: S = Cov(A, f) within prompt groups, with any weights for a sampler's mismatch in A.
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


@dataclass(frozen=True)
class During:
    """The selection from step `start` to step `stop`."""

    start: int
    stop: int
    selection: Selection


@dataclass(frozen=True, repr=False)
class Selection(PerFeature[FeatureSelection]):
    """Maps each feature to the selection on it.

    Attributes:
        shares: The advantage's variance by reward function: Cov(part, A) / Var(A).
        stretches: If the rewards' weights or scaling changed, the selection under each.
    """

    shares: Mapping[str, float]
    groups: int
    stretches: tuple[During, ...] = ()

    def __str__(self) -> str:
        return noted(self.notes, self._table(), *self.each_stretch())

    def each_stretch(self) -> list[str]:
        return [f"Steps {s.start} to {s.stop}\n{s.selection._table()}" for s in self.stretches]

    def to_table(self) -> pa.Table:
        return arrow_table(
            {"feature": name, "selection": f.mean, "direct": f.direct or UNKNOWN}
            | {f"from_{reward}": part for reward, part in f.by_reward.items()}
            for name, f in self.items()
        )

    def _table(self) -> str:
        header = ("feature", "selection S", *(f"from {name}" for name in self.shares))
        rows: list[tuple[object, ...]] = [
            (name, f.mean, *f.by_reward.values()) for name, f in self.items()
        ]
        if self.shares:
            rows.append(("share of the advantage", "", *map("{:.0%}".format, self.shares.values())))
        return table(header, rows)


def main_source(by_reward: Mapping[str, Estimate], direction: float) -> str | None:
    source = max(by_reward, key=lambda name: by_reward[name].value * direction, default=None)
    return None if source == UNATTRIBUTED else source


def select(
    run: Run,
    advantage: np.ndarray,
    parts: Mapping[str, np.ndarray],
    chosen: np.ndarray | None = None,
    notes: Sequence[str] = (),
) -> Selection:
    """Selection under any advantage, on the `chosen` groups or on all."""
    if reason := run.no_selection:
        unknown = FeatureSelection(
            mean=UNKNOWN, by_reward={}, direct=None, length_bias=None, spread=0.0, limitation=reason
        )
        return Selection(dict.fromkeys(run.names, unknown), (reason,), {}, 0)
    rows = slice(None) if chosen is None else np.flatnonzero(np.isin(run.groups.index, chosen))
    groups = Groups(run.units[run.groups.index[rows]])
    applied = sampler_weights(run)
    advantages = {name: (applied * part)[rows] for name, part in parts.items()}
    centred, own = run.centred[rows], (applied * advantage)[rows]
    dof = Groups(run.units).sum(run.dof) if chosen is None else run.dof[chosen]

    def covariances(vector: np.ndarray) -> list[Estimate]:
        sums = groups.sum(vector[:, None] * centred)
        return list(map(ratio_of_sums, sums.T, dof.T, strict=True))

    means = covariances(own)
    by_reward = {name: covariances(part) for name, part in advantages.items()}
    weighting = own_tilt(run)
    tilt = None if weighting is None else covariances(weighting[rows] * own)
    direct = _direct(run.names, centred, own, groups)
    spread = np.sqrt(divide(np.sum(centred**2, axis=0), dof.sum(0)))
    features = {
        name: FeatureSelection(
            mean=means[i],
            by_reward={reward: part[i] for reward, part in by_reward.items()},
            direct=beta if isinstance(beta := direct[i], Estimate) else None,
            length_bias=tilt[i] if tilt else None,
            spread=float(spread[i]),
            limitation=beta if isinstance(beta, str) else None,
        )
        for i, name in enumerate(run.names)
    }
    total = own @ own or 1.0
    shares = {name: float(part @ own / total) for name, part in advantages.items()}
    stretches = []
    for start, stop, span, _ in run.stretches if chosen is None and run.stretches[1:] else ():
        within = np.unique(run.groups.index[span])
        stretches.append(During(start, stop, select(run, advantage, parts, within)))
    return Selection(features, tuple(notes), shares, len(groups), tuple(stretches))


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
                direct[feature] = say("constant")
            elif not identified[i]:
                direct[feature] = say("collinear")
            else:
                direct[feature] = Estimate.of(beta[i], variance[i], free)
    return direct
