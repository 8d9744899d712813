"""Append to a record so that every finished call survives the process being killed."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from reward_lens.errors import InputError
from reward_lens.record import folders, ledger, parts
from reward_lens.record.digest import row_digests
from reward_lens.record.redaction import redact_rollouts
from reward_lens.record.schema import LEDGER

PART_BYTES = 32 * 2**20


class _OpenPart:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path, self.schema = path, schema
        self.rows = self.size = 0
        path.parent.mkdir(exist_ok=True)
        self.file = path.with_suffix(parts.OPEN).open("xb")
        self.file.write(schema.serialize())

    def write(self, batch: pa.RecordBatch) -> None:
        self.size += self.file.write(batch.serialize())
        self.file.flush()

    def seal(self) -> None:
        self.file.close()
        parts.seal(self.path, self.rows)


class Writer:
    """The only process that may append to the record at `path`.

    Args:
        path: The record's folder, which must be new or empty unless `resume` is set.
        resume: Continue the chain of the record that is already there.
        keep: On a resume, drop all but this many of its entries.
    """

    def __init__(self, path: Path, resume: bool = False, keep: int | None = None) -> None:
        self.path = path
        self._open: dict[str, _OpenPart] = {}
        if not resume:
            _require_free(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / ".lock", timeout=0, thread_local=False)
            self._lock.acquire()
            self._ledger = (path / LEDGER).open("r+b" if resume else "xb", buffering=0)
        except Timeout, FileExistsError:
            raise InputError(f"{path} is in use. Give each run a path of its own.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write a record in {path}: {error.strerror}. Choose another path."
            ) from None
        self.head, self._size = ledger.GENESIS, 0
        if resume:
            self._recover(keep)
        folders.stamp(path)

    def note(self, kind: str, step: int, **facts: Any) -> None:
        """Append a ledger entry."""
        head, line = ledger.link(self.head, {"kind": kind, "step": step, **facts})
        if self._ledger.write(line) != len(line):
            self._rewind()
            raise OSError("The disk took only part of a ledger entry.")
        self.head, self._size = head, self._size + len(line)

    def append(self, table: str, step: int, rows: pa.RecordBatch) -> None:
        """Store `rows`, less any credentials, then the ledger entry that covers them."""
        if table == "rollouts":
            rows = redact_rollouts(rows)
        (digest,) = row_digests(rows, (0, rows.num_rows))
        part = self._open.get(table)
        if part and (part.size > PART_BYTES or not part.schema.equals(rows.schema)):
            self._open.pop(table).seal()
        if table not in self._open:
            number = len(parts.list_parts(self.path / table))
            self._open[table] = _OpenPart(self.path / table / f"{number:06d}", rows.schema)
        self._open[table].write(rows)
        self.note("rows", step, table=table, rows=rows.num_rows, sha256=digest)
        self._open[table].rows += rows.num_rows

    def sync(self) -> None:
        """Make what is written survive a power cut as well."""
        for file in (*(part.file for part in self._open.values()), self._ledger):
            os.fsync(file.fileno())

    def close(self) -> None:
        try:
            while self._open:
                self._open.popitem()[1].seal()
            self.sync()
        finally:
            self._ledger.close()
            self._lock.release()

    def _rewind(self) -> None:
        self._ledger.truncate(self._size)
        self._ledger.seek(self._size)

    def _recover(self, keep: int | None) -> None:
        """Drop what a killed writer left half done, and seal its parts."""
        chain = ledger.parse(b"".join(self._ledger.read().splitlines(keepends=True)[:keep]))
        self.head, self._size = chain.head, chain.size
        self._rewind()
        covered: Counter[str] = Counter()
        for _, core in chain.entries:
            if core["kind"] == "rows":
                covered[core["table"]] += core["rows"]
        for folder in filter(Path.is_dir, self.path.iterdir()):
            left = covered[folder.name]
            for part in parts.list_parts(folder):
                rows = left and parts.read_part(part).rows.num_rows
                if part.with_suffix(parts.OPEN).exists() or not 0 < rows <= left:
                    parts.seal(part, min(left, rows))
                left -= min(left, rows)


def _require_free(path: Path) -> None:
    if not folders.is_free(path):
        raise InputError(
            f"{path} already holds files, and a new record never overwrites any. "
            "Choose another path, or move the old one away."
        )
