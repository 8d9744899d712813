"""The commands that make a record from another program's files."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import reward_lens
from reward_lens.cli.shared import (
    AsJson,
    IntendedOption,
    tell,
)
from reward_lens.errors import InputError

POLL_SECONDS = 0.25

Source = Annotated[Path, typer.Argument(help="A file, or a folder of them.")]
SourceFormat = Annotated[
    str, typer.Option(help="trl, verl, verifiers, traces, nemo-rl, ms-swift, atropos or table.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME",
        help="Repeatable. Roles: text, prompt, group, step, total, reward, advantage, tokens, "
        "truncated. NAME may be a dotted path, or nothing if no column has that role.",
    ),
]


def import_(
    source: Source,
    path: Annotated[Path, typer.Argument(help="A new folder for the record.")],
    format: SourceFormat = "auto",
    column: Columns = None,
    as_json: AsJson = False,
) -> None:
    """Make a record from a past run's files."""
    _show_notes(reward_lens.import_run(source, path, format, _roles(column)), as_json)


def watch(
    source: Source,
    path: Annotated[
        Path | None, typer.Argument(help="The record's folder. By default _watch, in SOURCE.")
    ] = None,
    format: SourceFormat = "auto",
    column: Columns = None,
    idle: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Stop once no file has changed for so long."),
    ] = None,
    intended: IntendedOption = None,
    as_json: AsJson = False,
) -> None:
    """Follow the files of a run in progress: record its steps, and warn. Ctrl-C stops it."""
    from reward_lens.importers.follow import default_path, following
    from reward_lens.result import bullets

    def warn(alert: Any) -> None:
        facts = {name: getattr(alert, name) for name in ("kind", "step", "headline", "message")}
        told = bullets([f"Step {alert.step}: {alert.message}"], "")
        print(json.dumps(facts) if as_json else told, flush=True)

    source = source.expanduser()
    path = (path or default_path(source)).expanduser()
    followed = following(source, path, warn, format, _roles(column), intended)
    with followed as follower, _stopping() as asked:
        awaited = "" if source.exists() else ", which does not exist yet"
        tell(f"Watching {source}{awaited}. The record is {path}.")
        follower.poll()
        while not asked and (idle is None or follower.quiet < idle):
            time.sleep(POLL_SECONDS)
            follower.poll()
        follower.finish()
    if not follower.steps:
        raise InputError(f"No whole step appeared in {source}, so nothing was recorded.")
    _show_notes(reward_lens.open_record(path), as_json)


def _roles(pairs: list[str] | None) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for pair in pairs or ():
        role, equals, name = pair.partition("=")
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, such as text=answer, not {pair!r}.")
        columns.setdefault(role, []).append(name)
    return columns


@contextmanager
def _stopping() -> Iterator[list[int]]:
    """Collects a first Ctrl-C or SIGTERM, so that the work can end between steps."""
    asked: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        asked.append(number)
        restore()

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        restore()


def _show_notes(record: Any, as_json: bool) -> None:
    from reward_lens.result import bullets

    facts = {"path": str(record.path), "head": record.head, "notes": record.notes}
    print(json.dumps(facts) if as_json else bullets([*record.notes, f"Head: {record.head}"]))
