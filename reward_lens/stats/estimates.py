"""Estimates with intervals, and the bootstrap and jackknife that give some of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from reward_lens.result import Result
from reward_lens.stats.arithmetic import divide

BOOTSTRAP_DRAWS = 2000


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """A value with its standard error and 95% interval. With too little data both are infinite."""

    value: float
    stderr: float
    low: float
    high: float
    _dof: float = field(default=math.inf, compare=False)

    @classmethod
    def of(cls, value: float, variance: float, dof: float = math.inf) -> Estimate:
        """Student's interval."""
        if not (dof > 0 and math.isfinite(variance)):
            return cls(float(value), math.inf, -math.inf, math.inf)
        stderr = math.sqrt(max(variance, 0.0))
        reach = t_quantile(0.975, dof) * stderr
        return cls(float(value), stderr, float(value - reach), float(value + reach), dof)

    def excludes_zero(self, rate: float = 0.05) -> bool:
        """Whether it differs from 0 in a two-sided test with this false-alarm rate."""
        return bool(abs(self.value) > t_quantile(1 - rate / 2, self._dof) * self.stderr)

    def within(self, lowest: float, highest: float) -> Estimate:
        value, low, high = np.clip((self.value, self.low, self.high), lowest, highest).tolist()
        return Estimate(value, self.stderr, low, high, self._dof)

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "not measured"
        if self.value == self.low == self.high == 0:
            return "0"
        # Enough digits to tell the interval's ends apart.
        width = self.high - self.low
        sharpness = abs(self.value) / width if 0 < width < math.inf else 0
        digits = min(8, max(3, 2 + int(math.log10(sharpness or 1))))
        return f"{self.value:+.{digits}g} [{self.low:+.{digits}g}, {self.high:+.{digits}g}]"


ZERO = Estimate(0.0, 0.0, 0.0, 0.0)
UNKNOWN = Estimate(math.nan, math.inf, -math.inf, math.inf)


def t_quantile(p: float, dof: float) -> float:
    return float(special.stdtrit(min(dof, 1e9), p))


def satterthwaite(variances: np.ndarray, dofs: np.ndarray | float) -> float:
    """Degrees of freedom of a sum of independent variance estimates."""
    if not (total := variances.sum()) or not math.isfinite(total):
        return math.inf
    return float(1 / divide((variances / total) ** 2, dofs).sum())


def difference(first: Estimate, second: Estimate, share: float = 1.0) -> Estimate:
    """first − share · second, where their errors are independent."""
    variances = np.array([first.stderr, share * second.stderr]) ** 2
    dof = satterthwaite(variances, np.array([first._dof, second._dof]))
    return Estimate.of(first.value - share * second.value, variances.sum(), dof)


def ratio_of_sums(tops: np.ndarray, bottoms: np.ndarray, least_variance: float = 0.0) -> Estimate:
    """Σ tops / Σ bottoms over independent units, such as groups. `least_variance` is of Σ tops."""
    units = int(np.count_nonzero(bottoms))
    if not units:
        return UNKNOWN
    value = tops.sum() / bottoms.sum()
    scatter = max(np.sum((tops - value * bottoms) ** 2), least_variance) / bottoms.sum() ** 2
    return Estimate.of(value, scatter * units / max(units - 1, 1), units - 1)


def block_labels(steps: int) -> np.ndarray:
    """Each step's block. Blocks of about √steps keep neighbouring steps together."""
    return np.arange(steps) * min(steps, max(8, min(math.isqrt(steps), 200))) // steps


def block_bootstrap(series: np.ndarray, statistic: Callable[..., np.ndarray]) -> Estimate:
    """A statistic of column sums, with the spread it has when blocks of steps are resampled.

    Args:
        series: Shape (steps, columns).
        statistic: Takes each column's sum, as an array over draws.
    """
    sums = np.add.reduceat(series, np.unique(block_labels(len(series)), return_index=True)[1])
    count = len(sums)
    picks = np.random.default_rng(0).multinomial(count, [1 / count] * count, BOOTSTRAP_DRAWS)
    draws = statistic(*(picks @ sums).T)
    value = float(statistic(*sums.sum(0)[:, None])[0])
    return Estimate.of(value, np.nanvar(draws) * count / max(count - 1, 1), count - 1)


def jackknife_ratio(
    sums: np.ndarray, replicates: np.ndarray, other: Sequence[Estimate] = ()
) -> Estimate:
    """top / bottom, given both for all the data and with each block left out in turn.

    Unknown unless the bottom is positive in every replicate. The interval is Fieller's: each r at
    which top − r·bottom may be 0. It is open at one end or both if the bottom may be 0.

    Args:
        other: Further errors of the top.
    """
    (top, bottom), blocks = sums.tolist(), len(replicates)
    if not (bottom > 0 and np.all(replicates[:, 1] > 0)):
        return UNKNOWN
    (upper, shared), (_, lower) = (np.cov(replicates.T) * blocks).tolist()
    ratio, more = top / bottom, [error.stderr**2 for error in other]
    variances = np.array([max(upper - 2 * ratio * shared + ratio**2 * lower, 0), *more])
    dof = satterthwaite(variances, np.array([blocks - 1, *(error._dof for error in other)]))
    limit = t_quantile(0.975, dof) ** 2
    a, b = bottom**2 - limit * lower, top * bottom - limit * shared
    room = b**2 - a * (top**2 - limit * (upper + sum(more)))
    ends = [(b + sign * math.sqrt(room)) / a for sign in (-1, 1)] if 0 <= room < math.inf else []
    low = max((end for end in ends if end <= ratio), default=-math.inf)
    high = min((end for end in ends if end >= ratio), default=math.inf)
    return Estimate(ratio, math.sqrt(variances.sum()) / bottom, low, high, dof)


def percentile_bootstrap(values: np.ndarray, draws: int = 5000) -> Estimate:
    """The mean of independent values, such as episodes' returns, with its percentile interval."""
    picks = np.random.default_rng(0).integers(len(values), size=(draws, len(values)))
    means = values[picks].mean(1)
    low, high = np.quantile(means, (0.025, 0.975)).tolist()
    return Estimate(float(values.mean()), float(means.std()), low, high)


def inverse_covariance(covariance: np.ndarray) -> np.ndarray:
    """C⁺, taken on the correlations so that it does not depend on the features' units."""
    scale = divide(np.ones(1), np.sqrt(np.maximum(np.diagonal(covariance, 0, -2, -1), 0)))
    outer = scale[..., :, None] * scale[..., None, :]
    return np.linalg.pinv(covariance * outer, rcond=1e-8, hermitian=True) * outer
