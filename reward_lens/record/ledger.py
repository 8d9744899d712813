"""The hash chain, h_t = SHA-256(h_(t−1) ‖ canonical core_t), stored as one JSON line an entry."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import rfc8785

from reward_lens.wording.notes import say

GENESIS = "0" * 64
LONGEST_LINE = 2**26
_LINE = b'{"hash":"%s","core":%s}\n'
_CORE = slice(82, -2)


class Entry(NamedTuple):
    hash: str
    core: dict[str, Any]


class Ledger(NamedTuple):
    """The entries up to the first break in the chain, their size in bytes, and that break."""

    entries: list[Entry]
    size: int
    problem: str | None
    file_size: int = 0  # with any torn last line

    @property
    def head(self) -> str:
        return self.entries[-1].hash if self.entries else GENESIS


def link(head: str, core: dict[str, Any]) -> tuple[str, bytes]:
    """Chain `core` onto `head`, giving the new head and the line to append."""
    canonical = rfc8785.dumps(core)
    digest = _chain(head, canonical)
    return digest, _LINE % (digest.encode(), canonical)


def read(file: Path) -> Ledger:
    """Read and check a ledger. Text after the last newline is a torn write and is dropped."""
    if not file.exists():
        return Ledger([], 0, say("no_ledger", file=file.name))
    with file.open("rb") as lines:
        return _parse(iter(lambda: lines.readline(LONGEST_LINE), b""))


def _parse(lines: Iterable[bytes]) -> Ledger:
    entries: list[Entry] = []
    head, size = GENESIS, 0
    for line in lines:
        if not line.endswith(b"\n") and len(line) < LONGEST_LINE:
            return Ledger(entries, size, None, size + len(line))
        head = _chain(head, line[_CORE])
        core = _core(line) if line == _LINE % (head.encode(), line[_CORE]) else None
        if core is None:
            step = (_core(line) or (entries[-1].core if entries else {})).get("step", 0)
            return Ledger(entries, size, say("broken_chain", line=len(entries) + 1, step=step))
        entries.append(Entry(head, core))
        size += len(line)
    return Ledger(entries, size, None, size)


def lineage(entries: list[Entry], tip: int) -> list[int]:
    """The places of the entries that lead to the one at `tip`.

    A resumed run names the entry that it goes on from as its parent. What lies between the two is
    an abandoned branch.
    """
    parents, path = _parents(entries), []
    while tip >= 0:
        path.append(tip)
        tip = parents.get(tip, tip - 1)
    return path[::-1]


def abandoned_tips(entries: list[Entry]) -> list[int]:
    """The last place of each abandoned branch that holds any rows."""
    kept, tips = set(lineage(entries, len(entries) - 1)), []
    for start in sorted(_parents(entries), reverse=True):
        own = set(lineage(entries, start - 1)) - kept
        if any(entries[place].core["kind"] == "rows" for place in own):
            tips.append(start - 1)
            kept |= own
    return tips[::-1]


def _parents(entries: list[Entry]) -> dict[int, int]:
    named = {place: core["parent"] for place, (_, core) in enumerate(entries) if "parent" in core}
    places = {entry.hash: place for place, entry in enumerate(entries)} if named else {}
    return {place: places[parent] for place, parent in named.items() if parent in places}


def _chain(head: str, canonical: bytes) -> str:
    return hashlib.sha256(bytes.fromhex(head) + canonical).hexdigest()


def _core(line: bytes) -> dict[str, Any] | None:
    try:
        core = orjson.loads(line[_CORE])
    except orjson.JSONDecodeError:
        return None
    return core if isinstance(core, dict) and "kind" in core and "step" in core else None
