"""A table of no known program, read by its columns' names. It asks where a guess matters."""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers import cells, chats, roles
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.places import step_of
from reward_lens.importers.reshape import SHARED, Each, Step, field, lift, paths, spread
from reward_lens.importers.roles import Roles
from reward_lens.importers.table import Row, Table
from reward_lens.wording.notes import Coded, coded

_PHASES = ("split", "mode", "phase", "stage")
_HELD_OUT = re.compile(r"\s*(eval(uation)?|val(id(ation)?)?|test|dev)\s*", re.IGNORECASE)
_HELD_OUT_FLAG = re.compile(r"is[\W_]?(eval(uation)?|val(idation)?|test)", re.IGNORECASE)
_SETTING = re.compile(
    r"(run|experiment|image|img)s?[\W_]?(id|name|path|url)?|system([\W_]?prompt)?", re.IGNORECASE
)
_LABELLED = re.compile(r"(.*[A-Za-z][-_ ]?)([0-9]{1,15})")
_IF_ONE_POLICY = "If one policy wrote them all, say so with --column step= and no name."


def describe(head: Sequence[Row], given: Roles, file: Path) -> Format:
    """From the first rows: which nested fields to lift, and whether a row holds many rollouts."""
    columns = list(dict.fromkeys(name for row in head for name in row.cells))
    decode = _decode_rewards(columns, given)
    head = [each for row in head for each in decode(Row(row.place, dict(row.cells)))]
    fields = list(dict.fromkeys(path for row in head for path in paths(row.cells)))
    named = [name for names in given.values() for name in names if "." in name]
    nested = [path for path in fields if path not in columns and path not in named]
    beside_text = tuple(f"{name.split('.')[0]}." for name in given.get("text", ()))
    times = [
        path
        for path in nested
        if "step" not in given and roles.may_name_the_step(path)
        if path.startswith(beside_text) or not isinstance(_first(head, path), list | None)
    ]
    parts = [
        path
        for path in nested
        if "reward" not in given and re.fullmatch(r"rewards?\.[^.]+", path, re.IGNORECASE)
        if isinstance(_first(head, path), int | float)
    ]
    found = roles.candidates([*columns, *named, *times, *parts], given)
    steps = [decode, *(lift(path, keeps=True) for path in times), *map(lift, [*named, *parts])]
    if len(found["text"]) == 1:
        (text,) = found["text"]
        steps.append(_spread_rollouts(text, found["total"] + found["reward"] + found["advantage"]))
        if not found["prompt"] and not found["group"]:
            steps.append(_take_prompt(text))
    has_step_in_path = not found["step"] and "step" not in given and step_of(file) is not None
    return Format("table", (), steps, partial(_understand, given, fields), has_step_in_path)


def _decode_rewards(columns: list[str], given: Roles) -> Step:
    """A CSV spells a dict of rewards as text."""
    found = roles.candidates(columns, given)
    mapped = [name for role in ("total", "reward") for name in given.get(role, ())]
    names = {*found["total"], *(name.split(".")[0] for name in mapped)}

    def step(row: Row) -> Iterator[Row]:
        for name in names:
            cell = row.cells.get(name)
            if isinstance(cell, str) and cell.startswith("{"):
                value = chats.parsed(cell)
                row.cells[name] = value if isinstance(value, dict) else cell
        yield row

    return step


def _first(head: Sequence[Row], path: str) -> Any:
    return next((found for row in head if (found := field(row.cells, path)) is not None), None)


def _spread_rollouts(text: str, rewards: list[str]) -> Step:
    """A list of texts is several rollouts only if each has a reward. It may be one's turns."""

    def step(row: Row) -> Iterator[Row]:
        texts = row.cells.get(text)
        if isinstance(texts, list):
            listed = [name for name in rewards if isinstance(row.cells.get(name), list)]
            if listed or (isinstance(texts, Each) and len(texts) == 1):
                for each in spread(text, *listed)(row):
                    yield from [each] if each is row else step(each)
                return
        yield row

    return step


def _take_prompt(text: str) -> Step:
    """A whole conversation begins with its prompt."""

    def step(row: Row) -> Iterator[Row]:
        chat = chats.messages(row.cells.get(text)) or []
        prompt = list(takewhile(lambda message: message["role"] != chats.MODEL, chat))
        if prompt and SHARED not in row.cells:
            if any(message["role"] == "user" for message in chat[len(prompt) :]):
                raise InputError(
                    f"{row.place}: the user speaks again after the model, so {text!r} does not "
                    "show where the prompt ends. Use --column group=NAME or --column prompt=NAME."
                )
            row.cells["prompt"] = prompt
        yield row

    return step


def _understand(given: Roles, fields: list[str], rows: Table, files: Sequence[Path]) -> Imported:
    rows, notes = _without_evaluations(rows)
    columns = [name for name in rows.columns if name != SHARED]
    found = roles.candidates(columns, given, lambda name: cells.is_numeric(rows.columns[name]))
    if "step" not in given and all(
        rows.columns[name] == rows.columns[found["step"][0]] for name in found["step"][1:]
    ):
        del found["step"][1:]
    is_grouped_by_row = SHARED in rows.columns and not found["group"]
    shared = {"group": [SHARED]} if is_grouped_by_row else {}
    rewards = found["total"] + found["reward"]
    _require_no_spelled_lists(rows, rewards or roles.candidates(columns, given)["total"])
    roles.require_settled(found | shared, columns, given, dict.fromkeys([*fields, *columns]))
    role = {name: names[0] for name, names in found.items() if names}
    label = role.get("group") or role.get("prompt")
    groups: Sequence[Hashable] = cells.labels(rows, label) if label else [""] * len(rows)
    if is_grouped_by_row:
        groups = list(zip(rows.columns[SHARED], groups, strict=True))
    source = Imported(
        rows=rows,
        text=role["text"],
        prompt=role.get("prompt"),
        steps=_steps(rows, role["step"]) if "step" in role else None,
        groups=groups,
        used=found["step"],
    )
    if "step" not in role and "step" not in given:
        _require_one_policy(source, len(files))
    if "group" in role and "prompt" in role and "group" not in given:
        _require_one_prompt(source, role["group"])
    if label and not is_grouped_by_row and "group" not in given:
        _require_one_setting(source, label)
    notes += [coded("grouped_by_row")] if is_grouped_by_row else []
    shown = (f"{name} from {', '.join(names)}" for name, names in found.items() if names)
    source.inferred += [coded("roles", roles="; ".join(shown)), *notes]
    source = _with_numbers(source, role, found["reward"])
    if "text" not in given and "prompt" not in role:
        _require_texts_differ(source)
    return source


def _steps(rows: Table, name: str) -> np.ndarray:
    """Labels such as "checkpoint-100" give their numbers, and fractional epochs their order."""
    if (labelled := _labelled_numbers(rows.columns[name])) is not None:
        return labelled
    if "epoch" in name.casefold():
        epochs = cells.numbers(rows, name)
        if np.isfinite(epochs).all() and (epochs % 1).any():
            return np.unique(epochs, return_inverse=True)[1]
    return cells.whole_numbers(rows, name)


def _labelled_numbers(column: list[Any]) -> np.ndarray | None:
    """None unless every cell is the same words and then a number."""
    found = {cell: m for cell in set(column) if (m := _LABELLED.fullmatch(str(cell)))}
    if len(found) < len(set(column)) or len({match[1] for match in found.values()}) != 1:
        return None
    return np.array([int(found[cell][2]) for cell in column])


def _with_numbers(source: Imported, role: dict[str, str], rewards: list[str]) -> Imported:
    rows = source.rows
    if "tokens" in role:
        source.lengths["tokens"] = cells.whole_numbers(rows, role["tokens"])
    if "truncated" in role:
        source.lengths["truncated"] = cells.numbers(rows, role["truncated"])
    parts = {name: cells.numbers(rows, name) for name in rewards}
    if "total" in role:
        source.with_total(role["total"], parts)
    elif parts:
        source.rewards, source.weights = parts, dict.fromkeys(parts, 1.0)
        if len(parts) > 1:
            source.inferred.append(coded("equal_weights"))
    if "advantage" in role:
        source.advantage = cells.numbers(rows, role["advantage"])
    return source


def _without_evaluations(rows: Table) -> tuple[Table, list[Coded]]:
    for name, column in rows.columns.items():
        values = {str(cell): cell for cell in set(column)} if name.lower() in _PHASES else {}
        held_out = {cell for text, cell in values.items() if _HELD_OUT.fullmatch(text)}
        has_training = any(text.strip().lower() in ("train", "training") for text in values)
        if _HELD_OUT_FLAG.fullmatch(name):
            held_out = {cell for cell in column if str(cell).lower() in ("true", "1", "1.0")}
            has_training = not held_out.issuperset(column)
        if held_out and has_training:
            kept = np.array([cell not in held_out for cell in column])
            return rows.take(kept), [coded("rows_held_out", count=int(np.sum(~kept)), column=name)]
    return rows, []


def _require_no_spelled_lists(rows: Table, rewards: list[str]) -> None:
    first = rows[0]
    for name in rewards:
        if isinstance(cell := first.cells.get(name), str) and cell.startswith("["):
            raise InputError(
                f"{first.place}: {name!r} is a list that was saved as text. Save the table as "
                "JSON Lines or Parquet, which keep lists, or with a row for each completion."
            )


def _require_one_policy(source: Imported, files: int) -> None:
    """Pooling a prompt's rollouts over a run makes whatever grew meanwhile look rewarded."""
    if files > 1:
        raise InputError(
            f"{files} files have no step column to tell them apart. Name one with "
            f"--column step=NAME, or put each file's step in its name. {_IF_ONE_POLICY}"
        )
    groups = set(source.groups)
    doubtful = [
        name
        for name, column in source.rows.columns.items()
        if roles.may_name_the_step(name)
        if cells.is_numeric(column) or _labelled_numbers(column) is not None
        if len(set(zip(source.groups, column, strict=True))) > len(groups)
    ]
    if doubtful:
        raise InputError(
            f"{' or '.join(map(repr, doubtful))} could be the step, and it differs between "
            f"completions of one prompt. Choose with --column step=NAME. {_IF_ONE_POLICY}"
        )
    runs = [len(list(run)) for _, run in groupby(source.groups)]
    if len(runs) > len(groups) and math.gcd(*runs) > 1:
        raise InputError(
            f"Prompts come back in separate blocks of {math.gcd(*runs)} rows, as over a run's "
            "steps, but no column is known to be the step. Name it with --column step=NAME, or "
            f"name what a block shares with --column group=NAME. {_IF_ONE_POLICY}"
        )


def _require_one_prompt(source: Imported, column: str) -> None:
    """A column called "group" may hold a subject or a data source."""
    keys = _group_keys(source)
    prompts = len(set(zip(keys, source.rows.columns[str(source.prompt)], strict=True)))
    if 1.5 * len(set(keys)) <= prompts <= len(keys) / 2:
        raise InputError(
            f"Rows that share {column!r} have several prompts, so it may not mark the completions "
            f"that were compared. Choose with --column group=NAME: {column!r} if it does, or "
            f"{source.prompt!r} if they share a prompt."
        )


def _require_one_setting(source: Imported, label: str) -> None:
    """Rollouts of other runs, or about other images, share a prompt and were never compared."""
    for name in filter(_SETTING.fullmatch, source.rows.columns):
        keys = _group_keys(source)
        parts = len(set(zip(keys, map(str, source.rows.columns[name]), strict=True)))
        if len(set(keys)) < parts <= len(keys) / 2:
            raise InputError(
                f"Rows of one step that share {label!r} differ in {name!r}, so they may not have "
                "been compared. Give each run a file of its own, or name what the compared rows "
                f"share with --column group=NAME: {label!r} if that is all."
            )


def _require_texts_differ(source: Imported) -> None:
    """A column called "text" may hold the question."""
    keys = _group_keys(source)

    def varies(column: list[Any]) -> bool:
        return len(set(zip(keys, map(str, column), strict=True))) > len(set(keys))

    rewards = (values.tolist() for values in source.rewards.values())
    if not varies(source.rows.columns[source.text]) and any(map(varies, rewards)):
        raise InputError(
            f"{source.text!r} is the same throughout each group while the rewards differ, so it "
            "may be the prompt. Name the completions with --column text=NAME."
        )


def _group_keys(source: Imported) -> list[tuple[int, Hashable]]:
    steps = [0] * len(source.rows) if source.steps is None else source.steps.tolist()
    return list(zip(steps, source.groups, strict=True))
