"""What every result shares: `to_dict()`, and a plain-text form for terminals and notebooks."""

import html
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from reward_lens.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

WIDTH = 100
# Control characters and bidirectional overrides, with which a completion could redraw a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Foremost(str):
    """A note that changes the meaning of a whole result, and so comes before it."""


class Result:
    """Base of the frozen dataclasses that analyses return. Subclasses define `__str__`."""

    _sentences: ClassVar[tuple[str, ...]] = ()  # properties that `to_dict` gives beside the fields

    def __post_init__(self) -> None:
        if notes := vars(self).get("notes"):
            vars(self)["notes"] = tuple(sorted(notes, key=lambda n: not isinstance(n, Foremost)))

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON-ready values, with None for a number that is not finite."""
        sentences = {name: plain(getattr(self, name)) for name in self._sentences}
        return {name: plain(value) for name, value in _public_fields(self)} | sentences

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@dataclass(frozen=True, repr=False)
class PerFeature[T](Result, Mapping[str, T]):
    """A result that is also a mapping from feature name to that feature's part."""

    features: Mapping[str, T]
    notes: tuple[str, ...]

    def __getitem__(self, name: str) -> T:
        if name not in self.features:
            raise KeyError(f"No feature {name!r}. This result has: {', '.join(self.features)}.")
        return self.features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.features)

    def __len__(self) -> int:
        return len(self.features)


def arrow_table(rows: Iterable[Mapping[str, Any]], blank: Mapping[str, Any] = {}) -> pa.Table:
    """For `to_table()`. An estimate gets columns that end in `_stderr`, `_low` and `_high`.

    Args:
        blank: A row that names the columns, for a table that may be empty.
    """
    import pyarrow as pa  # a saved policy needs NumPy alone

    named, *flat = (
        dict(p for item in row.items() for p in _cells(*item)) for row in (blank, *rows)
    )
    names = dict.fromkeys(name for row in (named, *flat) for name in row)
    return pa.table({name: [row.get(name) for row in flat] for name in names})


def _cells(name: str, value: Any) -> list[tuple[str, Any]]:
    if not hasattr(value, "stderr"):
        return [(name, value)]
    ends = [(f"{name}_{end}", getattr(value, end)) for end in ("stderr", "low", "high")]
    return [(name, value.value), *ends]


def _public_fields(value: Any) -> Iterator[tuple[str, Any]]:
    return ((f.name, getattr(value, f.name)) for f in fields(value) if not f.name.startswith("_"))


def plain(value: Any) -> Any:
    """Convert results, arrays and containers to values that JSON can hold."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Result):
        return value.to_dict()
    if is_dataclass(value):
        return {name: plain(item) for name, item in _public_fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [plain(item) for item in value]
    return str(value)


def printable(text: object) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Lay out rows as aligned plain text."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def bullets(items: Iterable[object], marker: str = "- ") -> str:
    """Wrap sentences into a plain-text list."""
    return "\n".join(
        textwrap.fill(
            printable(item), WIDTH, initial_indent=marker, subsequent_indent=" " * len(marker)
        )
        for item in items
    )


def sections(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def noted(notes: Sequence[str], *parts: str) -> str:
    """The parts of a result, with its notes around them."""
    first = [note for note in notes if isinstance(note, Foremost)]
    return sections(bullets(first, ""), *parts, bullets(n for n in notes if n not in first))


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Use one of: {', '.join(map(repr, choices))}.")
