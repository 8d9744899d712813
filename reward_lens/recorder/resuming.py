"""Find where a run goes on in its record. The work does not grow with the record's text."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow.compute as pc

from reward_lens.record import Record, folders
from reward_lens.record.ledger import Entry
from reward_lens.record.schema import SCHEMAS


class Point(NamedTuple):
    record: Record
    entry: Entry


def at_checkpoint(places: Sequence[Path], step: int | None, weights: str) -> Point | None:
    """The first record that saved these weights at this step, and its last entry that says so."""
    for record in map(Record, filter(folders.manifest_of, places)):
        for entry in reversed(record.entries):
            at = entry.core["step"] if step is None else step
            if entry.core == {"kind": "weights", "step": at, "weights": weights}:
                return Point(record, entry)
    return None


def before_step(path: Path, step: int) -> Point | None:
    """The last entry before any of this step. None if there is no record to go on from."""
    if not folders.manifest_of(path):
        return None
    record = Record(path)
    record.require_whole()
    own = [record.entries[place] for place in record.lineage]
    earlier = [entry for entry in own if entry.core["step"] < step] or own[:1]
    return Point(record, earlier[-1]) if earlier else None


def check_tail(record: Record) -> None:
    """Check the ledger and each table's last part. `verify` checks the rest."""
    for table in SCHEMAS:
        for piece in record.pieces(table)[-1:]:
            piece._replace(redacts=False).read()


def counters(record: Record) -> tuple[int, int, int]:
    """The next numbers of a row, a group and a batch."""
    table, columns = (
        ("transitions", ["batch"]) if record.is_control else ("rollouts", ["group", "batch"])
    )
    rows = sum(gap["numbered"] for gap in record.events("gap"))
    following = {"group": 0, "batch": 0}
    for piece in record.pieces(table):
        stored = piece.peek(columns).drop_null()
        rows += stored.num_rows
        if stored.num_rows:
            following |= {name: pc.max(stored[name]).as_py() + 1 for name in columns}
    return rows, following["group"], following["batch"]
