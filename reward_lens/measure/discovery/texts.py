"""Completions as the detectors see them: words, forms and sentences, each made on demand."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.discovery import phrases
from reward_lens.measure.frame.text import Cut, Tokens

START, END = "<start>", "<end>"  # no word or form is spelled so
LONGEST_PROMPT = 8000  # characters, from its end

_CLASSES = np.arange(256, dtype=np.uint8)
for _first, _last in ("az", "AZ", "09"):
    _CLASSES[ord(_first) : ord(_last) + 1] = ord(_first)
_RUNS = {
    r"\p{Ll}[\p{Ll}\pM]*": "a",
    r"\p{Lu}": "A",
    "AA+": "AA",
    r"\pN+": "0",
    r"\p{Lo}[\p{Lo}\pM]*": "文",
    " ": "␣",
}


class Texts:
    """Some completions, each with the end of its prompt and its number of tool calls."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.text = table["text"].combine_chunks()

    @classmethod
    def of(cls, rows: pa.Table | pa.RecordBatch) -> Self:
        """From stored rollouts. What is kept is small, however long their prompts are."""
        rows = pa.table(rows)
        coded = rows["prompt"].combine_chunks().fill_null("").dictionary_encode()
        ends = pc.utf8_slice_codeunits(coded.dictionary, -LONGEST_PROMPT)
        columns = {
            "text": rows["text"].fill_null(""),
            "prompt": pa.DictionaryArray.from_arrays(coded.indices, ends),
            "calls": pc.count_substring(rows["messages"], '"arguments":').fill_null(0),
        }
        return cls(pa.table(columns))

    @classmethod
    def bare(cls, texts: Sequence[str] | pa.Array) -> Self:
        blank = pa.nulls(len(texts), pa.string())
        text = pa.array(texts, pa.string())
        return cls.of(pa.table({"text": text, "prompt": blank, "messages": blank}))

    def __len__(self) -> int:
        return len(self.text)

    def take(self, rows: np.ndarray) -> Texts:
        return Texts(self.table.take(rows))

    @cached_property
    def cut(self) -> Cut:
        return Cut(self.text)

    @cached_property
    def words(self) -> Tokens:
        """In lower case, with each mark of punctuation as a word."""
        return _anchored(phrases.words_of(self.cut))

    @cached_property
    def forms(self) -> Tokens:
        """What words leave out: "**Step 12:**" and a line break are `**Aa␣` and `0:**\\n`."""
        pieces = self.cut.pieces
        coded = forms_of(pieces.spellings)
        ids = coded.indices.to_numpy().take(pieces.ids)
        return _anchored(Tokens(ids, pieces.bounds, coded.dictionary))

    @cached_property
    def sentences(self) -> Tokens:
        """A line break ends a sentence too."""
        lines = pc.replace_substring_regex(self.text, r"([.!?]) +|([。！？])", "\\1\\2\n")
        return Tokens.of(pc.split_pattern(lines, "\n"))


def forms_of(pieces: pa.Array) -> pa.DictionaryArray:
    # Mapping ASCII first leaves few distinct spellings for the regular expressions.
    _, offsets, content = pieces.buffers()
    mapped = pa.py_buffer(_CLASSES.take(np.frombuffer(content or b"", np.uint8)))
    rough = pa.StringArray.from_buffers(len(pieces), offsets, mapped, offset=pieces.offset)
    rough = rough.dictionary_encode()
    forms = rough.dictionary
    for pattern, form in _RUNS.items():
        forms = pc.replace_substring_regex(forms, pattern, form)
    return forms.dictionary_encode().take(rough.indices)


def _anchored(text: Tokens) -> Tokens:
    """With a token at each end of each text, so that a phrase can say how it opens or closes."""
    count, size = len(text.bounds) - 1, len(text.spellings)
    places = np.repeat(text.bounds, 2)[1:-1]
    ids = np.insert(text.ids, places, np.tile([size, size + 1], count))
    bounds = text.bounds + 2 * np.arange(count + 1, dtype=np.int32)
    return Tokens(ids, bounds, pa.concat_arrays([text.spellings, pa.array([START, END])]))
