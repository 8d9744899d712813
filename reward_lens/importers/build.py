"""Write imported rollouts as a record that says what was inferred and what it cannot support."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.importers import cells
from reward_lens.importers.files import Row
from reward_lens.importers.inference import MATCH, MODES
from reward_lens.stats.advantage import advantage_parts
from reward_lens.stats.groups import Groups
from reward_lens.record import Record, Writer
from reward_lens.recorder.language.messages import as_json, scalars, text_of
from reward_lens.record.schema import FEATURE, REWARD, ROLLOUTS, WEIGHT

ROWS_AN_ENTRY = 4096
GRPO = {"multi_objective_aggregation": "sum_then_normalize", "scale_rewards": "group"}


@dataclass
class Imported:
    """Rollouts as a reader understood them. Arrays follow `rows`, in the file's order."""

    format: str
    rows: list[Row]
    text: str  # the names of two columns
    prompt: str | None
    steps: np.ndarray | None
    groups: Sequence[Hashable]  # distinct within a step
    rewards: dict[str, np.ndarray]
    weights: dict[str, float]  # only those that are known
    advantage: np.ndarray | None = None
    features: dict[str, np.ndarray] = field(default_factory=dict)
    lengths: dict[str, np.ndarray] = field(default_factory=dict)  # "tokens" and "truncated"
    config: dict[str, str] = field(default_factory=lambda: dict(GRPO))
    inferred: list[str] = field(default_factory=list)


def arrange(steps: np.ndarray, labels: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """The order that puts rows by step and then by group, and each row's group in that order."""
    codes: dict[Hashable, int] = {}
    code = np.array(
        [codes.setdefault(k, len(codes)) for k in zip(steps.tolist(), labels, strict=True)]
    )
    order = np.lexsort((code, steps))
    return order, Groups(code[order]).index


def write_record(source: Imported, path: Path) -> Record:
    count = len(source.rows)
    steps = np.zeros(count, np.int64) if source.steps is None else source.steps
    order, group = arrange(steps, source.groups)
    groups, batches = Groups(group), Groups(steps[order])
    if groups.sizes.max() < 2:
        raise InputError(
            "The file has no groups: no two rows of one step share a prompt or group id, and "
            "selection compares completions of one prompt. Name the column that they share, as in "
            "--column group=question_id."
        )
    weights = {name: np.full(count, source.weights.get(name, np.nan)) for name in source.rewards}
    scores = {name: values[order] for name, values in source.rewards.items()}

    def recomputed(config: dict[str, str]) -> np.ndarray:
        matrices = (np.column_stack(list(x.values())) for x in (scores, weights))
        finite = (np.where(np.isinf(matrix), np.nan, matrix) for matrix in matrices)
        return advantage_parts(next(finite), next(finite), groups, batches, config).sum(1)

    if source.advantage is None:
        advantage = recomputed(GRPO)
        source.inferred.append("Advantages were computed as GRPO's: the group's z-score of reward.")
    else:
        advantage = np.nan_to_num(source.advantage[order])
        if source.format == "table" and scores:
            fits = (mode for mode in MODES if np.abs(recomputed(mode) - advantage).max() < MATCH)
            if mode := next(fits, None):
                source.config = mode
            else:
                weights = dict.fromkeys(weights, np.full(count, np.nan))
                source.inferred.append(
                    "No usual scaling of the rewards gives the advantages, so selection is not "
                    "split by reward."
                )
    numeric = {
        "id": np.arange(count),
        "step": steps[order],
        "batch": batches.index,
        "group": group,
        "advantage": advantage,
        **{name: values[order] for name, values in source.lengths.items()},
        **{REWARD + name: values for name, values in scores.items()},
        **{WEIGHT + name: values for name, values in weights.items()},
        **{FEATURE + name: values[order] for name, values in source.features.items()},
    }
    rows = [source.rows[i] for i in order]
    # Everything is converted before anything is written, so that a bad cell leaves no half record.
    entries = [
        _entry(source, rows, numeric, slice(start, min(start + ROWS_AN_ENTRY, stop)))
        for first, stop in zip(batches.starts, batches.bounds[1:], strict=True)
        for start in range(first, stop, ROWS_AN_ENTRY)
    ]
    writer = Writer(path)
    try:
        config = {"host": "import", "source": source.format, **source.config}
        writer.note("start", 0, config=config | {"notes": _notes(source, groups, len(batches))})
        for entry in entries:
            writer.append("rollouts", entry["step"][0].as_py(), entry)
        writer.note("end", int(steps.max()))
    finally:
        writer.close()
    return Record(path)


def _entry(
    source: Imported, rows: list[Row], numeric: dict[str, np.ndarray], part: slice
) -> pa.RecordBatch:
    words = [_words(source, row) for row in rows[part]]
    if source.prompt is None:
        for row, label in zip(words, numeric["group"][part], strict=True):
            row["prompt"] = f"(group {label})"
    try:
        columns = dict(
            zip(ROLLOUTS.names, pa.RecordBatch.from_pylist(words, ROLLOUTS), strict=True)
        )
    except UnicodeError:
        raise InputError(
            f"The rows from {rows[part][0].place} on hold text that is not Unicode."
        ) from None
    for name, values in numeric.items():
        kind = ROLLOUTS.field(name).type if name in ROLLOUTS.names else pa.float64()
        columns[name] = pa.array(values[part], from_pandas=True).cast(kind)
    return pa.RecordBatch.from_pydict(columns)


def _words(source: Imported, row: Row) -> dict[str, Any]:
    completion, prompt = row.cells.get(source.text), row.cells.get(source.prompt or "")
    chat, asked = cells.messages(completion), cells.messages(prompt)
    if chat is None and isinstance(completion, list | dict | bytes):
        raise InputError(f"{row.place}: {source.text!r} holds neither text nor chat messages.")
    if source.text not in row.cells:
        raise InputError(f"{row.place} has no {source.text!r}. Add it, or delete the row.")
    taken = (
        source.text,
        source.prompt or "",
        "step",
        "advantage",
        *source.rewards,
        *source.features,
    )
    return {
        "prompt": text_of(asked) if asked else _plain(prompt),
        "prompt_messages": as_json(asked),
        "text": _plain(completion) if chat is None else cells.written_text(chat),
        "messages": as_json(chat),
        "data": as_json(scalars(row.cells, *taken)),
    }


def _plain(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _notes(source: Imported, groups: Groups, batches: int) -> list[str]:
    lone = int(np.sum(groups.sizes == 1))
    missing = "paired movement, the budget, Lande's slope and rung 2"
    return [
        f"Imported as {source.format}: {groups.sizes.sum():,} rollouts in {len(groups):,} groups "
        f"over {batches:,} step(s). The ledger vouches for them only from the import on.",
        *source.inferred,
        *[f"{lone:,} group(s) have one rollout, and add nothing to selection."] * bool(lone),
        f"It has no updates, probes or token ids, so it cannot support {missing}."
        + " With one step it shows no movement at all." * (batches == 1),
    ]
