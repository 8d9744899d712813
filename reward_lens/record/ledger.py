"""The hash chain, h_t = SHA-256(h_(t−1) ‖ canonical core_t), stored as one JSON line an entry."""

import hashlib
from typing import Any, NamedTuple

import orjson
import rfc8785

GENESIS = "0" * 64
_LINE = b'{"hash":"%s","core":%s}\n'
_CORE = slice(82, -1)


class Entry(NamedTuple):
    hash: str
    core: dict[str, Any]


class Ledger(NamedTuple):
    """The entries up to the first break in the chain, their size in bytes, and that break."""

    entries: list[Entry]
    size: int
    problem: str | None

    @property
    def head(self) -> str:
        return self.entries[-1].hash if self.entries else GENESIS


def link(head: str, core: dict[str, Any]) -> tuple[str, bytes]:
    """Chain `core` onto `head`, giving the new head and the line to append."""
    canonical = rfc8785.dumps(core)
    digest = _chain(head, canonical)
    return digest, _LINE % (digest.encode(), canonical)


def parse(content: bytes) -> Ledger:
    """Read and check a ledger. Text after the last newline is a torn write and is dropped."""
    entries: list[Entry] = []
    head, size = GENESIS, 0
    for line in content.split(b"\n")[:-1]:
        head = _chain(head, line[_CORE])
        core = _core(line) if line + b"\n" == _LINE % (head.encode(), line[_CORE]) else None
        if core is None:
            step = (_core(line) or (entries[-1].core if entries else {})).get("step", 0)
            problem = (
                f"The ledger's chain breaks at line {len(entries) + 1}, at step {step}: "
                "an entry was edited, removed or moved."
            )
            return Ledger(entries, size, problem)
        entries.append(Entry(head, core))
        size += len(line) + 1
    return Ledger(entries, size, None)


def lineage(entries: list[Entry], tip: int | None = None) -> list[int]:
    """Positions of the entries that lead to `tip`, by default the last one.

    A resumed run names the entry of its checkpoint as its parent. What lies between the two is an
    abandoned branch.
    """
    saved = {entry.hash: i for i, entry in enumerate(entries) if entry.core["kind"] == "weights"}
    position = len(entries) - 1 if tip is None else tip
    path = []
    while position >= 0:
        path.append(position)
        position = saved.get(entries[position].core.get("parent", ""), position - 1)
    return path[::-1]


def _chain(head: str, canonical: bytes) -> str:
    return hashlib.sha256(bytes.fromhex(head) + canonical).hexdigest()


def _core(line: bytes) -> dict[str, Any] | None:
    try:
        core = orjson.loads(line[_CORE])
    except orjson.JSONDecodeError:
        return None
    return core if isinstance(core, dict) and "kind" in core and "step" in core else None
