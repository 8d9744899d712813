"""Rebuild the trainer's advantage as a sum of one part for each reward function."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from reward_lens.stats.arithmetic import divide
from reward_lens.stats.groups import Groups

EPSILON = 1e-4  # what TRL adds to a standard deviation before dividing by it
FLOAT32_NOISE = 1e-6

Scale = Literal[
    "group",
    "group_population",
    "batch",
    "none",
    "each_reward",
    "leave_one_out",
    "leave_one_out_by_batch",
]


class Scaling(NamedTuple):
    """How rewards become advantages, once each group's mean is taken off.

    Attributes:
        by: The spread that they are divided by. "each_reward" standardises every reward in its
            group, and then their sum in its batch. "leave_one_out" takes off the others' mean.
            "group_population" takes a group's spread with K, not K − 1, as NumPy does.
        factor: Any constant beyond that, such as another denominator in the spread.
        epsilon: What is added to a group's spread.
    """

    by: Scale
    factor: float = 1.0
    epsilon: float = EPSILON


GRPO = Scaling("group")
SCALINGS = tuple(map(Scaling, get_args(Scale)))


def tied_groups(weighted: np.ndarray, groups: Groups) -> np.ndarray:
    """Groups whose total rewards are equal, up to float32 rounding."""
    size = np.maximum.reduceat(np.nansum(np.abs(weighted), axis=1), groups.starts)
    return groups.spread(_zero_filled(weighted).sum(1)) <= FLOAT32_NOISE * size


def advantage_parts(
    scores: np.ndarray, weights: np.ndarray, groups: Groups, batches: Groups, scaling: Scaling
) -> np.ndarray:
    """Split the advantage by reward function. Given the scale it is linear in them.

    Args:
        scores: Shape (rollouts, rewards), NaN where a function gave no score.
        weights: The same shape.
        groups: The rollouts that share a prompt.
        batches: The rollouts that were scored together.
    """
    return scaling.factor * _parts(scores, weights, groups, batches, scaling)


def closest_scaling(
    scores: np.ndarray, weights: np.ndarray, groups: Groups, batches: Groups, advantage: np.ndarray
) -> Scaling:
    """The scaling that comes nearest to a trainer's own advantages. A tie goes to the commoner."""
    best, least = GRPO, np.inf
    for scaling in SCALINGS:
        rebuilt = advantage_parts(scores, weights, groups, batches, scaling).sum(1)
        factor = float(rebuilt @ advantage / (rebuilt @ rebuilt)) if rebuilt.any() else 1.0
        error = np.linalg.norm(advantage - factor * rebuilt)
        if error < least - FLOAT32_NOISE * np.linalg.norm(advantage):
            best, least = Scaling(scaling.by, factor), error
    return best


def _parts(
    scores: np.ndarray, weights: np.ndarray, groups: Groups, batches: Groups, scaling: Scaling
) -> np.ndarray:
    by = scaling.by
    if by == "each_reward":
        standard = groups.centre(scores) / (groups.spread(scores)[groups.index] + EPSILON)
        weighted = _zero_filled(np.where(np.isnan(scores), np.nan, weights * standard))
        return _scaled(batches.centre(weighted), weighted, batches)
    weighted = _zero_filled(weights * scores)
    parts = groups.centre(weighted)
    if by.startswith("leave_one_out"):
        scored = groups.count(weighted[:, 0])
        parts *= divide(scored, scored - 1)[groups.index, None]
        if by == "leave_one_out_by_batch":
            alone = np.isnan(weighted[:, :1]) | (scored < 2)[groups.index, None]
            return _scaled(parts, np.where(alone, np.nan, parts), batches)
    if by == "batch":
        return _scaled(parts, weighted, batches)
    if by.startswith("group"):
        # Rewards that cancel leave no scale, and dividing by EPSILON would make their parts huge.
        parts[tied_groups(weighted, groups)[groups.index]] = 0
        if by == "group_population":
            scored = groups.count(weighted.sum(1))
            weighted = weighted * np.sqrt(divide(scored - 1, scored))[groups.index, None]
        return _scaled(parts, weighted, groups, scaling.epsilon)
    return parts


def _zero_filled(weighted: np.ndarray) -> np.ndarray:
    """As in the trainer: a missing score adds nothing, and a rollout with none sits out."""
    return np.where(np.isnan(weighted).all(1, keepdims=True), np.nan, np.nan_to_num(weighted))


def _scaled(
    parts: np.ndarray, weighted: np.ndarray, over: Groups, epsilon: float = EPSILON
) -> np.ndarray:
    return parts / (over.spread(weighted.sum(1))[over.index, None] + epsilon)
