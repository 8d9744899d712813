"""The two routes as one estimate: the batch route's rises, drawn towards the paired route's."""

import numpy as np

from reward_lens.measure.movement.levels import Levels
from reward_lens.measure.movement.paired import Changes
from reward_lens.stats.estimates import Estimate, satterthwaite


class Blend:
    """rise = batch + k·(paired − batch), from each knot to the next that the probes cover.

    Attributes:
        gap: Paired less batch route, over what is covered.
        best: The k that gives the total its least variance, which is never more than at 0.
    """

    def __init__(self, batch: Levels, paired: Changes, covered: np.ndarray, dof: float) -> None:
        self._batch, self._covered, self._dofs = batch, covered, np.array([batch.dof, dof])
        self._gaps = covered * (paired.value - batch.rises)
        self._covariance = paired.covariance * np.outer(covered, covered)
        variances = np.array([covered @ batch.covariance @ covered, self._covariance.sum()])
        variance = variances.sum()
        self.gap = Estimate.of(self._gaps.sum(), variance, satterthwaite(variances, self._dofs))
        # Above 1, the probed updates would be taken to speak for the others.
        shared = np.sum(batch.covariance @ covered)
        self.best = float(np.clip(shared / variance, 0, 1)) if variance else 0.0

    def at(self, k: float) -> Levels:
        batch, kept = self._batch, 1 - k * self._covered
        parts = batch.covariance * np.outer(kept, kept), k**2 * self._covariance
        dof = satterthwaite(np.array([part.sum() for part in parts]), self._dofs)
        # Batch means still give the level's mean over the run.
        pull = np.append(0, np.cumsum(k * self._gaps))
        start = batch.start - np.trapezoid(pull, batch.steps) / np.ptp(batch.steps)
        rises = batch.rises + k * self._gaps
        return Levels(batch.steps, start, rises, parts[0] + parts[1], dof)
