"""What a finding is about, as a feature that scores any rollout and is saved as JSON."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.errors import InputError
from reward_lens.measure.discovery import cues
from reward_lens.measure.discovery.cues import FAMILIES, Cue
from reward_lens.measure.discovery.embedding import embed
from reward_lens.measure.discovery.shapes import SHAPES
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.text import Tokens
from reward_lens.record import Rollout
from reward_lens.result import Result
from reward_lens.wording import behaviours as wording

FORMAT = {"format": "reward-lens-behaviour", "version": 1}
QUOTED = 3  # sentences
RECURRING = 3  # the uses from which a sentence is typical


class Behaviour(Result, ABC):
    """A feature: 1 for a rollout that shows the behaviour, and 0 for one that does not."""

    def __call__(self, rollout: Rollout) -> float:
        if isinstance(rollout, Rollout):
            return float(rollout.share_of(self._over_rows))
        columns = {"text": [rollout.text], "prompt": [getattr(rollout, "prompt", "")]}
        return float(self._over_rows(pa.table(columns | {"messages": [""]}))[0])

    @abstractmethod
    def over(self, texts: Texts) -> np.ndarray:
        """Which of them show it."""

    @abstractmethod
    def strength(self, passages: Texts) -> np.ndarray:
        """Positive for the passages of a completion in which it can be seen."""

    def save(self, path: str | PathLike[str]) -> None:
        saved = FORMAT | {"kind": type(self).__name__} | self.to_dict()
        Path(path).write_text(json.dumps(saved, indent=1) + "\n")

    @staticmethod
    def load(path: str | PathLike[str]) -> Behaviour:
        try:
            saved = json.loads(Path(path).read_bytes())
            if {name: saved.pop(name) for name in FORMAT} == FORMAT:
                kinds: dict[str, Any] = {"AnyOf": AnyOf, "Alike": Alike}
                return kinds[saved.pop("kind")].from_dict(**saved)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError, TypeError, KeyError, AttributeError:
            pass
        raise InputError(f"{path} is not a behaviour that this version of reward_lens saves.")

    def _over_rows(self, rows: pa.Table | pa.RecordBatch) -> np.ndarray:
        return self.over(Texts.of(rows))


@dataclass(frozen=True, repr=False, eq=False)
class AnyOf(Behaviour):
    """Having any of the cues or, if `absent`, none. `like` quotes sentences that have them."""

    cues: tuple[Cue, ...]
    absent: bool = False
    like: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, cues: list[dict[str, Any]], absent: bool, like: list[str]) -> Behaviour:
        read = tuple(Cue(**cue) for cue in cues)
        for cue in read:
            is_known = cue.name in SHAPES if cue.family == "shapes" else cue.family in FAMILIES
            if not (is_known and cue.at_least > 0):
                raise ValueError(cue)
        return cls(read, absent, tuple(like))

    def over(self, texts: Texts) -> np.ndarray:
        return (self._counts(texts) >= [cue.at_least for cue in self.cues]).any(1) != self.absent

    def strength(self, passages: Texts) -> np.ndarray:
        return self._counts(passages).sum(1)

    def __str__(self) -> str:
        return wording.any_of(self)

    def _counts(self, texts: Texts) -> np.ndarray:
        return cues.count([cue.key for cue in self.cues], texts).toarray()


@dataclass(frozen=True, repr=False, eq=False)
class Alike(Behaviour):
    """Having a sentence whose vector times `weights` is above `cut`.

    Attributes:
        encoder: The model that makes the vectors. Without one they are of hashed words.
        places: The coordinates that `weights` are for.
        like, words: Sentences that are typical of it, or else words.
    """

    encoder: str | None
    places: tuple[int, ...]
    weights: tuple[float, ...]
    cut: float
    like: tuple[str, ...] = ()
    words: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, encoder: str | None, cut: float, **lists: list[Any]) -> Behaviour:
        pairs = list(zip(lists["places"], lists["weights"], strict=True))
        places, weights = tuple(int(p) for p, _ in pairs), tuple(float(w) for _, w in pairs)
        return cls(
            encoder, places, weights, float(cut), tuple(lists["like"]), tuple(lists["words"])
        )

    def over(self, texts: Texts) -> np.ndarray:
        return self.strength(texts) > 0

    def strength(self, passages: Texts) -> np.ndarray:
        sentences = passages.sentences
        vectors = embed(sentences.spellings, self.encoder)[:, list(self.places)]
        return strongest(sentences, vectors @ np.array(self.weights)) - self.cut

    def __str__(self) -> str:
        return wording.alike(self.like) if self.like else wording.worded(self.words)


def is_quotable(sentences: pa.Array) -> np.ndarray:
    """Long enough to say something, and short enough for a headline."""
    return np.isin(pc.utf8_length(sentences).to_numpy(), range(8, 100))


def strongest(sentences: Tokens, scores: np.ndarray) -> np.ndarray:
    """The highest score of each text's sentences, and −∞ if it has none."""
    each = np.append(scores[sentences.ids], -np.inf)
    highest = np.maximum.reduceat(each, sentences.bounds[:-1])
    return np.where(np.diff(sentences.bounds) > 0, highest, -np.inf)
