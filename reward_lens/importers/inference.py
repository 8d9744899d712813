"""Recover what the files leave out: reward weights, and TRL's group size and scaling."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from reward_lens.errors import InputError
from reward_lens.stats.advantage import Scaling, advantage_parts
from reward_lens.stats.groups import Groups

MATCH = 2e-3  # the largest gap between a logged advantage and its recomputation
MODES = [Scaling("group"), Scaling("batch"), Scaling("none"), Scaling("each_reward")]


def weights_of_total(total: np.ndarray, parts: dict[str, np.ndarray]) -> dict[str, float]:
    """The weights under which `parts` add up to `total` on every row, if just one set does.

    Parts that never vary can only be seen as one sum, so theirs may be NaN. It cannot matter to an
    advantage.
    """
    known = np.isfinite(total)
    if not known.any() or any(np.isinf(values).any() for values in parts.values()):
        return {}
    total, filled = total[known], {n: np.nan_to_num(v[known]) for n, v in parts.items()}
    filled = {name: values for name, values in filled.items() if values.any()}
    if filled and np.allclose(sum(filled.values()), total, rtol=1e-5, atol=1e-5):
        return dict.fromkeys(filled, 1.0)
    varying = {name: values for name, values in filled.items() if np.ptp(values)}
    constant = [name for name in filled if name not in varying]
    if not varying:
        return {}
    matrix = np.column_stack([*varying.values(), *[np.ones(len(total))] * bool(constant)])
    weights, _, rank, _ = np.linalg.lstsq(matrix, total)
    # With no more distinct rows than unknowns, any total would fit.
    tested = len(np.unique(matrix, axis=0)) > rank == matrix.shape[1]
    if not (tested and np.allclose(matrix @ weights, total, rtol=1e-5, atol=1e-5)):
        return {}
    found = {
        n: w for n, w in zip(varying, weights.round(6).tolist(), strict=False) if abs(w) > 1e-5
    }
    return found | dict.fromkeys(constant if abs(weights[-1]) > 1e-5 else (), np.nan)


class Recipe(NamedTuple):
    group_size: int
    scaling: Scaling
    weights: np.ndarray | None  # None: the advantage could not be split


def trl_recipe(
    scores: np.ndarray, advantage: np.ndarray, prompts: list[Any], batches: Groups
) -> Recipe:
    """Find the group size, scaling and weights that reproduce the logged advantages."""
    runs = Groups(np.array([hash(prompt) for prompt in prompts]))
    block = int(np.gcd.reduce(np.union1d(runs.bounds, batches.bounds)))
    sizes = [size for size in range(2, block + 1) if block % size == 0]
    if not advantage.any():  # nothing to confirm against, so the prompts decide
        sizes = sizes[-1:]
    # Advantages sum to zero in a group, and so in any union of groups: the smallest is the group.
    balanced = [s for s in sizes if np.abs(advantage.reshape(-1, s).mean(1)).max() < MATCH]
    scores = np.where(np.isinf(scores), np.nan, scores)
    for size in balanced:
        for scaling, weights in _candidates(scores, advantage, size, batches):
            gaps = _gaps(weights, scores, advantage, size, batches, scaling)
            if np.abs(gaps).max() < MATCH:
                return Recipe(size, scaling, weights)
    if not balanced:
        raise InputError(
            "No block of consecutive rows shares a prompt and has advantages that sum to 0, so the "
            "groups cannot be confirmed. If the rows were sorted or filtered, use --format table."
        )
    return Recipe(balanced[0], MODES[0], None)


def _candidates(
    scores: np.ndarray, advantage: np.ndarray, size: int, batches: Groups
) -> Iterator[tuple[Scaling, np.ndarray]]:
    # TRL logs its rewards first and any extra columns after them.
    count = scores.shape[1]
    for rewards in range(count, 0, -1):
        yield from ((scaling, 1.0 * (np.arange(count) < rewards)) for scaling in MODES)
    centred = Groups(np.arange(len(scores)) // size).centre(scores)
    varying = centred.any(0)
    if not varying.any() or np.linalg.matrix_rank(centred, rtol=1e-5) < varying.sum():
        return  # collinear rewards could share their weight in any way
    start = np.linalg.lstsq(centred, advantage)[0]
    sample = batches.bounds[min(int(np.searchsorted(batches.bounds, 5000)), len(batches))]
    for scaling in MODES:
        data = (scores[:sample], advantage[:sample], size, Groups(batches.index[:sample]), scaling)
        fitted = optimize.least_squares(_gaps, start, args=data).x
        # Dividing by a spread hides the weights' common scale, so the largest is taken as 1.
        if scaling.by != "none":
            yield scaling, np.where(varying, fitted / np.abs(fitted[varying]).max(), 1).round(3)
        yield scaling, np.where(varying, fitted, 1).round(5)


def _gaps(
    weights: np.ndarray,
    scores: np.ndarray,
    advantage: np.ndarray,
    size: int,
    batches: Groups,
    scaling: Scaling,
) -> np.ndarray:
    groups = Groups(np.arange(len(scores)) // size)
    scores = np.where(weights == 0, np.nan, scores)  # an extra column never makes a row scorable
    return advantage_parts(scores, weights, groups, batches, scaling).sum(1) - advantage
