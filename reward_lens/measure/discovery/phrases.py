"""Count every word, and every phrase of two or three, in time linear in the text."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from reward_lens.stats.groups import Groups
from reward_lens.progress import progress

Phrase = tuple[str, ...]

LONGEST = 3
BLOCK_BYTES = 4 * 2**20
FEWEST_USES = 3  # within some one block of text
MOST_PHRASES = 200_000
_BITS = 21  # a phrase's key packs its words' ids, which start at 1
# Punctuation, emoji and the characters of scripts without spaces each count as a word.
_SINGLE = r"!-/:-@\[-^`{-~\u00a1-\u00bf\u2000-\u2bff\u3000-\u9fff\uff00-\uffef\U0001f000-\U0001faff"
_WORD = re.compile(rf"[^\s{_SINGLE}]+(?:['’][^\s{_SINGLE}]+)*|\S")


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def locate(phrase: Phrase, text: str) -> tuple[int, int] | None:
    """Where the phrase first stands in the text."""
    found = list(_WORD.finditer(text))
    lowered = [match.group().lower() for match in found]
    for i in range(len(found) - len(phrase) + 1):
        if tuple(lowered[i : i + len(phrase)]) == phrase:
            return found[i].start(), found[i + len(phrase) - 1].end()
    return None


class Block(NamedTuple):
    """Whole groups of rollouts, and how often each used each phrase."""

    rows: slice
    counts: sparse.csr_array


class PhraseCounts:
    """Works block by block, so that no sort or hash table grows with the run."""

    def __init__(self, texts: pa.ChunkedArray, groups: Groups) -> None:
        self._ids: dict[str, int] = {}
        slices = _blocks(texts, groups)
        encoded = [self._encode(texts[rows]) for rows in progress(slices, "Reading words")]
        self.keys = _frequent(encoded)
        self._words = list(self._ids)
        pairs = progress(zip(slices, encoded, strict=True), "Counting phrases", len(slices))
        self.blocks = [Block(rows, self._count(*block)) for rows, block in pairs]

    def __len__(self) -> int:
        return len(self.keys)

    def phrase(self, column: int) -> Phrase:
        key = int(self.keys[column])
        ids = ((key >> (_BITS * place)) % 2**_BITS for place in reversed(range(LONGEST)))
        return tuple(self._words[i - 1] for i in ids if i)

    def only(self, columns: np.ndarray) -> list[Block]:
        return [Block(rows, counts[:, columns]) for rows, counts in self.blocks]

    def _encode(self, texts: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        """The texts' word ids end to end, with a 0 after each text, and where each text ends."""
        pieces = pc.utf8_split_whitespace(texts.combine_chunks())
        coded = pieces.flatten().dictionary_encode()
        # Only distinct pieces go through the regular expression.
        spelled = [
            [self._ids.setdefault(word, len(self._ids) + 1) for word in words(piece)]
            for piece in coded.dictionary.to_pylist()
        ]
        ids = pa.array(spelled, pa.list_(pa.int32())).take(coded.indices)
        ends = ids.offsets.to_numpy()[pieces.offsets.to_numpy()[1:]]
        flat = ids.flatten().to_numpy()
        return np.insert(np.where(flat < 2**_BITS, flat, 0), ends, 0), ends + np.arange(len(ends))

    def _count(self, ids: np.ndarray, ends: np.ndarray) -> sparse.csr_array:
        keys = np.column_stack(list(_keys(ids))).ravel()
        columns = pc.index_in(keys, value_set=pa.array(self.keys)).fill_null(-1).to_numpy()
        (used,) = np.nonzero(columns >= 0)
        offsets = np.searchsorted(used, LONGEST * np.append(0, ends + 1)).astype(np.int32)
        entries = (np.ones(len(used), np.float32), columns[used], offsets)
        counts = sparse.csr_array(entries, shape=(len(ends), len(self.keys)))
        counts.sum_duplicates()
        return counts.copy()  # lets go of the room that the duplicates took


def _blocks(texts: pa.ChunkedArray, groups: Groups) -> list[slice]:
    size = np.cumsum(groups.sum(pc.binary_length(texts).to_numpy() + 1))
    bounds = groups.bounds[Groups(size // BLOCK_BYTES).bounds]
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]


def _keys(ids: np.ndarray) -> Iterator[np.ndarray]:
    """For each length, the key of the phrase that starts at each word, or 0 past a text's end."""
    padded = np.append(ids, [0] * LONGEST).astype(np.int64)
    keys = padded[: len(ids)]
    yield keys
    for offset in range(1, LONGEST):
        following = padded[offset : offset + len(ids)]
        keys = np.where((keys > 0) & (following > 0), keys << _BITS | following, 0)
        yield keys


def _frequent(encoded: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    keys: np.ndarray = np.zeros(0, np.int64)
    uses: np.ndarray = np.zeros(0)
    for ids, _ in encoded:
        found, counts = np.unique(np.concatenate(list(_keys(ids))), return_counts=True)
        kept = (counts >= FEWEST_USES) & (found > 0)
        keys, places = np.unique(np.append(keys, found[kept]), return_inverse=True)
        uses = np.bincount(places, np.append(uses, counts[kept]))
        commonest = np.sort(np.argsort(-uses, kind="stable")[:MOST_PHRASES])
        keys, uses = keys[commonest], uses[commonest]
    return keys
