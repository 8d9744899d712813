"""What to look for in the text: a phrase, a pattern, or a finding's behaviour."""

import re
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.errors import InputError
from reward_lens.measure.discovery.behaviours import Behaviour
from reward_lens.measure.discovery.texts import Texts

LONGEST_PATTERN = 500
BEFORE, AFTER = 70, 130  # bytes that are quoted around the start of a match
_SENTENCE = re.compile(r"(?<=[.!?] )|(?<=[\n。！？])")
_MARK = "\ud7ff"  # no character is assigned to it

Marked = list[tuple[str, bool]]


class Search(NamedTuple):
    """A text must have all that is given.

    Patterns run on RE2, which takes linear time whatever they are.
    """

    patterns: tuple[str, ...] = ()
    behaviour: Behaviour | None = None

    @classmethod
    def of(cls, text: str = "", pattern: str = "", behaviour: Behaviour | None = None) -> Self:
        """`text` is taken literally, in any case."""
        if max(len(text), len(pattern)) > LONGEST_PATTERN:
            raise InputError(f"A search may have up to {LONGEST_PATTERN} characters.")
        literal = text and "(?i)" + re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text)
        patterns = tuple(filter(None, (literal, pattern)))
        try:
            for each in patterns:
                pc.find_substring_regex(pa.array([""]), each)
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise InputError(f"{error}. Patterns cannot look around or refer back.") from None
        return cls(patterns, behaviour)

    @property
    def is_empty(self) -> bool:
        return not self.patterns and self.behaviour is None

    def hits(self, rows: pa.Table) -> pa.Table:
        """Each match's `id`, and its `quote` if there is a pattern to quote."""
        for pattern in self.patterns:
            rows = rows.filter(pc.match_substring_regex(rows["text"], pattern))
        if self.behaviour is not None and rows.num_rows:
            rows = rows.filter(self.behaviour.over(Texts.of(rows)))
        quotes = pa.nulls(rows.num_rows, pa.string())
        if self.patterns:
            starts = pc.find_substring_regex(rows["text"], self.patterns[0]).to_pylist()
            quotes = pa.array(list(map(_quote, rows["text"], starts, strict=True)), pa.string())
        return pa.table({"id": rows["id"], "quote": quotes})

    def marked(self, text: str) -> Marked:
        """The text in pieces, each with whether it is a match or a sentence with the behaviour."""
        pieces = [(text, False)]
        if self.behaviour is not None and text:
            sentences = _SENTENCE.split(text)
            is_shown = self.behaviour.strength(Texts.bare(sentences)) > 0
            pieces = list(zip(sentences, np.ravel(is_shown).tolist(), strict=True))
        for pattern in self.patterns:
            pieces = [p for piece in pieces for p in _split(*piece, pattern)]
        return [(piece, is_marked) for piece, is_marked in pieces if piece]


def _quote(text: pa.StringScalar, start: int) -> str:
    content = memoryview(text.as_buffer())[max(start - BEFORE, 0) : start + AFTER]
    return ("…" if start > BEFORE else "") + str(content, "utf-8", "ignore")


def _split(text: str, is_marked: bool, pattern: str) -> Marked:
    if is_marked or _MARK in text:
        return [(text, is_marked)]
    fenced = pc.replace_substring_regex(pa.scalar(text), pattern, f"{_MARK}\\0{_MARK}").as_py()
    return [(piece, place % 2 == 1) for place, piece in enumerate(fenced.split(_MARK))]
