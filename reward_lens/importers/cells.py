"""Turn a column's cells into numbers or text, or say which cell cannot be read and why."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers.table import Row, Table, are_numbers
from reward_lens.record.credentials import REDACTED, names_a_credential
from reward_lens.record.redaction import redact

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(
    ("", "na", "n/a", "#n/a", "nan", "none", "null"), math.nan
)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. ])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")


def numbers(rows: Table, name: str) -> np.ndarray:
    """NaN where a cell is empty. A decimal comma is read only if the column shows it to be one."""
    cells = rows.columns[name]
    if are_numbers(cells):
        with suppress(OverflowError):
            return np.array(cells, np.float64)
    cells = [_ungrouped(cell) if isinstance(cell, str) else cell for cell in cells]
    texts = [cell for cell in cells if isinstance(cell, str)]
    decimal_comma = not any("." in text for text in texts) and any(
        _DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text) for text in texts
    )
    values = [_number(cell, decimal_comma) for cell in cells]
    if None in values:
        row = rows[values.index(None)]
        cell = _shown(row, name)
        problem = "is ambiguous" if _DECIMAL_COMMA.search(cell) else "is not a number"
        raise InputError(
            f"{row.place}: {cell} in column {name!r} {problem}. "
            "Write numbers like 1234.5, and leave a missing one empty."
        )
    return np.array(values)


def _ungrouped(text: str) -> str:
    """Without the marks between thousands, where a decimal mark shows that they are such."""
    grouped = _GROUPED.fullmatch(text)
    return text.replace(grouped[1], "") if grouped else text


def is_numeric(cells: list[Any]) -> bool:
    """Whether most of the cells that are filled spell a number, so that any other is a slip."""
    if are_numbers(cells):
        return True
    filled = (cell for cell in cells if cell is not None and str(cell).strip())
    spelled = [_number(cell, True) is not None for cell in islice(filled, 1000)]
    return 2 * sum(spelled) >= len(spelled)


def numeric(rows: Table, names: Iterable[str], like: str) -> dict[str, np.ndarray]:
    """Those of the columns that hold numbers, which may be text if those of `like` are."""
    is_text = all(isinstance(cell, str | None) for cell in rows.columns[like])

    def holds_numbers(cells: list[Any]) -> bool:
        if are_numbers(cells):
            return True
        has_some = is_text or any(isinstance(cell, int | float) for cell in cells)
        return has_some and all(_number(cell, False) is not None for cell in cells)

    return {name: numbers(rows, name) for name in names if holds_numbers(rows.columns[name])}


def _shown(row: Row, name: str) -> str:
    cell = repr(row.cells.get(name))
    return REDACTED if names_a_credential(name, cell) else redact(cell)[:40]


def _number(cell: Any, decimal_comma: bool) -> float | None:
    if isinstance(cell, str):
        cell = cell.strip().lower().replace("−", "-")
        cell = _WORDS.get(cell, cell.replace(",", ".") if decimal_comma else cell)
    with suppress(ValueError, OverflowError):
        if cell is None or isinstance(cell, str | int | float | Decimal):
            return math.nan if cell is None else float(cell)
    return None


def whole_numbers(rows: Table, name: str) -> np.ndarray:
    values = numbers(rows, name)
    (bad,) = np.nonzero(~((values >= 0) & (values < 2**53) & (values == np.floor(values))))
    if len(bad):
        row = rows[int(bad[0])]
        raise InputError(
            f"{row.place}: {name!r} is {_shown(row, name)}. It must be a whole number."
        )
    return values.astype(np.int64)


def labels(rows: Table, name: str) -> list[str]:
    """Cells that say which rows belong together, so none may be empty."""
    cells = rows.columns[name]
    spelled = {cell: _label(cell) for cell in set(cells)}
    found = [spelled[cell] for cell in cells]
    if "" in found:
        raise InputError(
            f"{rows[found.index('')].place}: {name!r} is empty, so the row has no group. "
            "Fill it in, or delete the row."
        )
    return found


def _label(cell: Any) -> str:
    if isinstance(cell, float):
        cell = None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
    return "" if cell is None else str(cell)


def listed_numbers(row: Row, name: str) -> np.ndarray:
    """A cell with a number for each token."""
    with suppress(ValueError, TypeError, OverflowError):
        if (values := np.array(row.cells.get(name), np.float64)).ndim == 1:
            return values
    raise InputError(f"{row.place}: {name!r} must be a list of numbers.")
