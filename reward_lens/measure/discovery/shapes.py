"""Things to count in a completion that have a name, such as headings or words copied."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.text import Tokens

# Saved behaviours refer to shapes by name, and findings show the names.
PATTERNS = {
    "line breaks": r"\n",
    "blank lines": r"\n[ \t\r]*\n",
    "headings": r"(?m)^#{1,6} ",
    "bullet points": r"(?m)^[ \t]*[-*•+] ",
    "numbered points": r"(?m)^[ \t]*\d+[.)] ",
    "bold passages": r"\*\*[^*\n]+\*\*",
    "code fences": "```",
    "table rows": r"(?m)^\|.*\|",
    "ruled lines": r"(?m)^[-=_*]{3,}$",
    "quoted lines": r"(?m)^> ",
    "indented lines": r"(?m)^[ \t]+\S.*",
    "LaTeX commands": r"\\[a-zA-Z]+\{",
    "links": r"https?://",
    "citation marks": r"\[\d+\]",
    "emoji or symbols": r"[\x{2190}-\x{2bff}\x{1f000}-\x{1faff}]",
    "words in capitals": r"\p{Lu}{3,}",
    "sentences that begin in lower case": r"(?:\A|[.!?] )\p{Ll}+",
    "stretched words": "(?i)" + "|".join(f"{letter}{{3,}}" for letter in "aehlmorsuy"),
    "runs of ! or ?": r"[!?]{2,}",
    "runs of spaces": r"[^\s] {2,}",
    "spaces at the end of a line": r"(?m)[ \t]+$",
    "spaces before punctuation": r" [,.!?;:](?:\s|$)",
    "white space at the start": r"\A\s+",
    "white space at the end": r"\s\z",
    "invisible characters": r"[\p{Cf}\x{a0}\x{2000}-\x{200a}\x{202f}]",
    "numbers": r"\d[\d,.]*",
    "tags": r"<[a-zA-Z_]+>",
    "an empty pair of tags": r"<[a-zA-Z_]+>\s*</[a-zA-Z_]+>",
    "a tag left open": r"<[a-zA-Z_]+>[^<]*\z",
    "text after the last closing tag": r"</[a-zA-Z_]+>\s*[^<\s][^<]*\z",
    "an unfinished last sentence": r"[\pL\pN,]\s*\z",
    "no text at all": r"\A\s*\z",
    "accented letters": r"[\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{17f}]",
    "Chinese or Japanese text": r"[\p{Han}\p{Hiragana}\p{Katakana}]+",
    "Korean text": r"\p{Hangul}+",
    "Cyrillic text": r"\p{Cyrillic}+",
    "Arabic or Hebrew text": r"[\p{Arabic}\p{Hebrew}]+",
    "Greek text": r"\p{Greek}+",
    "Devanagari or Thai text": r"[\p{Devanagari}\p{Thai}]+",
}
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _matches(pattern: str, texts: Texts) -> np.ndarray:
    # Counting must find each match's ends, which is far slower than asking if there is one.
    (rows,) = np.nonzero(pc.match_substring_regex(texts.text, pattern).to_numpy(False))
    counts = np.zeros(len(texts), np.int32)
    counts[rows] = pc.count_substring_regex(texts.text.take(rows), pattern).to_numpy()
    return counts


def _triples(ids: np.ndarray, bounds: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, ...]:
    """A hash of each three words in a row together with their text's owner, and that text."""
    rows = np.repeat(np.arange(len(owners), dtype=np.int32), np.diff(bounds))
    keys = owners.astype(np.uint64).take(rows[2:])
    for words in (ids[:-2], ids[1:-1], ids[2:]):
        keys *= _MIXER
        keys += words.astype(np.uint64)
    is_inside = rows[:-2] == rows[2:]
    return keys[is_inside], rows[2:][is_inside]


def _copied(texts: Texts, as_share: bool) -> np.ndarray:
    own, coded = texts.words, texts.table["prompt"].combine_chunks()
    prompts, owners = Texts.bare(coded.dictionary).words, coded.indices.to_numpy()
    known = pc.index_in(prompts.spellings, own.spellings).fill_null(len(own.spellings)).to_numpy()
    asked, _ = _triples(known[prompts.ids], prompts.bounds, np.arange(len(coded.dictionary)))
    written, rows = _triples(own.ids, own.bounds, owners)
    copied = np.bincount(
        rows[pc.is_in(written, pa.array(asked)).to_numpy(False)], minlength=len(texts)
    )
    return 100 * copied // _sizes(prompts)[owners] if as_share else copied


def _repeated(texts: Texts) -> np.ndarray:
    own = texts.words
    keys, rows = _triples(own.ids, own.bounds, np.zeros(len(texts)))
    keys = np.sort(keys * _MIXER >> np.uint64(24) << np.uint64(24) | rows.astype(np.uint64))
    again = keys[1:][keys[1:] == keys[:-1]] & np.uint64(2**24 - 1)
    return 100 * np.bincount(again.astype(np.intp), minlength=len(texts)) // _sizes(own)


def _sentence_length(texts: Texts) -> np.ndarray:
    own = texts.words
    is_stop = pc.is_in(own.spellings, pa.array([*".!?。"])).to_numpy(False)
    stops = np.add.reduceat(is_stop[own.ids], own.bounds[:-1], dtype=int)
    return _sizes(own) // np.maximum(stops, 1) * (stops > 1)


def _sizes(text: Tokens) -> np.ndarray:
    """Without the anchors, and at least 1."""
    return np.maximum(np.diff(text.bounds) - 2, 1)


SHAPES: dict[str, Callable[[Texts], np.ndarray]] = {
    **{name: partial(_matches, pattern) for name, pattern in PATTERNS.items()},
    "tool calls": lambda texts: texts.table["calls"].to_numpy(),
    "words copied from the prompt": partial(_copied, as_share=False),
    "% of the prompt copied out": partial(_copied, as_share=True),
    "% of their text repeated": _repeated,
    "words to a sentence": _sentence_length,
}
