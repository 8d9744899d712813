"""The batch route: a feature's level from the mean of each batch, which any record supports."""

import numpy as np
from scipy import linalg, sparse

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.curve import piece_count
from reward_lens.stats.arithmetic import divide, window_sum

NEIGHBOUR_GROUPS = 40
MOST_CONFOUNDING = 0.75  # the share of any shape of the level that prompts alone could imitate


class BatchMeans:
    """Each batch's mean over its groups, and the sampling variance of that mean.

    Arrays have features along their last axis. A batch on which a feature is missing has a NaN
    mean and an infinite variance.
    """

    def __init__(self, run: Run) -> None:
        run = run.pooled
        self.steps = run.steps
        self.by_group, inflation = _without_prompt_effects(run, run.groups.mean(run.values))
        self.mean = run.by_step.mean(self.by_group)
        self.variance = np.full(self.mean.shape, np.inf)
        self.dof = np.zeros(len(run.names))
        counts = run.by_step.count(self.by_group)
        for i, means in enumerate(self.by_group.T):
            (present,) = np.nonzero(~np.isnan(means))
            if len(present) < 2:
                continue
            # Neighbouring groups share a level, so their differences show the sampling noise.
            jumps = np.diff(means[present]) ** 2 / 2 * inflation
            near = window_sum(np.ones(len(jumps)), NEIGHBOUR_GROUPS)
            # A stretch in which nothing varied must not get unbounded weight.
            local = np.maximum(window_sum(jumps, NEIGHBOUR_GROUPS) / near, jumps.mean() / 4)
            local = np.append(local, local[-1])
            sums = np.bincount(run.by_step.index[present], local, len(run.steps))
            self.variance[:, i] = divide(sums, counts[:, i] ** 2, np.inf)
            self.dof[i] = 2 / 3 * near.mean()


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
    """A piecewise-linear basis over the batches, about as fine as that of the fitted curve."""
    distinct, place = np.unique(batch, return_inverse=True)
    pieces = max(1, min(piece_count(len(distinct)), len(distinct) // 2))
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
