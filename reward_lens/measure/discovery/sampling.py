"""A bounded sample of a long run's groups, spread over its rewards, sources and steps."""

import numpy as np

from reward_lens.measure.discovery.targets import CHARACTERS, Targets
from reward_lens.measure.frame.blocks import floats
from reward_lens.measure.frame.run import Run

MOST_ROLLOUTS = 32_768
LARGEST_GROUP = 32  # so that a few huge groups do not fill the sample
FIRST_GROUPS = 32  # of each reward in each stretch, which are taken before any others
_GOLDEN = (5**0.5 - 1) / 2  # whose multiples spread evenly, with no period to alias the data's


def sample(targets: Targets, characters: float) -> np.ndarray:
    """Rows with at most about this much text, and some of every target's.

    A smaller sample lies within a larger one.
    """
    run = targets.run
    groups, sizes, rows = run.groups, floats(run.rows[CHARACTERS]), np.arange(len(run.ids))
    if sizes.sum() <= characters and len(rows) <= MOST_ROLLOUTS:
        return rows
    is_kept, turn = rows - groups.starts[groups.index] < LARGEST_GROUP, _turns(run)
    place = np.full(len(groups), FIRST_GROUPS)
    for telling in (target.telling for target in targets.on(rows)):
        if not is_kept[telling].any():
            is_kept[telling[:LARGEST_GROUP]] = True
        kept = telling[is_kept[telling]]
        own = np.unique(groups.index[kept])
        first = own[np.argsort(turn[own], kind="stable")[:FIRST_GROUPS]]
        place[first] = np.minimum(place[first], np.arange(len(first)))
    order = np.lexsort((turn, place))
    fits = np.cumsum(groups.sum(sizes * is_kept)[order]) <= characters
    fits &= np.cumsum(groups.sum(is_kept)[order]) <= MOST_ROLLOUTS
    fits[: max(np.count_nonzero(place == 0), 1)] = True
    return rows[is_kept & np.isin(groups.index, order[fits])]


def _turns(run: Run) -> np.ndarray:
    """Low turns are taken first. A small source gets more than its share, and a tied group less."""
    groups = run.groups
    stretch = np.searchsorted([each.rows.stop for each in run.stretches], groups.starts, "right")
    share = np.bincount(stretch)[stretch] / len(groups)
    for members in run.slices.values():
        share = np.where(members, np.minimum(share, members.mean()), share)
    return (np.arange(1, len(groups) + 1) * _GOLDEN % 1) * np.sqrt(share) * np.where(run.tied, 4, 1)
