"""Match a table's parts with the ledger's entries, and read each part only through its digests."""

from collections.abc import Container, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.errors import VerificationError
from reward_lens.record import parts
from reward_lens.record.digest import row_digests
from reward_lens.record.ledger import Entry
from reward_lens.record.redaction import redact_table
from reward_lens.wording.notes import say

UNREADABLE = (pa.ArrowException, OSError, ValueError, TypeError)


class Claim(NamedTuple):
    """What one entry says of some rows. `place` is the entry's own, in the ledger."""

    place: int
    step: int
    rows: int
    sha256: str
    is_wanted: bool = True


class Piece(NamedTuple):
    """One part with the claims on it. It is all that a worker on another machine needs."""

    path: Path
    claims: tuple[Claim, ...]
    text_bytes: int
    is_open: bool
    redacts: bool = False  # for rollouts whose writer may have let credentials through

    def wanting(self, places: Container[int]) -> Piece:
        claims = (claim._replace(is_wanted=claim.place in places) for claim in self.claims)
        return self._replace(claims=tuple(claims))

    @property
    def wanted_rows(self) -> int:
        return sum(claim.rows for claim in self.claims if claim.is_wanted)

    def read(self) -> pa.Table:
        """The wanted rows. It fails unless all that is claimed is as the ledger says."""
        rows, altered = self._check()
        if altered:
            table, record = self.path.parent, self.path.parents[1]
            raise refusal(record, [say("altered", table=table.name, step=altered[0].step)])
        return redact_table(self._wanted(rows)) if self.redacts else self._wanted(rows)

    def peek(self, columns: list[str]) -> pa.Table:
        """A few columns of the wanted rows, quickly and unchecked. No analysis may use this."""
        claimed = sum(claim.rows for claim in self.claims)
        return self._wanted(parts.read_part(self.path, columns).rows.slice(0, claimed))

    def altered(self) -> list[Claim]:
        return self._check()[1]

    def _check(self) -> tuple[pa.Table, list[Claim]]:
        try:
            ends = list(accumulate((claim.rows for claim in self.claims), initial=0))
            rows = parts.read_part(self.path).rows.slice(0, ends[-1]).combine_chunks()
            (batch,) = rows.to_batches()
            digests = row_digests(batch, [min(end, batch.num_rows) for end in ends])
            pairs = zip(self.claims, digests, strict=True)
            return rows, [claim for claim, digest in pairs if digest != claim.sha256]
        except MemoryError:  # Arrow's own kind would otherwise pass for damage
            raise
        except UNREADABLE:
            return pa.table({}), list(self.claims)

    def _wanted(self, rows: pa.Table) -> pa.Table:
        *_, counts, _, flags = zip(*self.claims, strict=True)
        return rows if all(flags) else rows.filter(np.repeat(flags, counts))


class Layout(NamedTuple):
    """A table as its files' sizes show it, before any row is checked."""

    pieces: list[Piece]
    missing: list[Claim]  # those that no part has rows for
    surplus: int  # rows that no entry claims


def lay_out(folder: Path, entries: Sequence[Entry]) -> Layout:
    claims = [
        Claim(place, core["step"], core["rows"], core["sha256"])
        for place, (_, core) in enumerate(entries)
        if core.get("table") == folder.name
    ]
    pieces, done, surplus = [], 0, 0
    for path in parts.list_parts(folder):
        try:
            size = parts.size_of(path)
        except MemoryError:
            raise
        except UNREADABLE:
            break
        stop, covered = done, 0
        while stop < len(claims) and covered < size.rows:
            covered += claims[stop].rows
            stop += 1
        if stop > done:
            pieces.append(Piece(path, tuple(claims[done:stop]), size.text_bytes, size.is_open))
        done, surplus = stop, surplus + max(0, size.rows - covered - size.last_batch)
    return Layout(pieces, claims[done:], surplus)


def refusal(record: Path, problems: Sequence[str]) -> VerificationError:
    return VerificationError(
        f"The record at {record} does not verify. {' '.join(problems)} "
        "Restore it from a copy. To train on without it, move it away."
    )
