"""Append to a record so that every finished call survives the process being killed."""

import os
import shutil
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from reward_lens.errors import InputError
from reward_lens.record import folders, ledger, parts
from reward_lens.record.digest import row_digests
from reward_lens.record.redaction import redact_rollouts
from reward_lens.record.schema import LEDGER, SCHEMAS

PART_BYTES = 15 * 2**20


class _Tail:
    """A file that only grows, and that a failed write leaves as it was."""

    def __init__(self, path: Path, mode: str) -> None:
        self.file: Any = path.open(mode, buffering=0)
        self.size = 0

    def write(self, content: bytes | pa.Buffer) -> None:
        try:
            done = 0
            while done < len(content):
                done += self.file.write(memoryview(content)[done:])
        except BaseException:
            self.cut(self.size)
            raise
        self.size += done

    def cut(self, size: int) -> None:
        self.size = self.file.seek(self.file.truncate(size))


class _OpenPart(_Tail):
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        path.parent.mkdir(exist_ok=True)
        super().__init__(path.with_suffix(parts.OPEN), "xb")
        self.path, self.schema, self.rows = path, schema, 0

    def seal(self) -> None:
        """With no room for the Parquet file it stays a stream, which reads as well."""
        with self.file:
            os.fsync(self.file.fileno())
        with suppress(OSError):
            parts.seal(self.path, self.rows)


class Writer:
    """The only process that may append to the record at `path`.

    Args:
        path: The record's folder, which must be new or empty unless `resume` is set.
        resume: Continue the chain of the record that is already there.
        keep: On a resume, drop all but this many of its entries.
        spare: On a resume, first copy the ledger and the open parts to this folder.
    """

    def __init__(
        self, path: Path, resume: bool = False, keep: int | None = None, spare: Path | None = None
    ) -> None:
        self.path = path
        self._open: dict[str, _OpenPart] = {}
        if not resume:
            folders.require_free(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / ".lock", timeout=0, thread_local=False)
            self._lock.acquire()
            self._ledger = _Tail(path / LEDGER, "r+b" if resume else "xb")
        except Timeout, FileExistsError:
            raise InputError(f"{path} is in use. Give each run a path of its own.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write a record in {path}: {error.strerror}. Choose another path."
            ) from None
        self.head = ledger.GENESIS
        if spare:
            spare.mkdir(parents=True, exist_ok=True)
            for file in (path / LEDGER, *path.glob(f"*/*{parts.OPEN}")):
                shutil.copyfile(file, spare / "-".join(file.relative_to(path).parts))
        if resume:
            self._recover(keep)
        folders.stamp(path)

    def note(self, kind: str, step: int, **facts: Any) -> None:
        """Append a ledger entry."""
        head, line = ledger.link(self.head, {"kind": kind, "step": step, **facts})
        self._ledger.write(line)
        self.head = head

    def append(self, table: str, step: int, rows: pa.RecordBatch) -> None:
        """Store `rows`, less any credentials, then the ledger entry that covers them.

        If the disk refuses either, the record is left as it was.
        """
        if table == "rollouts":
            rows = redact_rollouts(rows)
        (digest,) = row_digests(rows, (0, rows.num_rows))
        part = self._part_for(table, rows.schema)
        before = part.size
        try:
            if not before:
                part.write(rows.schema.serialize())
            part.write(rows.serialize())
            self.note("rows", step, table=table, rows=rows.num_rows, sha256=digest)
        except OSError:
            part.cut(before)
            raise
        part.rows += rows.num_rows

    def sync(self) -> None:
        """Make what is written survive a power cut as well."""
        for tail in (*self._open.values(), self._ledger):
            os.fsync(tail.file.fileno())

    def close(self) -> None:
        try:
            self.sync()
            while self._open:
                self._open.popitem()[1].seal()
        finally:
            self._ledger.file.close()
            self._lock.release()

    def _part_for(self, table: str, schema: pa.Schema) -> _OpenPart:
        part = self._open.get(table)
        if part and (part.size > PART_BYTES or not part.schema.equals(schema)):
            self.sync()  # so that a power cut never leaves a sealed part without its entries
            self._open.pop(table).seal()
        if table not in self._open:
            number = len(parts.list_parts(self.path / table))
            self._open[table] = _OpenPart(self.path / table / f"{number:06d}", schema)
        return self._open[table]

    def _recover(self, keep: int | None) -> None:
        """Drop what a killed writer left half done, and seal its parts."""
        entries = ledger.read(self.path / LEDGER).entries[:keep]
        with (self.path / LEDGER).open("rb") as lines:
            self._ledger.cut(sum(map(len, islice(lines, len(entries)))))
        self.head = entries[-1].hash if entries else ledger.GENESIS
        covered: Counter[str] = Counter()
        for _, core in entries:
            if core["kind"] == "rows":
                covered[core["table"]] += core["rows"]
        for table in SCHEMAS:
            left = covered[table]
            for part in parts.list_parts(self.path / table):
                rows = left and parts.size_of(part).rows
                if part.with_suffix(parts.OPEN).exists() or not 0 < rows <= left:
                    parts.seal(part, min(left, rows))
                left -= min(left, rows)
