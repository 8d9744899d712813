"""The batch route: a feature's level from the mean of each batch, which any record supports."""

import math

import numpy as np
from scipy import linalg, sparse

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.levels import Levels, fit_levels, knots_of
from reward_lens.stats.arithmetic import divide, running_total
from reward_lens.stats.estimates import ratio_of_sums

NEIGHBOUR_GROUPS = 40
MOST_PIECES = 100
MOST_CONFOUNDING = 0.75  # the share of any shape of the level that prompts alone could imitate
SHIFT_RATE = 0.01  # how often a feature is corrected for a sampler that does not shift it


class BatchMeans:
    """Each batch's mean over its groups, and the sampling variance of that mean.

    Arrays have features along their last axis. A batch on which a feature is missing has a NaN
    mean and an infinite variance. `shifted` marks the features that were corrected for the sampler.
    """

    def __init__(self, run: Run) -> None:
        run = run.pooled
        self.steps, self._batch = run.steps, run.by_step.index
        shifts = _sampler_shifts(run)
        self.shifted = shifts.any(0)
        means = run.groups.mean(run.values) + shifts
        self.by_group, self._inflation = _without_prompt_effects(run, means)
        self.mean = run.by_step.mean(self.by_group)
        self.variance = np.full(self.mean.shape, np.inf)
        self.dof = np.zeros(len(run.names))
        counts = run.by_step.count(self.by_group)
        for i in range(len(run.names)):
            batch, values = self._present(i)
            if len(values) > 1:
                sums = np.bincount(batch, _noise(values) * self._inflation, len(run.steps))
                self.variance[:, i] = divide(sums, counts[:, i] ** 2, np.inf)
                self.dof[i] = 2 / 3 * min(len(values) - 1, 2 * NEIGHBOUR_GROUPS)

    def levels(self, feature: int) -> Levels | None:
        """From the first batch that has the feature to the last. None unless they are two."""
        batch, values = self._present(feature)
        if not len(batch) or batch[0] == batch[-1]:
            return None
        steps, noise = self.steps[batch], _noise(values)
        if not noise.all():
            knots = steps[knots_of(steps).starts]
            rises = np.zeros(len(knots) - 1)
            return Levels(knots, values[0], rises, np.diag(rises), np.inf)
        # Where a floor holds the variance up, small residuals are no sign of little noise.
        seen = np.mean(np.diff(values) ** 2 / (noise[1:] + noise[:-1]))
        return fit_levels(steps, values, noise, (len(values) - 1) * min(seen, 1) / self._inflation)

    def _present(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        present = ~np.isnan(self.by_group[:, feature])
        return self._batch[present], self.by_group[present, feature]


def _noise(means: np.ndarray) -> np.ndarray:
    """Each group's variance. Neighbours share a level, so their differences show it."""
    jumps, place = np.diff(means) ** 2 / 2, np.arange(len(means))
    totals = running_total(jumps)

    def near(before: int, after: int) -> np.ndarray:
        low, high = np.clip((place - before, place + after), 0, len(jumps))
        return (totals[high] - totals[low]) / (high - low)

    # One side alone shows the noise that follows a jump, and an outlier at an end of the run.
    one_side = np.maximum(near(NEIGHBOUR_GROUPS, 1), near(1, NEIGHBOUR_GROUPS)) / 1.5
    local = np.maximum(near(NEIGHBOUR_GROUPS, NEIGHBOUR_GROUPS), one_side)
    # A stretch in which nothing varied must not get unbounded weight.
    return np.maximum(local, jumps.mean() / 4)


def _sampler_shifts(run: Run) -> np.ndarray:
    """Each group's Cov(π_trainer/π_sampler, f), which takes its mean to the trainer's policy.

    It is 0 for a feature that the sampler does not clearly shift, to which it would add only noise.
    """
    shifts = np.zeros((len(run.groups), len(run.names)))
    if run.importance is None:
        return shifts
    sums = run.groups.sum(run.importance[:, None] * run.centred)
    for i, present in enumerate(~np.isnan(run.values.T)):
        if ratio_of_sums(sums[:, i], run.dof[:, i]).excludes_zero(SHIFT_RATE):
            shifts[:, i] = divide(sums[:, i], run.dof[:, i] * run.importance[present].mean())
    return shifts


def _without_prompt_effects(run: Run, means: np.ndarray) -> tuple[np.ndarray, float]:
    """Take out the differences between prompts that recur in every quarter of the run.

    They are fitted jointly with the level. Other prompts stay as they are, and so do all if their
    order repeats, since their effect could not then be told from the policy's movement. Also
    returns the factor by which the fit makes the remaining scatter understate the level's error.
    """
    prompt = run.prompts
    seen = np.zeros((prompt.max() + 1, 4), bool)
    seen[prompt, np.arange(len(prompt)) * 4 // len(prompt)] = True
    recurring = seen[prompt].all(1)
    adjusted, inflation = means.copy(), 1.0
    for column in adjusted.T:
        (rows,) = np.nonzero(recurring & ~np.isnan(column))
        if not len(rows) or not np.ptp(values := column[rows]):
            continue
        ids = np.unique(prompt[rows], return_inverse=True)[1]
        level = _hats(run.by_step.index[rows])
        if found := _prompt_effects(ids, level, values):
            effects, confounding = found
            column[rows] -= effects[ids] - effects[ids].mean()
            used = (len(effects) - 1) / len(prompt)
            inflation = max(inflation, 1 / (1 - used) / (1 - confounding))
            # A feature of the prompt alone leaves only rounding, which must not pass for movement.
            if np.ptp(column[rows]) < 1e-9 * np.ptp(values):
                column[rows] = values.mean()
    return adjusted, inflation


def _hats(batch: np.ndarray) -> sparse.csr_array:
    """A piecewise-linear basis over the batches, with about 2√batches pieces."""
    distinct, place = np.unique(batch, return_inverse=True)
    pieces = max(1, min(MOST_PIECES, math.ceil(2 * math.sqrt(len(distinct))), len(distinct) // 2))
    position = place * pieces / max(len(distinct) - 1, 1)
    left = np.minimum(position.astype(int), pieces - 1)
    shares = np.column_stack([left + 1 - position, position - left]).ravel()
    columns = np.column_stack([left, left + 1]).ravel()
    return sparse.csr_array((shares, columns, 2 * np.arange(len(batch) + 1)))


def _prompt_effects(
    ids: np.ndarray, level: sparse.csr_array, values: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Least squares for value = prompt's effect + level, and their mean confounding."""
    counts = np.bincount(ids)
    averaging = sparse.csr_array((1 / counts[ids], (ids, np.arange(len(ids)))))
    mean_level, mean = averaging @ level, averaging @ values
    gram = (level.T @ level).toarray()
    shared = (mean_level.T @ (mean_level * counts[:, None])).toarray()
    # The last share is the constant's, which is always 1.
    shares, shapes = linalg.eigh(shared, gram + 1e-12 * np.eye(len(gram)))
    shares, shapes = shares[:-1], shapes[:, :-1]
    if shares.max() > MOST_CONFOUNDING:
        return None
    fitted = shapes @ (shapes.T @ (level.T @ (values - mean[ids])) / (1 - shares))
    return mean - mean_level @ fitted, float(shares.mean())
