"""Take credentials out of text and of rollouts.

Hyperscan reads all the text for hints, at gigabytes a second. Only where it finds one does Python
look closely.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import hyperscan
import numpy as np
import pyarrow as pa

from reward_lens.record import credentials
from reward_lens.record.credentials import KINDS, REDACTED

_JSON = ("prompt_messages", "messages", "data")
_TEXT = ("prompt", "text", *_JSON)
# Token ids would spell out what was taken from these columns.
_SPELLED = {"prompt_token_ids": ("prompt", "prompt_messages"), "token_ids": ("text", "messages")}
_KEY = len(KINDS)
NEAR = 100  # bytes
MOST_TRACED = 64  # of a row's secrets are also sought where nothing marks them


def redact(text: str) -> str:
    scanner = _scanner(credentials.from_environment())
    return _without(scanner.traced(scanner.secrets(text)), text, scanner)


def redact_rollouts(
    rows: pa.RecordBatch, spelled: Mapping[str, Sequence[str]] | None = None
) -> pa.RecordBatch:
    """The rows without credentials. One that is found in a cell is taken from its whole row.

    Args:
        spelled: For a column of token ids, the text that each row's ids decode to.
    """
    scanner = _scanner(credentials.from_environment())
    texts = {name: rows[name] for name in _TEXT if name in rows.schema.names}
    texts |= {name: pa.array(cells, pa.string()) for name, cells in (spelled or {}).items()}
    suspects = {row for name in texts for row in scanner.suspects(texts[name], name in _JSON)}
    changes: dict[str, dict[int, Any]] = {}
    for row in suspects:
        cells = {name: cell for name in texts if (cell := texts[name][row].as_py())}
        changed = _changed_cells(cells, scanner)
        for name, sources in _SPELLED.items():
            if changed.keys() & {name, *sources}:
                changed[name] = (ids := rows[name][row].as_py()) and [-1] * len(ids)
        for name, cell in changed.items():
            changes.setdefault(name, {})[row] = cell
    for name, by_row in changes.items():
        column = [by_row.get(row, cell) for row, cell in enumerate(rows[name].to_pylist())]
        index = rows.schema.get_field_index(name)
        rows = rows.set_column(index, rows.field(index), pa.array(column, rows[name].type))
    return rows


def redact_table(rows: pa.Table) -> pa.Table:
    return pa.Table.from_batches(map(redact_rollouts, rows.to_batches(4096)), rows.schema)


class _Scanner:
    def __init__(self, known: frozenset[str]) -> None:
        self.known = known
        # In a JSON cell a value is escaped, so its longest plain stretch is the hint.
        stretches = (max(re.findall(r"[ !#-\[\]-~]+", s) or [s], key=len)[:64] for s in known)
        hints = [*(kind.hint for kind in KINDS), credentials.KEY_HINT, *map(re.escape, stretches)]
        self._database = hyperscan.Database()
        self._database.compile([hint.encode(errors="replace") for hint in hints], range(len(hints)))

    def suspects(self, column: pa.Array, is_json: bool) -> list[int]:
        """The rows that may hold a credential."""
        if column.null_count == len(column):
            return []
        _, offsets, text = column.buffers()
        bounds = np.frombuffer(offsets, "<i4", len(column) + 1, 4 * column.offset)
        own = memoryview(text)[bounds[0] : bounds[-1]]
        starts, suspects, seen = bounds - bounds[0], set[int](), set[tuple[int, ...]]()
        for hint, end in self._scan(own):
            row = int(starts.searchsorted(end)) - 1
            # A long value gives a hit at nearly every byte, and one look serves for its neighbours.
            if row not in suspects and (place := (hint, row, end // 32)) not in seen:
                seen.add(place)
                around = own[max(end - NEAR, starts[row]) : min(end + NEAR, starts[row + 1])]
                if is_json or _holds_up(hint, around):
                    suspects.add(row)
        return sorted(suspects)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        hinted = {hint for hint, _ in self._scan(text.encode(errors="replace")) if hint < _KEY}
        for kind in (KINDS[hint] for hint in hinted):
            yield from (m.span(1) for m in kind.pattern.finditer(text) if kind.accepts(m[1]))

    def secrets(self, value: Any) -> Iterator[str]:
        """Every credential in a text, or in any part of a JSON value."""
        if isinstance(value, str):
            yield from (value[start:stop] for start, stop in self.spans(value))
            yield from (secret for secret in self.known if secret in value)
        elif isinstance(value, list):
            for item in value:
                yield from self.secrets(item)
        elif isinstance(value, dict):
            for name, item in value.items():
                yield from [str(item)] if _is_named(name, item) else self.secrets(item)

    def traced(self, found: Iterable[str]) -> list[str]:
        distinct = list(filter(credentials.is_distinctive, dict.fromkeys(found)))
        return [*self.known, *distinct[:MOST_TRACED]]

    def _scan(self, text: Any) -> list[tuple[int, int]]:
        """Each hint that is found, and where it ends."""
        hits: list[tuple[int, int]] = []
        if text:
            scratch = hyperscan.Scratch(self._database)  # threads cannot share one
            self._database.scan(
                text, lambda hint, _, end, *__: hits.append((hint, end)), scratch=scratch
            )
        return hits


_scanner = lru_cache(1)(_Scanner)


def _holds_up(hint: int, around: memoryview) -> bool:
    """Whether a hint in plain text is worth reading its whole row for."""
    if hint >= _KEY or not KINDS[hint].is_brief:
        return hint != _KEY
    return bool(KINDS[hint].pattern.search(str(around, errors="ignore")))


def _changed_cells(cells: dict[str, str], scanner: _Scanner) -> dict[str, Any]:
    values = {name: json.loads(cell) if name in _JSON else cell for name, cell in cells.items()}
    if not (secrets := list(scanner.secrets(list(values.values())))):
        return {}
    traced = scanner.traced(secrets)
    safe = {name: _without(traced, value, scanner) for name, value in values.items()}
    return {
        name: json.dumps(value) if name in _JSON else value
        for name, value in safe.items()
        if value != values[name]
    }


def _without(secrets: list[str], value: Any, scanner: _Scanner) -> Any:
    if isinstance(value, list):
        return [_without(secrets, item, scanner) for item in value]
    if isinstance(value, dict):
        return {
            name: REDACTED if _is_named(name, item) else _without(secrets, item, scanner)
            for name, item in value.items()
        }
    if not isinstance(value, str):
        return value
    spans = list(scanner.spans(value))
    for secret in secrets:
        spans += (match.span() for match in re.finditer(re.escape(secret), value))
    pieces, done = [], 0
    for start, stop in sorted(spans):
        if start >= done:
            pieces += [value[done:start], REDACTED]
        done = max(done, stop)
    return "".join([*pieces, value[done:]])


def _is_named(name: str, value: Any) -> bool:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(_is_named(name, item) for item in items)
    return isinstance(value, str | int) and credentials.names_a_credential(name, str(value))
