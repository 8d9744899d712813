"""Make a record from the files that a past run left behind."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from reward_lens.importers import formats
from reward_lens.importers.build import write_record
from reward_lens.importers.files import find_files
from reward_lens.record import Record
from reward_lens.result import require_choice

__all__ = ["import_run"]


def import_run(
    source: str | PathLike[str],
    path: str | PathLike[str],
    format: str = "auto",
    columns: Mapping[str, str | Sequence[str]] | None = None,
) -> Record:
    """Read a file or folder, and write it as a new record at `path`.

    Args:
        format: "trl", "verl", "verifiers", "table", or "auto" to tell from the columns.
        columns: For a table, which column plays which role, such as {"text": "answer", "group":
            "question_id", "reward": ["accuracy", "format"]}. The other roles are prompt, step,
            advantage, total, tokens and truncated.
    """
    require_choice("format", format, ("auto", *formats.READERS))
    rollouts = formats.read(find_files(Path(source).expanduser()), format, columns or {})
    return write_record(rollouts, Path(path).expanduser())
