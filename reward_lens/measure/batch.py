"""The batch route: a feature's level from the mean of each batch, which any record supports."""

import numpy as np

from reward_lens.measure.run import Run
from reward_lens.measure.stats import divide, window_sum

NEIGHBOUR_GROUPS = 40


class BatchMeans:
    """Each batch's mean over its groups, and the sampling variance of that mean.

    Arrays have features along their last axis. A batch on which a feature is missing has a NaN
    mean and an infinite variance.
    """

    def __init__(self, run: Run) -> None:
        run = run.pooled
        self.steps = run.steps
        self.by_group, fitted = _without_prompt_effects(run, run.groups.mean(run.values))
        self.mean = run.batches.mean(self.by_group)
        self.variance = np.full(self.mean.shape, np.inf)
        self.dof = np.zeros(len(run.names))
        counts = run.batches.count(self.by_group)
        for i, means in enumerate(self.by_group.T):
            (present,) = np.nonzero(~np.isnan(means))
            if len(present) < 2:
                continue
            # Neighbouring groups share a level, so their differences show the sampling noise.
            jumps = np.diff(means[present]) ** 2 / 2 / (1 - fitted)
            near = window_sum(np.ones(len(jumps)), NEIGHBOUR_GROUPS)
            # A stretch in which nothing varied must not get unbounded weight.
            local = np.maximum(window_sum(jumps, NEIGHBOUR_GROUPS) / near, jumps.mean() / 4)
            local = np.append(local, local[-1])
            sums = np.bincount(run.batches.index[present], local, len(run.steps))
            self.variance[:, i] = divide(sums, counts[:, i] ** 2, np.inf)
            self.dof[i] = 2 / 3 * near.mean()


def _without_prompt_effects(run: Run, means: np.ndarray) -> tuple[np.ndarray, float]:
    """Take out the differences between prompts that recur in every quarter of the run.

    Other prompts stay as they are, since their effect cannot be told from the policy's movement.
    Also returns the share of the degrees of freedom that this used up.
    """
    prompt, texts = run.prompts
    seen = np.zeros((len(texts), 4), bool)
    seen[prompt, np.arange(len(prompt)) * 4 // len(prompt)] = True
    recurring = seen[prompt].all(1)
    adjusted = means.copy()
    for column in adjusted.T:
        (rows,) = np.nonzero(recurring & ~np.isnan(column))
        if len(rows) and np.ptp(column[rows]):
            ids, values = prompt[rows], column[rows]
            column[rows] -= divide(np.bincount(ids, values), np.bincount(ids))[ids] - values.mean()
            # A feature of the prompt alone leaves only rounding, which must not pass for movement.
            if np.ptp(column[rows]) < 1e-9 * np.ptp(values):
                column[rows] = values.mean()
    return adjusted, max(seen.all(1).sum() - 1, 0) / len(prompt)
