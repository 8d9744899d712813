"""A file's rows, with their numbers and labels in memory and their text on disk."""

import copy
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import IO, Any, NamedTuple

import numpy as np

from reward_lens.errors import InputError

MOST_ROWS = 50_000_000
LONGEST_LABEL = 100
ROWS_AT_ONCE = 128


class Row(NamedTuple):
    place: str  # such as "run.csv line 12"
    cells: dict[str, Any]


class Table:
    """Each column is a list with a cell for each row. A long cell stands there as its hash.

    Args:
        new_spool: Gives an unnamed file of our own, for the whole rows.
    """

    def __init__(self, rows: Iterable[Row], new_spool: Callable[[], IO[bytes]]) -> None:
        self.new_spool, self._spool = new_spool, new_spool()
        self.columns: dict[str, list[Any]] = {}
        bounds = array("q", [0])
        for chunk in batched(rows, ROWS_AT_ONCE, strict=False):
            before = len(bounds) - 1
            if before + len(chunk) > MOST_ROWS:
                raise InputError(f"There are over {MOST_ROWS:,} rows. Import them in parts.")
            for row in chunk:
                bounds.append(bounds[-1] + self._spool.write(pickle.dumps(tuple(row))))
            for name in dict.fromkeys(chain.from_iterable(row.cells for row in chunk)):
                if name not in self.columns:
                    self.columns[name] = [None] * before
            for name, column in self.columns.items():
                column += _brief([row.cells.get(name) for row in chunk])
        self._starts, self.sizes = np.array(bounds[:-1]), np.diff(bounds)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Row:
        self._spool.seek(self._starts[index])
        return Row(*pickle.loads(self._spool.read(int(self.sizes[index]))))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: Sequence[int]) -> Table:
        other = copy.copy(self)
        other.columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        other._starts, other.sizes = self._starts[rows], self.sizes[rows]
        return other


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
        if len(cell) <= LONGEST_LABEL or len(cell := cell.strip()) <= LONGEST_LABEL:
            return cell
    elif not isinstance(cell, list | dict | bytes):
        return cell
    return hash(cell if isinstance(cell, str) else repr(cell)).to_bytes(8, signed=True)
