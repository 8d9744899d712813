"""A file's rows, with their numbers and labels in memory and their text on disk."""

import copy
import pickle
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, compress
from os import SEEK_END
from typing import IO, Any, NamedTuple
from unicodedata import normalize
from zlib import crc32

import numpy as np

from reward_lens.errors import InputError

MOST_ROWS = 50_000_000
LONGEST_LABEL = 100
ROWS_AT_ONCE = 128


class Row(NamedTuple):
    place: str  # such as "run.csv line 12"
    cells: dict[str, Any]

    @property
    def file(self) -> str:
        return re.sub(r" (line|row|item) \d+(, rollout \d+)*$", "", self.place)


class Table:
    """Each column is a list with a cell for each row. A long cell stands there as its hash.

    Args:
        spool: An unnamed file of our own, to which the whole rows are added.

    Attributes:
        sizes, checksums: Of each whole row.
    """

    def __init__(self, rows: Iterable[Row], spool: IO[bytes]) -> None:
        self._spool = spool
        self.columns: dict[str, list[Any]] = {}
        bounds, checksums = array("q", [spool.seek(0, SEEK_END)]), array("q")
        for chunk in batched(rows, ROWS_AT_ONCE, strict=False):
            before = len(checksums)
            _require_within_limit(before + len(chunk))
            for row in chunk:
                stored = pickle.dumps(tuple(row))
                checksums.append(crc32(stored))
                bounds.append(bounds[-1] + spool.write(stored))
            for name in dict.fromkeys(chain.from_iterable(row.cells for row in chunk)):
                if name not in self.columns:
                    self.columns[name] = [None] * before
            for name, column in self.columns.items():
                column += _brief([row.cells.get(name) for row in chunk])
        self._starts, self.sizes = np.array(bounds[:-1], np.int64), np.diff(bounds)
        self.checksums = np.array(checksums, np.uint32)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Row:
        self._spool.seek(int(self._starts[index]))
        return Row(*pickle.loads(self._spool.read(int(self.sizes[index]))))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: np.ndarray) -> Table:
        """The rows where a mask is true."""
        if rows.all():
            return self
        other, flags = copy.copy(self), rows.tolist()
        other.columns = {name: list(compress(cells, flags)) for name, cells in self.columns.items()}
        other._starts, other.sizes = self._starts[rows], self.sizes[rows]
        other.checksums = self.checksums[rows]
        return other

    def without(self, part: Table) -> Table:
        return self.take(~np.isin(self._starts, part._starts))

    @staticmethod
    def joined(tables: Sequence[Table]) -> Table:
        """Tables that share a spool, end to end."""
        _require_within_limit(sum(map(len, tables)))
        whole = copy.copy(tables[0])
        whole.columns = {
            name: list(chain.from_iterable(t.columns.get(name) or [None] * len(t) for t in tables))
            for name in dict.fromkeys(chain.from_iterable(table.columns for table in tables))
        }
        for name in ("_starts", "sizes", "checksums"):
            setattr(whole, name, np.concatenate([getattr(table, name) for table in tables]))
        return whole


def _require_within_limit(rows: int) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"There are over {MOST_ROWS:,} rows. Import them in parts.")


def are_numbers(cells: list[Any]) -> bool:
    return set(map(type, cells)) <= {float, int, bool, type(None)}


def _brief(cells: list[Any]) -> list[Any]:
    if are_numbers(cells):
        return cells
    shared: dict[str | bytes, str | bytes] = {}  # so that equal labels are one object
    return [
        shared.setdefault(c, c) if isinstance(c, str | bytes) else c for c in map(_hashed, cells)
    ]


def _hashed(cell: Any) -> Any:
    if isinstance(cell, str):
        cell = _respelled(cell)
        if len(cell) <= LONGEST_LABEL:
            return cell
    elif not isinstance(cell, list | dict | bytes):
        return cell
    return hash(cell if isinstance(cell, str) else _respelled(repr(cell))).to_bytes(8, signed=True)


def _respelled(text: str) -> str:
    """So that labels which look alike are equal."""
    return (text if text.isascii() else normalize("NFC", text).replace("\xa0", " ")).strip()
