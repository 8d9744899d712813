"""Rebuild the trainer's advantage as a sum of one part for each reward function."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reward_lens.stats.groups import Groups
from reward_lens.stats.estimates import divide

EPSILON = 1e-4  # what TRL adds to a standard deviation before dividing by it
FLOAT32_NOISE = 1e-6


def tied_groups(weighted: np.ndarray, groups: Groups) -> np.ndarray:
    """Groups whose total rewards are equal, up to float32 rounding."""
    size = np.maximum.reduceat(np.nansum(np.abs(weighted), axis=1), groups.starts)
    return groups.spread(_zero_filled(weighted).sum(1)) <= FLOAT32_NOISE * size


def advantage_parts(
    scores: np.ndarray,
    weights: np.ndarray,
    groups: Groups,
    batches: Groups,
    config: Mapping[str, Any],
) -> np.ndarray:
    """Split the advantage by reward function. Given the scale it is linear in them.

    Args:
        scores: Shape (rollouts, rewards), NaN where a function gave no score.
        weights: The same shape.
        groups: The rollouts that share a prompt.
        batches: The rollouts that were scored together.
        config: The record's `multi_objective_aggregation` and `scale_rewards`.
    """
    if config.get("multi_objective_aggregation") == "normalize_then_sum":
        standard = groups.centre(scores) / (groups.spread(scores)[groups.index] + EPSILON)
        weighted = _zero_filled(np.where(np.isnan(scores), np.nan, weights * standard))
        return _scaled(batches.centre(weighted), weighted, batches)
    weighted = _zero_filled(weights * scores)
    parts = groups.centre(weighted)
    if config.get("scale_rewards") == "leave_one_out":
        scored = groups.count(weighted[:, 0])
        parts *= divide(scored, scored - 1)[groups.index, None]
        if config.get("normalize_advantages"):
            alone = np.isnan(weighted[:, :1]) | (scored < 2)[groups.index, None]
            return _scaled(parts, np.where(alone, np.nan, parts), batches)
    if config.get("scale_rewards") == "batch":
        return _scaled(parts, weighted, batches)
    if config.get("scale_rewards") == "group":
        # Rewards that cancel leave no scale, and dividing by EPSILON would make their parts huge.
        parts[tied_groups(weighted, groups)[groups.index]] = 0
        return _scaled(parts, weighted, groups)
    return parts


def _zero_filled(weighted: np.ndarray) -> np.ndarray:
    """As in the trainer: a missing score adds nothing, and a rollout with none sits out."""
    return np.where(np.isnan(weighted).all(1, keepdims=True), np.nan, np.nan_to_num(weighted))


def _scaled(parts: np.ndarray, weighted: np.ndarray, over: Groups) -> np.ndarray:
    return parts / (over.spread(weighted.sum(1))[over.index, None] + EPSILON)
