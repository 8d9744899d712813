"""Tell which completions of a group are copies of each other, or nearly."""

import numpy as np

from reward_lens.measure.frame.text import Tokens
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.groups import Groups

LONG = 50  # words, from which a near copy counts as a copy
_ODD = np.random.default_rng(0).integers(2**32, size=256, dtype=np.uint32) | np.uint32(1)
_MINIMA = 4


def fingerprints(words: Tokens) -> np.ndarray:
    """A number for each text, from its pairs of neighbouring words.

    A long text's is a MinHash: two that share a fraction J of their pairs agree with chance J⁴.
    """
    sizes, prints = np.diff(words.bounds), np.zeros(len(words.bounds) - 1, np.uint32)
    if not len(words.ids):
        return prints
    starts, hashes = words.bounds[:-1][sizes > 0], _hashes(words).take(words.ids)
    previous = np.roll(hashes, 1)
    previous[starts] = 0
    pairs = _mixed(previous * _ODD[0] + hashes)
    near = sum(np.minimum.reduceat(pairs * odd, starts) * odd for odd in _ODD[1 : 1 + _MINIMA])
    exact = np.add.reduceat(pairs, starts, dtype=np.uint32)
    is_short: np.ndarray = sizes[sizes > 0] < LONG
    chosen: np.ndarray = np.where(is_short, exact, near)
    prints[sizes > 0] = chosen
    return prints


def diversity(prints: np.ndarray, groups: Groups) -> np.ndarray:
    """The share of each group's pairs of completions that differ. NaN for a group of one."""
    keys, counts = np.unique(groups.index << 32 | prints, return_counts=True)
    alike = np.bincount(keys >> 32, counts * (counts - 1))
    return 1 - divide(alike, groups.sizes * (groups.sizes - 1), np.nan)


def _hashes(words: Tokens) -> np.ndarray:
    """Of the spellings' bytes, so that no result depends on where a block begins."""
    _, offsets, content = words.spellings.buffers()
    ends = np.frombuffer(offsets, np.int32, len(words.spellings) + 1)
    places = np.arange(ends[-1], dtype=np.int32) - np.repeat(ends[:-1], np.diff(ends))
    terms = np.frombuffer(content, np.uint8, ends[-1]) * _ODD.take(places.astype(np.uint8))
    return _mixed(np.add.reduceat(terms, ends[:-1], dtype=np.uint32))


def _mixed(values: np.ndarray) -> np.ndarray:
    values ^= values >> 15
    values *= _ODD[-1]
    return values ^ values >> 13
