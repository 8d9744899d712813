"""A few megabytes of stored rows, and the numbers that are kept of them."""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.frame import slices
from reward_lens.measure.frame.answers import answered
from reward_lens.measure.frame.diversity import fingerprints
from reward_lens.measure.frame.text import Cut
from reward_lens.record.rollout import Feature, Rollout, View, each_row, evaluate
from reward_lens.record.schema import FEATURE, REWARD, WEIGHT
from reward_lens.stats.groups import Groups

BLOCK_BYTES = 8 * 2**20
EXCERPT = 240
DEFAULT = "default/"

# A user's feature may hold a tokenizer or a model, which two threads cannot share.
_ONE_AT_A_TIME = threading.RLock()


class Block:
    """Rows of either table. `kept` names the stored columns that estimators need."""

    kept: tuple[str, ...] = ("step", "batch", "env", "resets", "action", "reward", "advantage")

    def __init__(self, rows: pa.Table, view: View) -> None:
        self.rows, self.view = rows, view

    def applied(self, features: Mapping[str, Feature]) -> dict[str, np.ndarray]:
        if not features:
            return {}
        with _ONE_AT_A_TIME:
            rows = each_row(self.rows, self.view)
            values = [evaluate(name, f, row) for row in rows for name, f in features.items()]
        return dict(zip(features, np.reshape(values, (-1, len(features))).T, strict=True))

    def numbers(self, features: Mapping[str, Feature]) -> pa.Table:
        """The user's features come first, and replace any that were stored under their names."""
        columns = {FEATURE + name: values for name, values in self.applied(features).items()}
        for name in self.rows.column_names:
            if name in self.kept or name.startswith((FEATURE, REWARD, WEIGHT)):
                columns.setdefault(name, self.rows[name])
        return pa.table(columns | self._derived)

    @cached_property
    def _derived(self) -> dict[str, np.ndarray | pa.Array]:
        return {}


class TextBlock(Block):
    kept = ("id", "step", "batch", "group", "tokens", "truncated", "advantage")

    def __init__(self, rows: pa.Table, turn: int = 0) -> None:
        super().__init__(rows, Rollout)
        self.turn = turn  # roughly its number among the record's blocks

    @classmethod
    def each_of(cls, rows: pa.Table) -> Iterator[TextBlock]:
        """Blocks of whole groups and of about equal size."""
        groups = Groups(rows["group"].to_numpy())
        sizes = np.cumsum(groups.sum(pc.binary_length(rows["text"]).fill_null(0).to_numpy() + 1))
        labels = (sizes - 1) * max(1, round(sizes[-1] / BLOCK_BYTES)) // sizes[-1]
        bounds = groups.bounds[Groups(labels).bounds].tolist()
        first = round(rows["id"][0].as_py() / rows.num_rows * (len(bounds) - 1))
        for turn, (start, stop) in enumerate(pairwise(bounds), first):
            yield cls(rows.slice(start, stop - start), turn)

    @cached_property
    def cut(self) -> Cut:
        return Cut(self.rows["text"].combine_chunks())

    @cached_property
    def _derived(self) -> dict[str, np.ndarray | pa.Array]:
        """The default features. A group's first row also has its prompt's end and its labels."""
        groups = Groups(self.rows["group"].to_numpy())
        firsts = self.rows["prompt"].take(groups.starts).fill_null("")
        coded = firsts.combine_chunks().dictionary_encode()
        prompts = coded.dictionary.to_pylist()
        code = coded.indices.to_numpy()[groups.index]
        is_later = np.arange(len(code)) != groups.starts[groups.index]
        labels = slices.labels(self.rows["data"], groups)
        return {DEFAULT + name: values for name, values in self.cut.features().items()} | {
            "prompt": pa.array(map(excerpt, prompts), pa.string()).take(
                pa.array(code, mask=is_later)
            ),
            "prompt_digest": prompt_digests(firsts)[groups.index],
            "fingerprint": fingerprints(self.cut.pieces),
            **labels,
            **answered(self.cut.texts, labels, groups),
        }


def prompt_digests(prompts: pa.ChunkedArray) -> np.ndarray:
    coded = prompts.combine_chunks().fill_null("").dictionary_encode()
    digests = (hashlib.blake2s(p.as_buffer(), digest_size=8).digest() for p in coded.dictionary)
    return np.frombuffer(b"".join(digests), np.int64)[coded.indices.to_numpy()]


def excerpt(text: str, middle: int | None = None) -> str:
    """The part of a long text around a place, or else its end, where a prompt's question is."""
    start = len(text) if middle is None else middle - EXCERPT // 2
    start = max(0, min(start, len(text) - EXCERPT))
    before, after = ("…" if is_cut else "" for is_cut in (start, text[start + EXCERPT :]))
    return before + text[start : start + EXCERPT] + after


def floats(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """With NaN for null."""
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def prefixed(rows: pa.Table, prefix: str) -> dict[str, np.ndarray]:
    names = (name for name in rows.column_names if name.startswith(prefix))
    return {name.removeprefix(prefix): floats(rows[name]) for name in names}
