"""Write imported rollouts as a record that says what was inferred and what it cannot support."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers import cells
from reward_lens.importers.inference import MATCH, MODES
from reward_lens.importers.table import Row, Table
from reward_lens.progress import progress
from reward_lens.record.schema import FEATURE, REWARD, WEIGHT
from reward_lens.recorder.language.messages import word_columns
from reward_lens.recorder.language.recorder import LanguageRecorder
from reward_lens.recorder.session import Session
from reward_lens.stats.advantage import GRPO, Scaling, advantage_parts
from reward_lens.stats.groups import Groups, together
from reward_lens.wording.notes import Coded, coded

BYTES_AN_ENTRY = 4 * 2**20


@dataclass(kw_only=True)
class Imported:
    """Rollouts as a reader understood them. Arrays follow `rows`, in the file's order."""

    format: str
    rows: Table
    text: str  # the names of two columns
    prompt: str | None
    groups: Sequence[Hashable]  # distinct within a step
    steps: np.ndarray | None = None
    rewards: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)  # only those that are known
    advantage: np.ndarray | None = None
    features: dict[str, np.ndarray] = field(default_factory=dict)
    lengths: dict[str, np.ndarray] = field(default_factory=dict)  # "tokens" and "truncated"
    scaling: Scaling = GRPO
    inferred: list[Coded] = field(default_factory=list)


def write_record(source: Imported, path: Path) -> None:
    steps = np.zeros(len(source.rows), np.int64) if source.steps is None else source.steps
    order, group = together(source.groups, steps)
    groups, batches = Groups(group), Groups(steps[order])
    if groups.sizes.max() < 2:
        raise InputError(
            "The file has no groups: no two rows of one step share a prompt or group id, and "
            "selection compares completions of one prompt. Name the column that they share, as in "
            "--column group=question_id."
        )
    numbers = _numbers(source, order, groups, batches)
    config = {"host": "import", "source": source.format, "scaling": source.scaling.by}
    notes = list(_notes(source, groups, len(batches)))
    session = Session(path, {}, 0, {"config": {**config, "notes": notes}}, allows_gaps=False)
    recorder = LanguageRecorder.within(session, None)
    try:
        for part in progress(_entries(source.rows.sizes[order], groups, batches), "Writing"):
            rows = [source.rows[row] for row in order[part].tolist()]
            columns = _words(source, rows, group[part]) | {n: v[part] for n, v in numbers.items()}
            session.step = int(steps[order[part.start]])
            is_last = part.stop == batches.bounds[batches.index[part.start] + 1]
            try:
                recorder.append(columns, group[part] - group[part.start], is_whole_batch=is_last)
            except InputError as error:
                raise InputError(f"In the rows from {rows[0].place} on: {error}") from None
        session.note("end")
    finally:
        session.close()


def _numbers(
    source: Imported, order: np.ndarray, groups: Groups, batches: Groups
) -> dict[str, Any]:
    """The table's numeric columns. It also settles the source's scaling and weights."""
    scores = {name: values[order] for name, values in source.rewards.items()}

    def recomputed(scaling: Scaling) -> np.ndarray:
        matrix = np.column_stack(list(scores.values()))
        matrix[np.isinf(matrix)] = np.nan
        weights = np.array([source.weights.get(name, np.nan) for name in scores])
        return advantage_parts(matrix, weights, groups, batches, scaling).sum(1)

    if source.advantage is None:
        advantage = recomputed(GRPO)
        source.inferred.append(coded("advantages_computed"))
    else:
        advantage = np.nan_to_num(source.advantage[order])
        if source.format == "table" and scores:
            fits = (mode for mode in MODES if np.abs(recomputed(mode) - advantage).max() < MATCH)
            if mode := next(fits, None):
                source.scaling = mode
            else:
                source.weights = {}
                source.inferred.append(coded("no_scaling_fits"))
    numbers = {
        "advantage": advantage,
        **{name: values[order] for name, values in source.lengths.items()},
        **{REWARD + name: values for name, values in scores.items()},
        **{WEIGHT + n: np.full(len(order), source.weights.get(n, np.nan)) for n in scores},
        **{FEATURE + name: values[order] for name, values in source.features.items()},
    }
    if (flags := numbers.get("truncated")) is not None:
        numbers["truncated"] = np.ma.array(flags != 0, mask=np.isnan(flags))
    return numbers


def _entries(sizes: np.ndarray, groups: Groups, batches: Groups) -> list[slice]:
    """Runs of whole groups of one step."""
    filled = Groups(np.cumsum(groups.sum(sizes)) // BYTES_AN_ENTRY)
    bounds = np.union1d(groups.bounds[filled.bounds], batches.bounds)
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]


def _words(source: Imported, rows: list[Row], groups: np.ndarray) -> dict[str, Any]:
    completions = [_completion(row, source.text) for row in rows]
    if source.prompt is None:
        prompts: list[Any] = [f"(group {group})" for group in groups]
    else:
        asked = (row.cells.get(source.prompt) for row in rows)
        prompts = [cells.messages(cell) or _plain(cell) for cell in asked]
    taken = {source.text, source.prompt, "step", "advantage", *source.rewards, *source.features}
    data = [{name: cell for name, cell in row.cells.items() if name not in taken} for row in rows]
    return word_columns(prompts, completions, data)


def _completion(row: Row, column: str) -> Any:
    if column not in row.cells:
        raise InputError(f"{row.place} has no {column!r}. Add it, or delete the row.")
    if (chat := cells.messages(cell := row.cells[column])) is not None:
        return chat
    if isinstance(cell, list | dict | bytes):
        raise InputError(f"{row.place}: {column!r} holds neither text nor chat messages.")
    return _plain(cell)


def _plain(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _notes(source: Imported, groups: Groups, steps: int) -> Iterator[Coded]:
    sizes = {"rollouts": len(source.rows), "groups": len(groups), "steps": steps}
    yield coded("imported", format=source.format, **sizes)
    yield from source.inferred
    if lone := int(np.sum(groups.sizes == 1)):
        yield coded("lone_groups", count=lone)
    yield coded("no_updates_imported")
    if steps == 1:
        yield coded("one_step_imported")
