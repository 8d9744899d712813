"""The closure test: do the measured terms account for the residual ρ = Δz_obs − Δz_pred?"""

import math
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from reward_lens.stats.arithmetic import divide, rms
from reward_lens.stats.estimates import UNKNOWN, Estimate, block_bootstrap, t_quantile
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import say

Verdict = Literal["closed", "unmodelled", "incomplete", "over", "undetermined"]

FALSE_ALARMS = 0.02  # shared by all of a run's features
POWER = 0.9
TOLERANCE = 0.02  # of predicted_rms
FEWEST_SPANS = 3
FEWEST_CELLS = 5
FEWEST_VARYING_GROUPS = 8


class Outcome(NamedTuple):
    finding: Literal["closed", "excess", "over", "undetermined"]
    ratio: Estimate = UNKNOWN
    composed_variance: float = math.nan
    unexplained_rms: float = math.nan
    detectable_u: float = math.inf
    steps: int = 0
    remedy: str = ""

    def doubted(self, reason: str | None) -> Outcome:
        """An excess stands whatever the doubt, but `closed` means that it could have failed."""
        if reason and self.finding == "closed":
            return self._replace(finding="undetermined", remedy=reason)
        return self


def undetermined(remedy: str) -> Outcome:
    return Outcome("undetermined", remedy=remedy)


def paired_closure(
    residual: np.ndarray, composed: np.ndarray, tolerance: float, features: int
) -> Outcome:
    """Both sides come from one fresh batch, so they differ only by rounding or a hidden force.

    Args:
        residual: ρ for each span.
        composed: The sum of the terms for each span, which carries their covariances.
        tolerance: The size below which an unexplained part counts as closed.
        features: How many features share the false-alarm rate.
    """
    count = len(residual)
    if count < FEWEST_SPANS:
        return undetermined(say("few_spans", count=count, fewest=FEWEST_SPANS))
    alpha = FALSE_ALARMS / features / 2
    unexplained = residual - composed
    if not np.isfinite(unexplained + tolerance).all():
        return undetermined(say("not_finite"))
    limit = tolerance * math.sqrt(special.chdtri(count, alpha) / count)
    steady = abs(unexplained.mean()) - t_quantile(1 - alpha / 2, count - 1) * math.sqrt(
        unexplained.var(ddof=1) / count
    )

    def variance_ratio(n: np.ndarray, *sums: np.ndarray) -> np.ndarray:
        top, bottom = (sums[i + 1] - sums[i] ** 2 / n for i in (0, 2))
        return divide(top, bottom, np.nan)

    moments = np.column_stack([np.ones(count), residual, residual**2, composed, composed**2])
    return Outcome(
        "excess" if rms(unexplained) > limit or steady > tolerance else "closed",
        ratio=block_bootstrap(moments, variance_ratio) if composed.any() else UNKNOWN,
        composed_variance=float(composed.var()),
        unexplained_rms=rms(unexplained),
        detectable_u=limit * math.sqrt(count / special.chdtri(count, POWER)),
        steps=count,
    )


def batch_closure(level: np.ndarray, batch: np.ndarray, features: int) -> Outcome:
    """Test whether the level, less all predicted movement, is constant up to sampling error.

    Consecutive differences share a batch, so the test works on levels. Groups in one cell, a batch
    or a pair of one-group batches, measure the sampling error.

    Args:
        level: Each group's mean, less the movement predicted up to its step. NaN if missing.
        batch: Each group's batch.
        features: How many features share the false-alarm rate.
    """
    level, batch = level[~np.isnan(level)], batch[~np.isnan(level)]
    batches = Groups(batch) if len(batch) else None
    if batches is None or len(batches) < 2 * FEWEST_CELLS:
        return undetermined(say("few_batches", fewest=2 * FEWEST_CELLS))
    merged = 2 if np.median(batches.sizes) < 2 else 1
    cells = Groups(batches.index // merged)
    count, within_dof = len(cells), float(len(level) - len(cells))
    means = cells.mean(level)
    within = np.sum(cells.centre(level) ** 2) / within_dof
    if not within:
        return undetermined(say("no_scatter"))

    # A few outlying groups carry most of a heavy-tailed feature's variance, which costs freedom.
    deviation = level - level.mean()
    freedom = min(1.0, 3 * np.mean(deviation**2) ** 2 / np.mean(deviation**4))
    within_dof *= freedom
    scatter_dof = freedom * 2 * (count - 1) ** 2 / (3 * count - 4)
    composed = within * np.mean(1 / cells.sizes[1:] + 1 / cells.sizes[:-1])
    ratio = np.mean(np.diff(means) ** 2) / composed
    between = np.sum(cells.sizes * (means - level.mean()) ** 2) / (count - 1) / within
    time = cells.index - cells.index.mean()
    drift, drift_error = time @ deviation / (time @ time), math.sqrt(within / (time @ time))

    alpha = FALSE_ALARMS / features / 4
    drift_limit = t_quantile(1 - alpha / 2, within_dof)

    def quantile(p: float, dof: float = scatter_dof) -> float:
        return float(special.fdtri(dof, within_dof, p))

    excess = (
        ratio > quantile(1 - alpha)
        or between > quantile(1 - alpha, freedom * (count - 1))
        or abs(drift) > drift_limit * drift_error
    )
    low, high = ratio / quantile(0.975), ratio / quantile(0.025)
    floors = (
        math.sqrt(composed * (quantile(1 - alpha) / quantile(1 - POWER) - 1) / merged),
        (drift_limit + special.ndtri(POWER)) * drift_error / merged,
    )
    return Outcome(
        "excess" if excess else "over" if ratio < quantile(alpha) else "closed",
        ratio=Estimate(
            float(ratio), ratio * math.sqrt(2 / scatter_dof + 2 / within_dof), low, high
        ),
        composed_variance=float(composed),
        unexplained_rms=math.sqrt(max(composed * (ratio - 1), 0) + (drift / merged) ** 2),
        detectable_u=min(floors),
        steps=count - 1,
    )
