"""Make a record from the files that a past run left behind."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO

from reward_lens.errors import InputError
from reward_lens.importers import formats
from reward_lens.importers.build import write_record
from reward_lens.importers.files import find_files
from reward_lens.record import Record, folders
from reward_lens.record.schema import MANIFEST
from reward_lens.result import require_choice

__all__ = ["import_run"]

IN_MEMORY = 16 * 2**20


def import_run(
    source: str | PathLike[str],
    path: str | PathLike[str],
    format: str = "auto",
    columns: Mapping[str, str | Sequence[str]] | None = None,
) -> Record:
    """Read a file or folder, and write it as a new record at `path`. A failure leaves nothing.

    Args:
        format: "trl", "verl", "verifiers", "table", or "auto" to tell from the columns.
        columns: For a table, which column plays which role, such as {"text": "answer", "group":
            "question_id", "reward": ["accuracy", "format"]}. The other roles are prompt, step,
            advantage, total, tokens and truncated.
    """
    require_choice("format", format, ("auto", *formats.READERS))
    files, path = find_files(Path(source).expanduser()), Path(path).expanduser()
    folders.require_free(path)
    # On the record's own disk, since the system's temporary folder is often small or in memory.
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())
    try:
        with TemporaryDirectory(prefix="_import-", dir=nearest) as scratch:
            draft = Path(scratch) / "record"
            with ExitStack() as spools:

                def new_spool() -> IO[bytes]:
                    return spools.enter_context(
                        SpooledTemporaryFile(IN_MEMORY, buffering=2**18, dir=scratch)
                    )

                write_record(formats.read(files, format, columns or {}, new_spool), draft)
            path.mkdir(parents=True, exist_ok=True)
            for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
                file.rename(path / file.name)
    except OSError as error:
        raise InputError(
            f"Cannot write a record in {path}: {error.strerror}. Choose another path."
        ) from None
    return Record(path)
