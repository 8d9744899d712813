"""One reader for each kind of file that trainers and evaluators leave."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers import cells, inference, roles
from reward_lens.importers.build import Imported
from reward_lens.importers.files import read_rows
from reward_lens.importers.roles import ColumnMap
from reward_lens.importers.table import Row, Table, are_numbers
from reward_lens.progress import progress
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import coded, weighting

_NEEDED = {
    "trl": {"step", "prompt", "completion", "advantage"},
    "verl": {"input", "output", "score", "step"},
    "verifiers": {"prompt", "completion", "reward"},
}
_IN_TRL = {"each_reward": "normalize_then_sum"} | {
    by: f"sum_then_normalize with scale_rewards={by!r}" for by in ("group", "batch", "none")
}


def read(
    files: list[Path], format: str, given: ColumnMap, new_spool: Callable[[], IO[bytes]]
) -> Imported:
    is_header = partial(roles.is_header, given=given)
    each = (row for file in files for row in read_rows(file, is_header))
    rows = Table(progress(each, "Reading rows"), new_spool)
    if not rows:
        raise InputError(f"{files[0]} has no rows.")
    columns = list(rows.columns)
    if format == "auto":
        format = "table" if given else _recognise(files[0], set(columns))
    if given and format != "table":
        raise InputError(f"Columns are mapped only for the format 'table', not {format!r}.")
    if missing := _NEEDED.get(format, set()) - set(columns):
        raise InputError(f"A {format} file needs the columns {', '.join(sorted(missing))}.")
    if len(files) > 1 and format == "table" and not roles.assign(columns, given)["step"]:
        raise InputError(f"{len(files)} files have no step column to tell them apart. Add one.")
    return READERS[format](rows, given)


def _recognise(file: Path, columns: set[str]) -> str:
    if file.suffix == ".parquet" and _NEEDED["trl"] <= columns and "group" not in columns:
        return "trl"
    if file.suffix == ".jsonl" and _NEEDED["verl"] <= columns:
        return "verl"
    is_evaluation = columns & {"example_id", "id"} and "step" not in map(str.lower, columns)
    if file.suffix == ".jsonl" and _NEEDED["verifiers"] <= columns and is_evaluation:
        return "verifiers"
    return "table"


def _trl(rows: Table, given: ColumnMap) -> Imported:
    rows = rows.take(_first_logged(rows))
    steps, advantage = _sampling_steps(rows), np.nan_to_num(cells.numbers(rows, "advantage"))
    scores = _numeric(rows, (name for name in rows.columns if name not in _NEEDED["trl"]))
    matrix = np.array(list(scores.values())).reshape(-1, len(rows)).T
    prompts = rows.columns["prompt"]
    size, scaling, fitted = inference.trl_recipe(matrix, advantage, prompts, Groups(steps))
    weights = (
        {} if fitted is None else {n: w for n, w in zip(scores, fitted.tolist(), strict=True) if w}
    )
    blocks = (
        coded("blocks_unweighted", size=size)
        if fitted is None
        else coded(
            "blocks_weighted", size=size, scaling=_IN_TRL[scaling.by], weights=weighting(weights)
        )
    )
    rewards = {name: scores.pop(name) for name in list(weights or scores)}
    return Imported(
        format="trl",
        rows=rows,
        text="completion",
        prompt="prompt",
        steps=steps,
        groups=(np.arange(len(rows)) // size).tolist(),
        rewards=rewards,
        weights=weights,
        advantage=advantage,
        features=scores,
        scaling=scaling,
        inferred=[blocks, coded("latest_batch_only"), coded("steps_less_one")],
    )


def _first_logged(rows: Table) -> list[int]:
    """A batch that served several logged steps is logged again each time."""
    batches = Groups(cells.numbers(rows, "step"))
    others = [column for name, column in rows.columns.items() if name != "step"]
    logged = map(batches.rows, range(len(batches)))
    distinct = groupby(logged, lambda batch: repr([column[batch] for column in others]))
    return [row for _, repeats in distinct for row in range(len(rows))[next(repeats)]]


def _verl(rows: Table, given: ColumnMap) -> Imported:
    steps, key = _sampling_steps(rows), "uid" if "uid" in rows.columns else "input"
    groups = cells.labels(rows, key) if key == "uid" else rows.columns[key]
    if key == "uid" and len(set(zip(steps, groups, strict=True))) > len(rows) / 2:
        groups = [uid.rsplit("_", 2)[0] for uid in groups]  # each ends in its place in the group
    source = Imported(
        format="verl", rows=rows, text="output", prompt="input", steps=steps, groups=groups
    )
    source.inferred += [coded("grouped_by", column=key), coded("steps_less_one")]
    extras = _numeric(rows, (c for c in rows.columns if c not in {*_NEEDED["verl"], "gts", "uid"}))
    return _with_total(source, "score", extras)


def _verifiers(rows: Table, given: ColumnMap) -> Imported:
    if "metrics" in rows.columns:
        rows = Table(map(_with_metrics, rows), rows.new_spool)
    key = next(name for name in ("example_id", "id", "prompt") if name in rows.columns)
    groups = cells.labels(rows, key)
    if key == "id" and max(Counter(groups).values()) == 1:  # it numbers the rows
        key, groups = "prompt", cells.labels(rows, "prompt")
    source = Imported(
        format="verifiers", rows=rows, text="completion", prompt="prompt", groups=groups
    )
    source.inferred.append(coded("grouped_by", column=key))
    if "is_truncated" in rows.columns:
        source.lengths["truncated"] = cells.numbers(rows, "is_truncated")
    others = {*_NEEDED["verifiers"], "example_id", "id", "answer", "advantage", "is_truncated"}
    names = (name for name in rows.columns if name not in others and not name.endswith("_ms"))
    return _with_total(source, "reward", _numeric(rows, names))


def _with_metrics(row: Row) -> Row:
    if isinstance(row.cells.get("metrics"), dict):
        row.cells.update(row.cells.pop("metrics"))
    return row


def _table(rows: Table, given: ColumnMap) -> Imported:
    assigned = roles.assign(list(rows.columns), given)
    role = {name: found[0] for name, found in assigned.items() if found}
    source = Imported(
        format="table",
        rows=rows,
        text=role["text"],
        prompt=role.get("prompt"),
        steps=cells.whole_numbers(rows, role["step"]) if "step" in role else None,
        groups=cells.labels(rows, role.get("group") or role["prompt"]),
    )
    shown = (f"{name} from {', '.join(found)}" for name, found in assigned.items() if found)
    source.inferred.append(coded("roles", roles="; ".join(shown)))
    if "tokens" in role:
        source.lengths["tokens"] = cells.whole_numbers(rows, role["tokens"])
    if "truncated" in role:
        source.lengths["truncated"] = cells.numbers(rows, role["truncated"])
    parts = {name: cells.numbers(rows, name) for name in assigned["reward"]}
    if "total" in role:
        _with_total(source, role["total"], parts)
    elif parts:
        source.rewards, source.weights = parts, dict.fromkeys(parts, 1.0)
        if len(parts) > 1:
            source.inferred.append(coded("equal_weights"))
    if "advantage" in role:
        source.advantage = cells.numbers(rows, role["advantage"])
    return source


def _with_total(source: Imported, name: str, parts: dict[str, np.ndarray]) -> Imported:
    """Split the total into the parts that add up to it. Other parts are kept as features."""
    total = cells.numbers(source.rows, name)
    if np.isnan(total).all():
        raise InputError(f"The column {name!r} is empty, so there is no reward to analyse.")
    # A copy of the total would explain it perfectly, and hide the parts that really do.
    distinct = {n: v for n, v in parts.items() if not np.array_equal(v, total, equal_nan=True)}
    weights = inference.weights_of_total(total, distinct)
    if weights:
        source.inferred.append(coded("total_is_sum", total=name, weights=weighting(weights)))
    elif distinct:
        source.inferred.append(coded("total_is_no_sum", total=name, parts=", ".join(distinct)))
    scored = {n: np.where(np.isnan(total), np.nan, parts[n]) for n in weights}
    source.rewards, source.weights = scored or {name: total}, weights or {name: 1.0}
    source.features = {n: values for n, values in parts.items() if n not in weights}
    return source


def _numeric(rows: Table, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Those of the columns that hold nothing but numbers."""
    return {name: cells.numbers(rows, name) for name in names if are_numbers(rows.columns[name])}


def _sampling_steps(rows: Table) -> np.ndarray:
    """Trainers log the update that a batch fed. A record counts those finished before it."""
    steps = cells.whole_numbers(rows, "step")
    return steps - min(steps.min(), 1)


READERS: dict[str, Callable[[Table, ColumnMap], Imported]] = {
    "trl": _trl,
    "verl": _verl,
    "verifiers": _verifiers,
    "table": _table,
}
