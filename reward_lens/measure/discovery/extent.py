"""Where and when a behaviour is paid for: in which slice of the data, and between which steps."""

from typing import NamedTuple

import numpy as np

from reward_lens.measure.discovery.fit import Fit
from reward_lens.measure.discovery.targets import Target
from reward_lens.measure.frame.slices import Slice
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.groups import Groups

CLEARLY = 14.0  # the rise in χ² that a narrower extent must bring
ELSEWHERE = 1 / 3  # the most that the rest of the data may pay, as a share of what a slice does
SLACK = 2.0  # of χ², within which the later of two starts is taken


class Extent(NamedTuple):
    """`ended` is None if it is still paid. `inside` marks the target's rollouts that it covers."""

    where: Slice | None
    began: int
    ended: int | None
    inside: np.ndarray


def extent_of(target: Target, fit: Fit, holds: np.ndarray, sign: float, is_whole: bool) -> Extent:
    """`fit` is of all the target's rollouts. It `is_whole` if no wording can be missing."""
    groups, own = target.groups, fit.own(holds)
    # A group tells nothing if the behaviour is constant there, or held as an earlier finding.
    plain = groups.sum(groups.centre(holds * 1.0) ** 2)
    own *= ((plain > 0) & (groups.sum(own**2) > plain / 10))[groups.index]
    tops, squares = own * fit.residual * sign, own**2
    where = _slice(target, tops, squares, _noise(fit, own))
    inside = np.ones(len(holds), bool) if where is None else target.slices[where]

    noise = _noise(fit, own * inside)
    by_step = Groups(target.steps)
    steps = target.steps[by_step.starts]
    tops, squares = by_step.sum(tops * inside), by_step.sum(squares * inside)
    start, is_late = _onset(tops, squares, noise)
    back, has_ended = _onset(tops[start:][::-1], squares[start:][::-1], noise)
    if has_ended and not is_whole:
        has_ended = _has_surely_ended(target, holds & inside, inside, steps[-1 - back], sign)
    ended = int(steps[-1 - back]) if has_ended else None
    if is_late:
        inside = inside & (target.steps >= steps[start])
    if ended is not None:
        inside = inside & (target.steps <= ended)
    return Extent(where, int(steps[start]), ended, inside)


def _has_surely_ended(
    target: Target, holds: np.ndarray, inside: np.ndarray, last: int, sign: float
) -> bool:
    """Once it has spread, those that seem to lack it may only have other words for it."""
    is_after = target.steps > last
    if holds[inside & is_after].mean() < max(0.5, holds[inside & ~is_after].mean()):
        return True
    paid, unpaid = (target.raw[each & ~is_after].mean() for each in (holds, inside & ~holds))
    return bool(sign * target.raw[holds & is_after].mean() < sign * (paid + unpaid) / 2)


def _noise(fit: Fit, own: np.ndarray) -> float:
    """The variance about the slope, in the rollouts that tell of it."""
    squares = max(own @ own, 1e-9)
    errors = fit.residual - own * (own @ fit.residual) / squares
    return max(own**2 @ errors**2 / squares * len(own) / fit.dof, 1e-6 * fit.variance)


def _slice(target: Target, tops: np.ndarray, squares: np.ndarray, noise: float) -> Slice | None:
    """One that pays clearly more than the rest, or outside which the behaviour is hardly seen."""
    top, square, merits = tops.sum(), squares.sum(), {}
    for part, inside in target.slices.items():
        total, weight = tops @ inside, squares @ inside
        if total <= 0 or inside.mean() > 0.9:
            continue
        if weight > 0.97 * square:
            is_apart = inside.mean() < 0.7
        else:
            slope, rest = total / weight, (top - total) / (square - weight)
            difference = (slope - rest) ** 2 * weight * (square - weight) / square
            is_apart = rest < ELSEWHERE * slope and difference > CLEARLY * noise
        if is_apart:
            merits[part] = total**2 / weight
    return max(merits, key=merits.__getitem__, default=None)


def _onset(tops: np.ndarray, squares: np.ndarray, noise: float) -> tuple[int, bool]:
    """The step from which a slope fits best, and whether that is clearly better than the first."""
    total, weight = (np.cumsum(each[::-1])[::-1] for each in (tops, squares))
    explained = divide(np.maximum(total, 0) ** 2, weight) / noise
    (near,) = np.nonzero((explained >= explained.max() - SLACK) & (squares > 0))
    start = int(near[-1]) if len(near) else 0  # the earlier ones were as likely paid by chance
    return start, bool(start and explained.max() - explained[0] > CLEARLY)
