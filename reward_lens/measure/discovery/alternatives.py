"""Sets of phrases that take each other's place, found from the text alone.

When nearly every completion closes with one of ten offers of help, no single offer is paid more
than the others, and only the whole set shows what the few without one lose.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from reward_lens.measure.discovery.growth import surprise
from reward_lens.stats.groups import Groups

MOST_SETS = 12
MOST_PHRASES = 800
MOST_ROLLOUTS = 4096
SHARES = 0.02, 0.5  # of the rollouts, that one wording may have
STRAY = 0.02  # the share of a wording's holders that may have another too
TELLING = 9.0  # −log of the chance that two would avoid each other so


def alternatives(holders: sparse.csr_array, groups: Groups) -> Iterator[list[int]]:
    """Each set's columns. The latest rollouts are read, where a habit is commonest."""
    first = groups.starts[groups.index[-MOST_ROLLOUTS:][0]]
    holders, groups = holders[first:], Groups(groups.index[first:])
    shares = holders.mean(0)
    (columns,) = np.nonzero((SHARES[0] < shares) & (shares < SHARES[1]))
    columns = columns[np.argsort(-shares[columns], kind="stable")[:MOST_PHRASES]]
    matrix = holders[:, columns].toarray()
    sizes, cells = matrix.sum(0), np.add.reduceat(matrix, groups.starts)
    # How often each two would meet by chance. Phrases of different prompts never would.
    chance = cells.T @ (cells / groups.sizes[:, None].astype(np.float32))
    apart = chance * (matrix.T @ matrix <= STRAY * np.minimum.outer(sizes, sizes))
    for _ in range(MOST_SETS):
        if apart.max(initial=0) < TELLING:
            return
        members = [int(apart.argmax()) // len(columns)]
        while True:
            holds = matrix[:, members].any(1)
            shared, merit = np.array([holds, surprise(groups, holds)], np.float32) @ matrix
            merit *= shared <= STRAY * sizes
            if merit.max() < TELLING:
                break
            members.append(int(merit.argmax()))
        is_used = (matrix[:, members].T @ matrix).max(0) > 0.9 * sizes
        apart[is_used] = apart[:, is_used] = 0
        yield columns[members].tolist()
