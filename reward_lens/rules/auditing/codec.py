"""Re-Pair: a lossless grammar for a sequence of tokens, with its two-part length in bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from reward_lens.errors import InputError

MOST_PRODUCTIONS = 96


@dataclass(frozen=True, eq=False)
class Grammar:
    """Symbol s stands for `terminals[s]`, or past those for a production's pair of symbols."""

    terminals: tuple[int, ...]
    productions: tuple[tuple[int, int], ...]
    sequence: np.ndarray

    @property
    def bits(self) -> int:
        """L2 = g(T+1) + Σ g(terminal+1) + g(P+1) + 2Pw + g(m+1) + mw, with w = ⌈log₂(T+P)⌉."""
        counts = len(self.terminals), len(self.productions), len(self.sequence)
        width = max(counts[0] + counts[1] - 1, 0).bit_length()
        header = sum(_gamma(n + 1) for n in (*counts, *self.terminals))
        return header + (2 * counts[1] + counts[2]) * width

    def decode(self) -> np.ndarray:
        spelled = [np.array([token]) for token in self.terminals]
        for left, right in self.productions:
            spelled.append(np.concatenate([spelled[left], spelled[right]]))
        lengths = np.array([len(tokens) for tokens in spelled], int)
        ends, used = lengths.cumsum()[self.sequence], lengths[self.sequence]
        places = np.repeat(ends - used.cumsum(), used) + np.arange(used.sum())
        return np.concatenate([*spelled, np.zeros(0, int)])[places]


def encode(tokens: Sequence[int] | np.ndarray, productions: int = MOST_PRODUCTIONS) -> Grammar:
    """Replace the commonest adjacent pair until none occurs twice, or `productions` are made.

    Overlapping occurrences count once, from the left. A tie goes to the smallest pair.
    """
    tokens = np.asarray(tokens)
    if tokens.ndim != 1 or (len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0)):
        raise InputError("Tokens must be a flat sequence of whole numbers from 0 up.")
    terminals = np.sort(pc.unique(tokens).to_numpy())
    sequence = np.searchsorted(terminals, tokens)
    base = len(terminals) + productions
    made: list[tuple[int, int]] = []
    while len(made) < productions and len(sequence) > 3:
        keys = _pair_keys(sequence, base)
        found, counts = (column.to_numpy() for column in pc.value_counts(keys).flatten())
        counts = np.where(found < 0, 0, counts)
        if counts.max() < 2:
            break
        key = int(found[counts == counts.max()].min())
        places = np.flatnonzero(keys == key)
        sequence[places] = len(terminals) + len(made)
        sequence = np.delete(sequence, places + 1)
        made.append(divmod(key, base))
    return Grammar(tuple(terminals.tolist()), tuple(made), sequence)


def _pair_keys(sequence: np.ndarray, base: int) -> np.ndarray:
    """A number for the pair that starts at each place, or −1 if it overlaps its like."""
    keys = sequence[:-1] * base
    keys += sequence[1:]
    doubles = np.flatnonzero(sequence[:-1] == sequence[1:])
    run_start = np.maximum.accumulate(np.where(np.diff(doubles, prepend=-2) > 1, doubles, 0))
    keys[doubles[(doubles - run_start) & 1 == 1]] = -1
    return keys


def _gamma(n: int) -> int:
    """The length of Elias's gamma code."""
    return 2 * n.bit_length() - 1
