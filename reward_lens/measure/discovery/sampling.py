"""A bounded sample of a long run's groups, spread over its sources, stretches and steps."""

import numpy as np

from reward_lens.measure.frame.run import Run

MOST_ROLLOUTS = 32_768
LARGEST_GROUP = 32  # so that a few huge groups do not fill the sample
_GOLDEN = (5**0.5 - 1) / 2  # whose multiples spread evenly, with no period to alias the data's


def sample(run: Run, characters: float) -> np.ndarray:
    """Rows with at most about this much text. A smaller sample lies within a larger one."""
    groups, sizes = run.groups, run.column("response_chars")
    rows = np.arange(len(sizes))
    if sizes.sum() <= characters and len(rows) <= MOST_ROLLOUTS:
        return rows
    is_kept = rows - groups.starts[groups.index] < LARGEST_GROUP
    stretch = np.searchsorted([each.rows.stop for each in run.stretches], groups.starts, "right")
    share = np.bincount(stretch)[stretch] / len(groups)
    for members in run.slices.values():
        share = np.where(members, np.minimum(share, members.mean()), share)
    # A small source gets more than its share, and a group that teaches nothing less.
    turn = (np.arange(1, len(groups) + 1) * _GOLDEN % 1) * np.sqrt(share) * np.where(run.tied, 4, 1)
    order = np.argsort(turn, kind="stable")
    fits = np.cumsum(groups.sum(sizes * is_kept)[order]) <= characters
    fits &= np.cumsum(groups.sum(is_kept)[order]) <= MOST_ROLLOUTS
    fits[0] = True
    return rows[is_kept & np.isin(groups.index, order[fits])]
