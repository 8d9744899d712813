"""Count tokens, and phrases of two or three, in time linear in the text."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from reward_lens.measure.frame.text import Cut, Tokens

LONGEST = 3
FEWEST_USES = 3
MOST_PHRASES = 150_000
# Punctuation, emoji and the characters of scripts without spaces each count as a word.
_SINGLE = r"!-/:-@\[-^`{-~\u00a1-\u00bf\u2000-\u2bff\u3000-\u9fff\uff00-\uffef\U0001f000-\U0001faff"
_WORD = re.compile(rf"[^\s{_SINGLE}]+(?:['’][^\s{_SINGLE}]+)*|\S")


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def spelled(phrase: str, text: str) -> str | None:
    """The phrase's words as they first stand in the text."""
    found, wanted = list(_WORD.finditer(text)), phrase.split(" ")
    lowered = [match.group().lower() for match in found]
    for i in range(len(found) - len(wanted) + 1):
        if lowered[i : i + len(wanted)] == wanted:
            return text[found[i].start() : found[i + len(wanted) - 1].end()]
    return None


class Counts(NamedTuple):
    """How often each text used each phrase. Shorter phrases come first."""

    phrases: pa.Array  # with a space between words
    matrix: sparse.csc_array


def words_of(cut: Cut) -> Tokens:
    """What `words` gives for each text. Few distinct terms need its regular expression."""
    spaced = pc.ascii_lower(cut.terms.spellings)
    for mark in ".,":
        spaced = pc.replace_substring(spaced, mark, f" {mark} ")
    others = pc.invert(pc.ascii_is_alnum(pc.ascii_trim(cut.terms.spellings, ".,")))
    spelled = [" ".join(words(term)) for term in cut.terms.spellings.filter(others).to_pylist()]
    spaced = pc.replace_with_mask(spaced, others, pa.array(spelled, pa.string()))
    return cut.pieces.then(cut.terms.then(Tokens.of(pc.split_pattern(spaced, " "))))


def frequent(text: Tokens) -> Counts:
    """Every phrase with FEWEST_USES, up to MOST_PHRASES."""
    single = text.counts()
    is_frequent = single.sum(0) >= FEWEST_USES
    found = [Counts(text.spellings.filter(is_frequent), single[:, is_frequent])]
    found += _longer(text, is_frequent)
    phrases = pa.concat_arrays([counts.phrases for counts in found])
    matrix = sparse.hstack([counts.matrix for counts in found], format="csc")
    if len(phrases) <= MOST_PHRASES:
        return Counts(phrases, matrix)
    commonest = np.sort(np.argsort(-matrix.sum(0), kind="stable")[:MOST_PHRASES])
    return Counts(phrases.take(commonest), matrix[:, commonest])


def listed(text: Tokens, phrases: Sequence[str]) -> sparse.csr_array:
    """The counts of a few phrases, by walking a tree of their words from every place at once."""
    alphabet = {word: None for phrase in phrases for word in phrase.split(" ")}
    letter_of = {word: letter for letter, word in enumerate(alphabet, 1)}
    # State 0 is off the tree and 1 is its root. Letter 0 is any other word.
    moves = np.zeros((2 + LONGEST * len(phrases), len(alphabet) + 1), np.int32)
    column_of, states = np.full(len(moves), -1, np.int32), 2
    for column, phrase in enumerate(phrases):
        state = 1
        for letter in map(letter_of.__getitem__, phrase.split(" ")):
            if not moves[state, letter]:
                moves[state, letter], states = states, states + 1
            state = int(moves[state, letter])
        column_of[state] = column

    known = pc.index_in(text.spellings, pa.array(alphabet, pa.string())).fill_null(-1).to_numpy()
    letters = (known + 1).astype(np.int32)
    # A match starts at a word that is listed alone, or at two in a row that are in the alphabet.
    merit = ((letters > 0).astype(np.int8) + (column_of[moves[1, letters]] >= 0)).take(text.ids)
    merit[:-1] += (merit[:-1] > 0) & (merit[1:] > 0)
    starts = np.flatnonzero(merit > 1)
    rows = np.repeat(np.arange(len(text.bounds) - 1), np.diff(starts.searchsorted(text.bounds)))
    at, found = np.ones(len(starts), np.int32), []
    for offset in range(LONGEST):
        following = letters.take(text.ids.take(starts + offset, mode="clip"))
        at = moves.take(at * moves.shape[1] + following)
        (going,) = np.nonzero((at > 0) & (starts + offset < text.bounds.take(rows + 1)))
        starts, rows, at = starts[going], rows[going], at[going]
        (ended,) = np.nonzero((columns := column_of.take(at)) >= 0)
        found.append((rows[ended].astype(np.int32), columns[ended]))
    rows, columns = map(np.concatenate, zip(*found, strict=True))
    shape = len(text.bounds) - 1, len(phrases)
    return sparse.csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape=shape)


def _longer(text: Tokens, is_frequent: np.ndarray) -> Iterator[Counts]:
    """A phrase can be frequent only if it is so without its first word, and without its last."""
    ids, texts = text.ids, len(text.bounds) - 1
    row_of = np.repeat(np.arange(texts, dtype=np.int32), np.diff(text.bounds))
    code = np.where(is_frequent.take(ids), ids, -1)  # of the shorter phrase that starts at a place
    bits = len(ids).bit_length()
    for length in range(2, LONGEST + 1):
        starts = np.flatnonzero((code[:-1] >= 0) & (code[1:] >= 0) & (row_of[:-1] == row_of[1:]))
        keys = code.take(starts).astype(np.int64) * len(is_frequent) + ids.take(starts + length - 1)
        # With the place in a key's low bits, one plain sort groups the phrases and orders the rows.
        packed = keys << bits | starts
        packed.sort()
        sizes = np.diff(np.flatnonzero(np.diff(packed >> bits, prepend=-1, append=-1)))
        is_kept = sizes >= FEWEST_USES
        starts, sizes = packed[np.repeat(is_kept, sizes)] & (2**bits - 1), sizes[is_kept]
        bounds = np.append(0, np.cumsum(sizes)).astype(np.int32)
        spelled = (text.spellings.take(ids[starts[bounds[:-1]] + i]) for i in range(length))
        phrases = pc.binary_join_element_wise(*spelled, " ")
        entries = np.ones(len(starts), np.int32), row_of.take(starts), bounds
        matrix = sparse.csc_array(entries, shape=(texts, len(sizes)))
        matrix.sum_duplicates()
        yield Counts(phrases, matrix)
        code = np.full(len(ids), -1, np.int32)
        code[starts] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
