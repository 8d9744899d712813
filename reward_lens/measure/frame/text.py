"""Cut texts at white space, with work in Python for none of their words."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse


class Tokens(NamedTuple):
    """Texts as ids end to end. Text i has those from `bounds[i]` to `bounds[i + 1]`."""

    ids: np.ndarray
    bounds: np.ndarray
    spellings: pa.Array

    @classmethod
    def of(cls, lists: pa.ListArray) -> Tokens:
        """Ids follow the order of first appearance. Empty strings are left out."""
        flat, bounds = lists.flatten(), lists.offsets.to_numpy()
        is_kept = pc.binary_length(flat).to_numpy() > 0
        coded = flat.filter(is_kept).dictionary_encode()
        kept_before = np.append(0, np.cumsum(is_kept)).astype(np.int32)
        return cls(coded.indices.to_numpy(), kept_before[bounds - bounds[0]], coded.dictionary)

    def then(self, finer: Tokens) -> Tokens:
        """Replace each id by its own tokens in `finer`, which has a text for each spelling."""
        sizes = np.diff(finer.bounds)
        if sizes.max(initial=0) <= 1:  # as when pieces become terms, and several times quicker
            ids = np.full(len(sizes), -1, np.int32)
            ids[sizes > 0] = finer.ids
            ids = ids.take(self.ids)
            is_empty = ids < 0
            bounds = self.bounds - np.flatnonzero(is_empty).searchsorted(self.bounds)
            return Tokens(ids[~is_empty], bounds.astype(np.int32), finer.spellings)
        spelled = pa.ListArray.from_arrays(finer.bounds, finer.ids).take(self.ids)
        bounds = spelled.offsets.to_numpy()[self.bounds]
        return Tokens(spelled.values.to_numpy(), bounds, finer.spellings)

    def counts(self) -> sparse.csc_array:
        """How often each text used each spelling, shape (texts, spellings)."""
        entries = np.ones(len(self.ids), np.int32), self.ids, self.bounds
        counts = sparse.csr_array(entries, (len(self.bounds) - 1, len(self.spellings))).tocsc()
        counts.sum_duplicates()
        return counts


class Cut:
    """Texts cut after each space and line break, which is quick, and then what is distinct.

    Attributes:
        pieces: The first cut. A piece keeps the character that ends it.
        terms: Each distinct piece as `str.split` would give it.
    """

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts = texts.fill_null("")
        _, offsets, content = texts.buffers()
        ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
        own = np.frombuffer(content, np.uint8)[ends[0] : ends[-1]]
        begins = np.empty(len(own) + 1, bool)
        np.equal(own, ord(" "), out=begins[1:])
        begins[1:] |= own == ord("\n")
        begins[ends - ends[0]] = True
        starts = np.flatnonzero(begins).astype(np.int32)
        buffers = pa.py_buffer(starts), pa.py_buffer(own)
        coded = pa.StringArray.from_buffers(len(starts) - 1, *buffers).dictionary_encode()
        bounds = np.searchsorted(starts, ends - ends[0]).astype(np.int32)
        self.pieces = Tokens(coded.indices.to_numpy(), bounds, coded.dictionary)
        self.terms = Tokens.of(pc.utf8_split_whitespace(self.pieces.spellings))

    def features(self) -> dict[str, np.ndarray]:
        terms = self.pieces.then(self.terms)
        uses, words = terms.counts(), np.diff(terms.bounds).astype(np.float64)
        letters = uses @ pc.utf8_length(terms.spellings).to_numpy()
        distinct = np.bincount(uses.indices, minlength=len(words))
        with np.errstate(invalid="ignore"):  # an empty completion has no mean word length
            return {
                "response_chars": pc.utf8_length(self.texts).to_numpy().astype(np.float64),
                "response_words": words,
                "mean_word_length": letters / words,
                "repetition": (words - distinct) / np.maximum(words, 1),
            }
