"""Cause: how much the advantage favoured each feature, and which reward function did it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reward_lens.measure.run import Features, Run
from reward_lens.measure.stats import Estimate, divide, inverse_covariance, ratio_of_sums
from reward_lens.record import RecordLike
from reward_lens.record.schema import REWARD
from reward_lens.result import PerFeature, Result, bullets, sections, table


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

    def __str__(self) -> str:
        rows: list[tuple[str, object]] = [("selection S", self.mean)]
        rows += [(f"  from {name}", part) for name, part in self.by_reward.items()]
        rows += [("direct β", self.direct or self.limitation)]
        rows += [("loss weighting", self.length_bias)] if self.length_bias else []
        return table(("", "estimate [95% interval]"), rows)


@dataclass(frozen=True, repr=False)
class Selection(PerFeature[FeatureSelection]):
    def __str__(self) -> str:
        rewards = list(next(iter(self.values())).by_reward)
        header = ("feature", "selection S", *(f"from {name}" for name in rewards))
        rows = [(name, f.mean, *f.by_reward.values()) for name, f in self.items()]
        return sections(table(header, rows), bullets(self.notes))


def selection(record: RecordLike, features: Features = None) -> Selection:
    """Estimate each feature's covariance with the advantage, within prompt groups.

        S = Σ_g Σ_k A_gk (f_gk − f̄_g) / Σ_g (K_g − 1)

    Groups are the sampling unit. A rollout on which a feature is missing is left out of it.
    """
    run = Run(record, features)
    return select(run, run.advantage, run.parts)


def select(
    run: Run,
    advantage: np.ndarray,
    parts: Mapping[str, np.ndarray],
    chosen: np.ndarray | slice = slice(None),
    notes: tuple[str, ...] = (),
) -> Selection:
    """Selection under any advantage, on the `chosen` groups."""
    dof = run.dof[chosen]

    def covariances(vector: np.ndarray) -> list[Estimate]:
        sums = run.groups.sum(vector[:, None] * run.centred)[chosen]
        return list(map(ratio_of_sums, sums.T, dof.T))

    means = covariances(advantage)
    by_reward = {name: covariances(part) for name, part in parts.items()}
    tilt = covariances(_relative_weights(run) * advantage) if len(run.updates) else None
    direct = _direct(run, advantage, chosen)
    spread = np.sqrt(divide(run.squares[chosen].sum(0), dof.sum(0)))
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
    return Selection(features, (*notes, *run.notes))


def _relative_weights(run: Run) -> np.ndarray:
    """Each rollout's mean loss weight over that of its batch, less 1. It is 0 until it is used."""
    weights = run.updates.loss_weights(len(run.advantage))
    uses = np.bincount(weights.indices, minlength=weights.shape[1])
    mean = divide(weights.sum(0), uses, np.nan)
    batches = run.generations
    relative = divide(batches.centre(mean), np.nan_to_num(batches.mean(mean))[batches.index])
    return np.where(np.abs(relative) < 1e-5, 0, relative)  # the weights are float32


def _direct(
    run: Run, advantage: np.ndarray, chosen: np.ndarray | slice
) -> dict[int, Estimate | str]:
    """β for each feature, or why it has none.

    The rewards' own scores explain the advantage by construction, so behaviours are held against
    behaviours and rewards against rewards.
    """
    included = np.zeros(len(run.groups), bool)
    included[chosen] = True
    groups, rows = int(included.sum()), included[run.groups.index]
    is_reward = np.array([name.startswith(REWARD) for name in run.names])
    direct: dict[int, Estimate | str] = {}
    for family in filter(len, (np.flatnonzero(is_reward), np.flatnonzero(~is_reward))):
        centred = run.centred[:, family] * rows[:, None]
        gram = centred.T @ centred
        inverse = inverse_covariance(gram)
        beta = inverse @ (centred.T @ advantage)
        influence = run.groups.sum(centred * (advantage - centred @ beta)[:, None]) @ inverse
        free = groups - int(np.count_nonzero(np.diag(gram)))
        variance = np.sum(influence**2, axis=0) * groups / max(free, 1)
        identified = np.diag(inverse @ gram) > 1 - 1e-6
        for i, feature in enumerate(family):
            if not gram[i, i]:
                direct[feature] = "constant within every group"
            elif not identified[i]:
                direct[feature] = "collinear with other features"
            else:
                direct[feature] = Estimate.of(beta[i], variance[i], free)
    return direct
