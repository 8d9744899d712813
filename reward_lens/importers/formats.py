"""One reader for each kind of file that trainers and evaluators leave."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers import cells, inference, roles
from reward_lens.importers.build import Imported
from reward_lens.importers.files import Row, read_rows
from reward_lens.importers.roles import ColumnMap
from reward_lens.stats.groups import Groups
from reward_lens.progress import progress

_NEEDED = {
    "trl": {"step", "prompt", "completion", "advantage"},
    "verl": {"input", "output", "score", "step"},
    "verifiers": {"prompt", "completion", "reward"},
}


def read(files: list[Path], format: str, given: ColumnMap) -> Imported:
    rows = [
        row
        for file in progress(files, "Reading files")
        for row in read_rows(file, lambda header: roles.is_header(header, given))
    ]
    if not rows:
        raise InputError(f"{files[0]} has no rows.")
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    if format == "auto":
        format = "table" if given else _recognise(files[0], set(columns))
    if given and format != "table":
        raise InputError(f"Columns are mapped only for the format 'table', not {format!r}.")
    if missing := _NEEDED.get(format, set()) - set(columns):
        raise InputError(f"A {format} file needs the columns {', '.join(sorted(missing))}.")
    if len(files) > 1 and format == "table" and not roles.assign(columns, given)["step"]:
        raise InputError(f"{len(files)} files have no step column to tell them apart. Add one.")
    return READERS[format](rows, columns, given)


def _recognise(file: Path, columns: set[str]) -> str:
    if file.suffix == ".parquet" and _NEEDED["trl"] <= columns and "group" not in columns:
        return "trl"
    if file.suffix == ".jsonl" and _NEEDED["verl"] <= columns:
        return "verl"
    is_evaluation = columns & {"example_id", "id"} and "step" not in map(str.lower, columns)
    if file.suffix == ".jsonl" and _NEEDED["verifiers"] <= columns and is_evaluation:
        return "verifiers"
    return "table"


def _trl(rows: list[Row], columns: list[str], given: ColumnMap) -> Imported:
    # A batch that served several logged steps is logged again each time.
    by_step = (list(batch) for _, batch in groupby(rows, lambda row: row.cells["step"]))
    distinct = groupby(by_step, lambda batch: repr([r.cells | {"step": 0} for r in batch]))
    rows = [row for _, repeats in distinct for row in next(repeats)]
    steps, advantage = _sampling_steps(rows), np.nan_to_num(cells.numbers(rows, "advantage"))
    scores = _numeric(rows, (name for name in columns if name not in _NEEDED["trl"]))
    matrix = np.array(list(scores.values())).reshape(-1, len(rows)).T
    prompts = [str(row.cells["prompt"]) for row in rows]
    size, config, fitted = inference.trl_recipe(matrix, advantage, prompts, Groups(steps))
    weights = (
        {} if fitted is None else {n: w for n, w in zip(scores, fitted.tolist(), strict=True) if w}
    )
    inferred = [
        f"Groups are blocks of {size} rows, whose advantages sum to 0. No weights reproduce those "
        "advantages in just one way, so selection is not split by reward."
        if fitted is None
        else f"Groups are blocks of {size} rows. The logged advantages are reproduced by "
        f"{config['multi_objective_aggregation']} with scale_rewards={config['scale_rewards']!r} "
        f"and weights in the ratio {_shown(weights)}.",
        "TRL logs only the latest batch at each logging step, and an evaluation at that step "
        "overwrites it. Steps here are the logged ones less 1.",
    ]
    rewards = {name: scores.pop(name) for name in list(weights or scores)}
    groups = (np.arange(len(rows)) // size).tolist()
    source = Imported("trl", rows, "completion", "prompt", steps, groups, rewards, weights)
    return replace(source, advantage=advantage, features=scores, config=config, inferred=inferred)


def _verl(rows: list[Row], columns: list[str], given: ColumnMap) -> Imported:
    if "uid" in columns:
        groups = cells.labels(rows, "uid")
        distinct = set(zip(_sampling_steps(rows), groups, strict=True))
        if len(distinct) > len(rows) / 2:  # one for each row, ending in its place in the group
            groups = [uid.rsplit("_", 2)[0] for uid in groups]
    else:
        groups = [str(row.cells.get("input")) for row in rows]
    source = Imported("verl", rows, "output", "input", _sampling_steps(rows), groups, {}, {})
    source.inferred.append(
        f"Groups are rows of a step that share {'a uid' if 'uid' in columns else 'an input'}. "
        "Steps here are the logged ones less 1."
    )
    extras = _numeric(rows, (c for c in columns if c not in {*_NEEDED["verl"], "gts", "uid"}))
    return _with_total(source, "score", extras)


def _verifiers(rows: list[Row], columns: list[str], given: ColumnMap) -> Imported:
    rows = [
        Row(row.place, row.cells | metrics)
        if isinstance(metrics := row.cells.get("metrics"), dict)
        else row
        for row in rows
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    key = next(name for name in ("example_id", "id", "prompt") if name in columns)
    groups = cells.labels(rows, key)
    if key == "id" and max(Counter(groups).values()) == 1:  # it numbers the rows
        key, groups = "prompt", cells.labels(rows, "prompt")
    source = Imported("verifiers", rows, "completion", "prompt", None, groups, {}, {})
    source.inferred.append(f"Groups are the rows that share {key!r}.")
    if "is_truncated" in columns:
        source.lengths["truncated"] = cells.numbers(rows, "is_truncated")
    others = {*_NEEDED["verifiers"], "example_id", "id", "answer", "advantage", "is_truncated"}
    names = (name for name in columns if name not in others and not name.endswith("_ms"))
    return _with_total(source, "reward", _numeric(rows, names))


def _table(rows: list[Row], columns: list[str], given: ColumnMap) -> Imported:
    assigned = roles.assign(columns, given)
    role = {name: found[0] for name, found in assigned.items() if found}
    steps = cells.whole_numbers(rows, role["step"]) if "step" in role else None
    groups = cells.labels(rows, role.get("group") or role["prompt"])
    source = Imported("table", rows, role["text"], role.get("prompt"), steps, groups, {}, {})
    shown = "; ".join(
        f"{name} from {', '.join(found)}" for name, found in assigned.items() if found
    )
    source.inferred.append(f"Columns were read as: {shown}.")
    if "tokens" in role:
        source.lengths["tokens"] = cells.whole_numbers(rows, role["tokens"])
    if "truncated" in role:
        source.lengths["truncated"] = cells.numbers(rows, role["truncated"])
    parts = {name: cells.numbers(rows, name) for name in assigned["reward"]}
    if "total" in role:
        _with_total(source, role["total"], parts)
    elif parts:
        source.rewards, source.weights = parts, dict.fromkeys(parts, 1.0)
        source.inferred += ["The rewards were added with equal weights."] * (len(parts) > 1)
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
        source.inferred.append(f"On every row {name} is the sum of {_shown(weights)}.")
    elif distinct:
        source.inferred.append(
            f"No one weighting of {', '.join(distinct)} adds up to {name}, so they are kept as "
            "features and selection is not split among them."
        )
    scored = {n: np.where(np.isnan(total), np.nan, parts[n]) for n in weights}
    source.rewards, source.weights = scored or {name: total}, weights or {name: 1.0}
    source.features = {n: values for n, values in parts.items() if n not in weights}
    return source


def _numeric(rows: list[Row], names: Iterable[str]) -> dict[str, np.ndarray]:
    """Those of the columns that hold nothing but numbers."""
    return {
        name: cells.numbers(rows, name)
        for name in names
        if all(isinstance(row.cells.get(name), int | float | None) for row in rows)
    }


def _sampling_steps(rows: list[Row]) -> np.ndarray:
    """Trainers log the update that a batch fed. A record counts those finished before it."""
    steps = cells.whole_numbers(rows, "step")
    return steps - min(steps.min(), 1)


def _shown(weights: dict[str, float]) -> str:
    return ", ".join(
        f"{name} (constant, weight unknown)" if np.isnan(weight) else f"{weight:g} × {name}"
        for name, weight in weights.items()
    )


READERS: dict[str, Callable[[list[Row], list[str], ColumnMap], Imported]] = {
    "trl": _trl,
    "verl": _verl,
    "verifiers": _verifiers,
    "table": _table,
}
