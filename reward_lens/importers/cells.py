"""Turn a column's cells into numbers or text, or say which cell cannot be read and why."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.importers.table import Row, Table, are_numbers
from reward_lens.record.credentials import REDACTED, names_a_credential
from reward_lens.record.redaction import redact
from reward_lens.recorder.language.messages import is_chat

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(
    ("", "na", "n/a", "#n/a", "nan", "none", "null"), math.nan
)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def numbers(rows: Table, name: str) -> np.ndarray:
    """NaN where a cell is empty. A decimal comma is read only if the column shows it to be one."""
    cells = rows.columns[name]
    if are_numbers(cells):
        with suppress(OverflowError):
            return np.array(cells, np.float64)
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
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
    found = ["" if cell is None else str(cell).strip() for cell in cells]
    if "" in found:
        raise InputError(
            f"{rows[found.index('')].place}: {name!r} is empty, so the row has no group. "
            "Fill it in, or delete the row."
        )
    return found


def messages(cell: Any) -> list[dict[str, Any]] | None:
    """The chat messages in a cell, held as a list or as JSON text. None for plain text."""
    if isinstance(cell, str) and cell.startswith("[") and '"role"' in cell:
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    cell = [cell] if isinstance(cell, dict) else cell
    return cell if is_chat(cell) else None
