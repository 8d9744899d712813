"""How one reward depends on a behaviour within groups, with other things held fixed."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from reward_lens.stats.arithmetic import divide
from reward_lens.stats.estimates import Estimate, inverse_covariance, ratio_of_sums
from reward_lens.stats.groups import Groups

FEWEST_CLUSTERS = 20
BINS = 48
_TILTS = np.geomspace(0.5, 500, 70)


class Line(NamedTuple):
    """`own` is the behaviour less what is held, and `gain` the sum of squares that it explains."""

    own: np.ndarray
    slope: float
    gain: float


class Fit:
    """Least squares on some rollouts. `scores` and `held` are centred within their groups."""

    def __init__(self, groups: Groups, scores: np.ndarray, held: np.ndarray) -> None:
        self.groups, self._held = groups, held
        gram = held.T @ held
        self._inverse = inverse_covariance(gram)
        self.dof = len(scores) - len(groups) - round(np.sum(self._inverse * gram))
        self.residual = self._without_held(scores)
        self.squares = float(self.residual @ self.residual)
        self.variance = self.squares / max(self.dof, 1)

    def holding(self, line: Line) -> Fit:
        return Fit(self.groups, self.residual, np.column_stack([self._held, line.own]))

    def own(self, values: np.ndarray) -> np.ndarray:
        groups = self.groups
        return self._without_held(values - (groups.sum(values) / groups.sizes)[groups.index])

    def line(self, values: np.ndarray) -> Line:
        own = self.own(values)
        squares, total = float(own @ own), float(own @ self.residual)
        return Line(own, total / squares, total**2 / squares) if squares > 1e-6 else Line(own, 0, 0)

    def own_squares(self, holders: sparse.csr_array) -> np.ndarray:
        """|own|² of each column of zeros and ones."""
        shared = holders.T @ self._held
        within = spread_within(holders, self.groups).sum(0)
        return np.maximum(within - np.sum(shared @ self._inverse * shared, axis=1), 0)

    def estimate(self, own: np.ndarray, outcome: np.ndarray) -> Estimate:
        """The slope of any outcome. Groups are the sampling unit, unless there are very few."""
        outcome = self.own(outcome)
        tops, bottoms = own * outcome, own**2
        by_group = self.groups.sum(bottoms)
        if by_group.sum() ** 2 >= FEWEST_CLUSTERS * (by_group @ by_group):
            return ratio_of_sums(self.groups.sum(tops), by_group)
        slope = ratio_of_sums(tops, bottoms)
        return Estimate.of(slope.value, slope.stderr**2 * len(own) / max(self.dof, 1), self.dof)

    def z(self, line: Line) -> float:
        """The evidence for a slope, as a normal deviate that holds far out in the tail.

        Its variance is the largest of three: the pooled one, each group's own, and each rollout's
        own. The last two are about the fitted slope, or a clear effect would count as noise.
        """
        if not (line.gain and self.dof > 1):
            return 0.0
        groups, own = self.groups, line.own
        errors, squares = (self.residual - line.slope * own) ** 2, own**2
        pooled = self.variance * squares.sum()
        by_group = groups.sum(squares) @ divide(groups.sum(errors), groups.sizes - 1)
        variance = max(pooled, by_group, squares @ errors * len(own) / self.dof)
        plain = abs(line.slope) * squares.sum() / math.sqrt(variance)
        return min(plain, _tail(own * np.sign(line.slope), self.residual, plain))

    def _without_held(self, centred: np.ndarray) -> np.ndarray:
        return centred - self._held @ (self._inverse @ (centred @ self._held))


def spread_within(holders: sparse.csr_array, groups: Groups) -> sparse.csr_array:
    """Each column's sum of squares about its mean in each group, shape (groups, columns)."""
    size = len(groups.index)
    adding = sparse.csr_array(
        (np.ones(size, np.float32), np.arange(size, dtype=np.int32), groups.bounds.astype(np.int32))
    )
    cells = adding @ holders
    cells.data *= 1 - cells.data / np.repeat(groups.sizes.astype(np.float32), np.diff(cells.indptr))
    return cells


def deviate(rate: float) -> float:
    """The z that chance passes, on either side, at this rate."""
    return -float(special.ndtri(rate / 2))


def _tail(weights: np.ndarray, residual: np.ndarray, z: float) -> float:
    """The normal deviate that is as rare as `z` is when residuals are drawn at random.

    It is the signed root of the saddlepoint approximation. A few rare, large rewards that fall on
    the holders of a rare cue give a large z and a small deviate.
    """
    (w, w_counts), (e, e_counts) = _binned(weights), _binned(residual)
    w, e = w / math.sqrt(w**2 @ w_counts), e / math.sqrt(e**2 @ e_counts / len(residual))
    exponents = np.multiply.outer(_TILTS, np.outer(w, e))
    top = exponents.max(2)
    cumulants = top + np.log(np.exp(exponents - top[..., None]) @ e_counts / len(residual))
    return math.sqrt(2 * max(np.max(_TILTS * z - cumulants @ w_counts), 0))


def _binned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bins = ((values - values.min()) * ((BINS - 1) / np.ptp(values))).astype(np.intp)
    counts = np.bincount(bins)
    return np.bincount(bins, values)[counts > 0] / counts[counts > 0], counts[counts > 0]
