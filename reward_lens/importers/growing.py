"""Read files that another process is writing, and keep up with what they hold."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import SEEK_END
from pathlib import Path
from typing import IO
from zlib import crc32

from reward_lens.errors import InputError
from reward_lens.importers.files import CSV, UnfinishedError
from reward_lens.importers.places import find_files
from reward_lens.importers.reading import Reading
from reward_lens.importers.table import Row, Table


@dataclass
class Growing:
    """One file, as it was last read.

    Attributes:
        state: What the system said of it, which differs after any write.
        quiet: For how many seconds it was seen not to change. The writer's clock may differ.
        cut: Whether it stops short.
    """

    path: Path
    state: tuple[int, ...] = ()
    quiet: float = 0.0
    cut: bool = False
    parts: list[Table] = field(default_factory=list)
    _changed = 0.0
    _rows = _size = _checksum = 0

    def refresh(self, reading: Reading, spool: IO[bytes], is_last: bool) -> None:
        now = self.path.stat()
        # Half a row of CSV can look like a whole one.
        is_early = self.path.suffix.lower() in CSV and not is_last and not self._ends_a_line()
        if (state := (now.st_size, now.st_mtime_ns, now.st_ino, is_early)) == self.state:
            self.quiet = time.monotonic() - self._changed
            return
        self.state, self._changed, self.quiet, self.cut = state, time.monotonic(), 0.0, False
        if is_early:
            self.cut = True
            return
        if self.path.suffix != ".jsonl" or self._checksum_of(self._size) != self._checksum:
            self.parts, self._rows = [], 0  # it was written anew, and not added to
        self._size, self._checksum = now.st_size, self._checksum_of(now.st_size)
        try:
            self.parts.append(Table(reading.rollouts(self.path, self._new_rows(reading)), spool))
        except InputError:
            if self.path.stat().st_mtime_ns == now.st_mtime_ns:
                raise
            self.parts, self._rows = [], 0  # we may have read half of each of two versions
        self.cut |= not self._rows

    def _new_rows(self, reading: Reading) -> Iterator[Row]:
        try:
            for row in reading.rows(self.path, self._rows):
                self._rows += 1
                yield row
        except UnfinishedError:
            self.cut = True

    def _ends_a_line(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, SEEK_END) - 1, 0))
            return file.read(1) == b"\n"

    def _checksum_of(self, size: int) -> int:
        checksum = 0
        with self.path.open("rb") as file:
            while size and (chunk := file.read(min(size, 2**20))):
                checksum, size = crc32(chunk, checksum), size - len(chunk)
        return checksum


def refreshed(
    source: Path, known: list[Growing], reading: Reading, spool: IO[bytes], is_last: bool
) -> list[Growing]:
    """The source's files as they are now. One may vanish at any moment."""
    by_path, files = {file.path: file for file in known}, []
    for path in find_files(source):
        file = by_path.get(path) or Growing(path)
        try:
            file.refresh(reading, spool, is_last)
        except FileNotFoundError:
            continue
        files.append(file)
    return files
