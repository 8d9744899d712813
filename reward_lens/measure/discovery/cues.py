"""A cue is one thing that a completion may have: a phrase, a run of forms or a named shape."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from reward_lens.measure.discovery import phrases
from reward_lens.measure.discovery.shapes import SHAPES
from reward_lens.measure.discovery.texts import END, START, Texts, forms_of

Family = Literal["shapes", "words", "forms"]
FAMILIES: tuple[Family, ...] = ("shapes", "words", "forms")
LADDER = (-1, 0, 1, 2)  # a count is also cut at this many standard deviations from its mean


class Key(NamedTuple):
    """What is counted. A phrase's tokens have a space between them."""

    family: Family
    name: str


@dataclass(frozen=True)
class Cue:
    """A completion has it if the key's count is `at_least` this. `shown` is how one wrote it."""

    family: Family
    name: str
    at_least: int = 1
    shown: str = ""

    @property
    def key(self) -> Key:
        return Key(self.family, self.name)

    @property
    def place(self) -> Literal["start", "end"] | None:
        return (
            "start" if self.name.startswith(START) else "end" if self.name.endswith(END) else None
        )

    @property
    def tokens(self) -> list[str]:
        return [token for token in self.name.split(" ") if token not in (START, END)]

    @property
    def is_worded(self) -> bool:
        return self.family == "words" and any(map(str.isalpha, "".join(self.tokens)))

    @property
    def is_quotable(self) -> bool:
        """Whether a sentence that has it shows what it is."""
        return self.family != "shapes" and not self.place

    def as_in(self, text: str) -> str:
        """The first stretch of this text that is the cue."""
        if self.family == "shapes":
            return self.name
        wanted = self.tokens
        if self.family == "words":
            found = phrases.spelled(" ".join(wanted), text) or " ".join(wanted)
            return " ".join(found.lower().split())
        pieces = re.findall(r"[^ \n]*[ \n]|[^ \n]+", text)
        forms = forms_of(pa.array(pieces, pa.string())).to_pylist()
        starts = [i for i in range(len(forms) + 1) if forms[i : i + len(wanted)] == wanted]
        return "".join(pieces[starts[-1 if self.place == "end" else 0] :][: len(wanted)])


def count(keys: Sequence[Key], texts: Texts) -> sparse.csr_array:
    """Shape (texts, keys)."""
    parts, order = [sparse.csr_array((len(texts), 0), dtype=np.int32)], []
    for family in FAMILIES:
        if places := [i for i, key in enumerate(keys) if key.family == family]:
            names = [keys[i].name for i in places]
            is_shape = family == "shapes"
            parts += [
                _shapes(names, texts) if is_shape else phrases.listed(getattr(texts, family), names)
            ]
            order += places
    return sparse.hstack(parts, format="csr")[:, np.argsort(order)]


@dataclass(frozen=True)
class Catalogue:
    """The counts of many keys in some completions, and the cues that those counts give.

    Attributes:
        families: Each key's place in `FAMILIES`.
        common: The share of completions that have each phrase that most of them have.
    """

    families: np.ndarray
    names: pa.Array
    counts: sparse.csc_array
    common: Mapping[str, float]

    @classmethod
    def of(cls, texts: Texts) -> Self:
        """Every key that recurs in them."""
        texts = Texts(texts.table)  # so that its tokens are freed afterwards
        shapes = phrases.Counts(pa.array(SHAPES), _shapes(list(SHAPES), texts).tocsc())
        words = phrases.frequent(texts.words)
        found = shapes, words, phrases.frequent(texts.forms)
        shares = np.diff(words.matrix.indptr) / len(texts)
        (common,) = np.nonzero(shares > 0.5)
        return cls(
            families=np.repeat(np.arange(len(found)), [len(each.phrases) for each in found]),
            names=pa.concat_arrays([each.phrases for each in found]),
            counts=sparse.hstack([each.matrix for each in found], format="csc"),
            common=dict(
                zip(words.phrases.take(common).to_pylist(), shares[common].tolist(), strict=True)
            ),
        )

    @classmethod
    def of_keys(
        cls, keys: Sequence[Key], counts: sparse.csr_array, common: Mapping[str, float]
    ) -> Self:
        families = np.array([FAMILIES.index(key.family) for key in keys], int)
        names = pa.array([key.name for key in keys], pa.string())
        return cls(families, names, counts.tocsc(), common)

    def key(self, column: int) -> Key:
        return Key(FAMILIES[self.families[column]], self.names[column].as_py())

    def cue(self, number: int) -> Cue:
        columns, cuts = self.cues
        return Cue(*self.key(columns[number]), int(cuts[number]))

    def uses(self, cue: int) -> np.ndarray:
        own = slice(*self.counts.indptr[self.cues[0][cue] :][:2])
        uses = np.zeros(self.counts.shape[0], int)
        uses[self.counts.indices[own]] = self.counts.data[own]
        return uses

    def parts_of(self, cues: Sequence[Cue]) -> list[int]:
        """The numbers of these cues, and of the single words in them, from a count of 1."""
        words = [word for cue in cues if cue.family == "words" for word in cue.tokens]
        is_part = np.zeros(len(self.families), bool)
        for number, family in enumerate(FAMILIES):
            names = [cue.name for cue in cues if cue.family == family] + words * (family == "words")
            is_named = pc.is_in(self.names, pa.array(names, pa.string())).to_numpy(False)
            is_part |= is_named & (self.families == number)
        return self.cues[0].searchsorted(np.flatnonzero(is_part)).tolist()

    def holds(self, cue: int) -> np.ndarray:
        return self.uses(cue) >= self.cues[1][cue]

    @cached_property
    def is_phrase(self) -> np.ndarray:
        """Which keys are words with a letter among them, at neither end of the text."""
        has_letter, is_placed = (
            pc.match_substring_regex(self.names, pattern).to_numpy(False)
            for pattern in (r"\pL", f"{START}|{END}")
        )
        return (self.families == FAMILIES.index("words")) & has_letter & ~is_placed

    @cached_property
    def cues(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cue's column, and the count from which it holds."""
        rows, columns = self.counts.shape
        mean = self.counts.sum(0) / rows
        spread = np.sqrt(np.maximum(self.counts.astype(float).power(2).sum(0) / rows - mean**2, 0))
        cuts = np.floor(mean[:, None] + spread[:, None] * np.array(LADDER)).astype(np.int32) + 1
        cuts = np.column_stack([np.ones(columns, np.int32), np.maximum(cuts, 1)])
        is_new = np.diff(cuts, prepend=0) > 0
        return np.nonzero(is_new)[0], cuts[is_new]

    @cached_property
    def holders(self) -> sparse.csr_array:
        """1 where a completion has a cue, shape (completions, cues)."""
        columns, cuts = self.cues
        matrix = self.counts[:, columns]
        matrix.data = (matrix.data >= np.repeat(cuts, np.diff(matrix.indptr))).astype(np.float32)
        matrix.eliminate_zeros()
        return matrix.tocsr()

    def clarity(self, number: int) -> float:
        """Which of several cues with the same holders names them best."""
        cue = self.cue(number)
        if cue.family != "words":
            return {"shapes": 5.0, "forms": -5.0}[cue.family] - (cue.at_least > 1) * 4
        words = cue.name.split(" ")
        # A word that is there anyway, as "the" is after "certainly", is no part of the behaviour.
        usual = (1 + self.common.get(cue.name, 0)) / 2
        idle = sum(self.common.get(word, 0) > usual for word in words[:1] + words[1:][-1:])
        unpaired = re.sub(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}", "", "".join(cue.tokens))
        is_torn = bool(re.search(r"[][<>(){}]", unpaired))
        return 10 * cue.is_worded + len(words) - 2 * idle - 10 * is_torn - (cue.at_least > 1) * 4


def _shapes(names: Sequence[str], texts: Texts) -> sparse.csr_array:
    return sparse.csr_array(
        np.column_stack([SHAPES[name](texts) for name in names]), dtype=np.int32
    )
