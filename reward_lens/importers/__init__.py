"""Make a record from the files that a past run left behind."""

from collections.abc import Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from reward_lens.errors import InputError
from reward_lens.importers import disk
from reward_lens.importers.build import write_record
from reward_lens.importers.places import find_files
from reward_lens.importers.reading import Reading
from reward_lens.importers.table import Table
from reward_lens.progress import progress
from reward_lens.record import Record, folders
from reward_lens.record.schema import MANIFEST

__all__ = ["import_run"]


def import_run(
    source: str | PathLike[str],
    path: str | PathLike[str],
    format: str = "auto",
    columns: Mapping[str, str | Sequence[str]] | None = None,
) -> Record:
    """Read a file or folder, and write it as a new record at `path`. A failure leaves nothing.

    Args:
        format: "trl", "verl", "verifiers", "traces", "nemo-rl", "ms-swift", "atropos", "table", or
            "auto" to tell from the columns.
        columns: For a table, which column plays which role, such as {"text": "answer", "group":
            "question_id", "reward": ["accuracy", "format"]}. The other roles are prompt, step,
            advantage, total, tokens and truncated. A nested field is named by its dotted path.
    """
    source, path = Path(source).expanduser(), Path(path).expanduser()
    reading = Reading(format, columns)
    if not source.exists():
        raise InputError(f"{source} does not exist. Name a file, or a folder of them.")
    if not (files := find_files(source)):
        raise InputError(f"{source} holds no .parquet, .jsonl or .csv file. Name the file.")
    folders.require_free(path)
    with (
        disk.spool_beside(path) as spool,
        TemporaryDirectory(prefix="_import-", dir=disk.nearest_folder(path)) as scratch,
    ):
        rows = chain.from_iterable(reading.rollouts(file, reading.rows(file)) for file in files)
        draft = Path(scratch) / "record"
        write_record(reading.lay_out(Table(progress(rows, "Reading rows"), spool), files), draft)
        spool.truncate(0)  # on a full disk, the folders below need the room
        path.mkdir(parents=True, exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
            file.rename(path / file.name)
    return Record(path)
