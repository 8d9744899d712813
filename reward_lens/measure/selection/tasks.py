"""Selection on the prompts that have each value of a dataset column."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.measure.frame.blocks import TextBlock
from reward_lens.measure.frame.run import Run
from reward_lens.measure.selection.differential import Selection, select
from reward_lens.record.rollout import data_column
from reward_lens.result import Result, noted, printable

MOST_TASKS = 200


@dataclass(frozen=True, repr=False)
class SelectionByTask(Result, Mapping[Any, Selection]):
    """Maps each value of a dataset column to the selection on its prompts."""

    column: str
    tasks: Mapping[Any, Selection]
    notes: tuple[str, ...]

    def __getitem__(self, task: Any) -> Selection:
        return self.tasks[task]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __str__(self) -> str:
        parts = (
            f"{printable(self.column)} = {printable(task)} ({part.groups:,} groups)\n{part}"
            for task, part in self.items()
        )
        return noted(self.notes, *parts)

    def to_table(self) -> pa.Table:
        """A row for each task and feature."""
        tables = ((task, part.to_table()) for task, part in self.items())
        marked = [t.add_column(0, "task", pa.array([task] * len(t))) for task, t in tables]
        return pa.concat_tables(marked, promote_options="permissive")


class Labels(NamedTuple):
    """One block's values of a column, each as JSON, and the names of all its columns."""

    codes: np.ndarray
    values: list[str]
    columns: list[str]


def labels_of(block: TextBlock, column: str) -> Labels:
    coded = block.rows["data"].combine_chunks().fill_null("{}").dictionary_encode()
    rows = [json.loads(text) for text in coded.dictionary.to_pylist()]
    values = pa.array([json.dumps(row.get(column)) for row in rows]).dictionary_encode()
    return Labels(
        values.indices.to_numpy()[coded.indices.to_numpy()],
        values.dictionary[: MOST_TASKS + 1].to_pylist(),
        list(dict.fromkeys(name for row in rows for name in row)),
    )


def select_by(run: Run, column: str, blocks: Sequence[Labels]) -> SelectionByTask:
    known = list(dict.fromkeys(name for block in blocks for name in block.columns))
    if column not in known:
        raise InputError(
            f"The record has no dataset column {column!r}. "
            + (f"It has: {', '.join(known)}." if known else "Add one to the training dataset.")
        )
    values = [json.loads(value) for block in blocks for value in block.values]
    # A list cannot be a key, so it stands as its JSON.
    hashable = [json.dumps(v) if isinstance(v, list | dict) else v for v in values]
    coded = data_column(hashable).dictionary_encode("encode")
    if len(coded.dictionary) > MOST_TASKS:
        raise InputError(f"{column!r} has over {MOST_TASKS} values. Split by a coarser column.")
    firsts = np.cumsum([0, *(len(block.values) for block in blocks)])
    places = np.concatenate([b.codes + first for b, first in zip(blocks, firsts, strict=False)])
    codes = coded.indices.to_numpy()[places]
    if run.groups.centre(codes.astype(float)).any():
        raise InputError(f"{column!r} differs within a group. Split by a column of the prompt.")
    tasks = {
        task: select(
            run, run.advantage, run.parts, np.flatnonzero(codes[run.groups.starts] == code)
        )
        for code, task in enumerate(coded.dictionary.to_pylist())
    }
    return SelectionByTask(column, tasks, tuple(run.notes))
