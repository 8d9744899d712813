"""Open a record, and read its tables whole, a part at a time, or by id."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.record import checkpoints, folders, history, ledger, tables, verification
from reward_lens.record.rollout import with_data_columns
from reward_lens.record.schema import LEDGER, SCHEMAS
from reward_lens.record.settings import Settings
from reward_lens.record.tables import Layout, Piece
from reward_lens.record.transition import completed
from reward_lens.record.verification import Verification
from reward_lens.wording.notes import say

_SYNCED = ("checkpoint", "weights", "end")  # all that comes before these has reached the disk


class Record:
    """A record as it stood when it was opened. Open it again to see later steps.

    Opening reads the ledger alone. Every part is checked as it is read, and reading fails if its
    rows differ from the ledger. `verify()` checks them all.

    Args:
        branch: 0 for the run as it went on. From 1, the branches that resumes abandoned.
    """

    def __init__(self, path: str | PathLike[str], branch: int = 0) -> None:
        self.path, self.branch = Path(path), branch
        manifest = folders.require_record(self.path)
        self._may_hold_secrets = manifest.get("first_version", manifest["version"]) == 1
        self._ledger = ledger.read(self.path / LEDGER)
        if branch and branch not in range(1, len(self._tips) + 1):
            raise InputError(
                f"There is no branch {branch!r}: the record at {self.path} has {len(self._tips)} "
                "abandoned branch(es), numbered from 1."
            )

    def __repr__(self) -> str:
        return f"Record({str(self.path)!r}, head={self.head})"

    @property
    def head(self) -> str:
        """The chain's last hash, as hex."""
        return self._ledger.head

    @property
    def entries(self) -> list[ledger.Entry]:
        """Every ledger entry, abandoned branches included."""
        return self._ledger.entries

    @property
    def has_ended(self) -> bool:
        return bool(self.entries) and self.entries[-1].core["kind"] == "end"

    @cached_property
    def lineage(self) -> list[int]:
        """The places in `entries` of this branch's own, up to any tear."""
        tip = self._tips[self.branch - 1] if self.branch else self.intact_entries - 1
        return ledger.lineage(self.entries, tip)

    def has_changed(self) -> bool:
        """Whether a writer has touched the ledger since this was opened."""
        return (self.path / LEDGER).stat().st_size != self._ledger.file_size

    def continues(self, earlier: Record) -> bool:
        """False if the run has since gone back to a checkpoint."""
        own, old = ([r.entries[place].hash for place in r.lineage] for r in (self, earlier))
        return own[: len(old)] == old

    def between(self, first: float, stop: float) -> Record:
        """The rollouts of steps `first` up to `stop`, their updates and metrics, and no probes."""

        def is_kept(core: dict[str, Any]) -> bool:
            if core["kind"] != "rows":
                return core["step"] < stop
            sampled = core["step"] - (core["table"] != "rollouts")
            return core["table"] != "probes" and first <= sampled < stop

        part = Record(self.path, self.branch)
        part.lineage = [place for place in self.lineage if is_kept(self.entries[place].core)]
        return part

    def events(self, kind: str) -> list[dict[str, Any]]:
        """The cores of this branch's entries of one kind."""
        return [core for core in self._cores if core["kind"] == kind]

    def entries_of(self, table: str) -> list[ledger.Entry]:
        """This branch's entries that cover a table's rows, in the rows' order."""
        own = (self.entries[place] for place in self.lineage)
        return [entry for entry in own if entry.core.get("table") == table]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The trainer's settings in its own terms, as of the latest start."""
        starts = self.events("start")
        return starts[-1]["config"] if starts else {}

    @cached_property
    def settings(self) -> dict[int, Settings]:
        """The settings that held from each step on."""
        starts = {core["step"]: Settings.of(core["config"]) for core in self.events("start")}
        return starts or {0: Settings()}

    @cached_property
    def gaps(self) -> list[history.Gap]:
        return history.gaps(self._cores)

    @property
    def is_control(self) -> bool:
        """Whether it holds an environment's transitions, and not a language model's rollouts."""
        return "observation_space" in self.config

    @cached_property
    def rollouts(self) -> pa.Table:
        """All the rollouts in memory, without any credentials that their writer let through."""
        return with_data_columns(
            _joined(list(map(Piece.read, self.pieces("rollouts"))), "rollouts")
        )

    @cached_property
    def transitions(self) -> pa.Table:
        """A control run's transitions, each with its episode and its next observation."""
        return completed(self.table("transitions"))

    @cached_property
    def updates(self) -> pa.Table:
        return self.table("updates")

    @cached_property
    def probes(self) -> pa.Table:
        return self.table("probes")

    @cached_property
    def metrics(self) -> pa.Table:
        """Entropy, KL and evaluation metrics, a value to a row."""
        return self.table("metrics")

    def table(self, name: str) -> pa.Table:
        """This branch's rows of one table, as stored."""
        return _joined([piece._replace(redacts=False).read() for piece in self.pieces(name)], name)

    def stream(self) -> Iterator[pa.Table]:
        """`rollouts`, a part at a time."""
        for piece in self.pieces("rollouts"):
            if piece.wanted_rows:
                yield with_data_columns(piece.read())

    def fetch(self, ids: Sequence[int] | np.ndarray) -> pa.Table:
        """The rollouts with these ids, in this order. Only the parts that hold them are read."""
        ids = np.asarray(ids).ravel()
        if len(ids) and ids.dtype.kind not in "iu":
            raise InputError("fetch takes whole numbers, the rollouts' ids.")
        read = map(Piece.read, self.pieces_with(ids))
        rows = _joined([r.filter(np.isin(r["id"].to_numpy(), ids)) for r in read], "rollouts")
        return with_data_columns(rows.take(np.searchsorted(rows["id"].to_numpy(), ids)))

    def pieces_with(self, ids: np.ndarray) -> list[Piece]:
        """The parts that hold these rollouts, each wanting only the entries that do."""
        places, firsts, counts = self.numbering("rollouts")
        entry = np.searchsorted(firsts, ids, "right") - 1
        is_known = (entry >= 0) & (ids < np.append(firsts + counts, 0)[entry])
        if not is_known.all():
            raise InputError(f"The record at {self.path} has no rollout {ids[~is_known][0]}.")
        return self.pieces_under(set(places[entry].tolist()))

    def pieces_under(self, places: set[int]) -> list[Piece]:
        """The parts that hold the rollouts of these entries, each wanting only those."""
        pieces = (piece.wanting(places) for piece in self.pieces("rollouts"))
        return [piece for piece in pieces if piece.wanted_rows]

    def numbering(self, table: str) -> np.ndarray:
        """For each entry that covers the table: its place, its first row's number, and its rows.

        Rows that were lost in a gap keep their numbers.
        """
        found, number = [], 0
        for place, core in zip(self.lineage, self._cores, strict=True):
            number += core.get("numbered", 0)
            if core.get("table") == table:
                found.append((place, number, core["rows"]))
                number += core["rows"]
        return np.array(found, np.int64).reshape(-1, 3).T

    def pieces(self, table: str) -> list[Piece]:
        """The table's parts up to any tear, each wanting the rows of this branch."""
        self.require_whole()
        own, intact = set(self.lineage), self.intact_entries
        cut = (
            piece._replace(claims=tuple(c for c in piece.claims if c.place < intact))
            for piece in self._layouts[table].pieces
        )
        redacts = table == "rollouts" and self._may_hold_secrets
        return [piece.wanting(own)._replace(redacts=redacts) for piece in cut if piece.claims]

    def require_whole(self) -> None:
        """Refuse what the ledger and the files' sizes show to be damage, and not a tear."""
        is_short = any(claim.place < self.intact_entries for claim in self._missing)
        if self._ledger.problem or is_short or (self._surplus and not self.is_torn):
            raise tables.refusal(self.path, self.problems)

    @cached_property
    def intact_entries(self) -> int:
        """How many entries come before a tear.

        A power cut can tear the open parts since the last checkpoint. Other damage is an error.
        """
        if self.has_ended:
            return len(self.entries)
        lasts = (piece for layout in self._layouts.values() for piece in layout.pieces[-1:])
        lost = [*self._missing, *(c for piece in lasts if piece.is_open for c in piece.altered())]
        first = min((claim.place for claim in lost), default=len(self.entries))
        was_synced = any(core["kind"] in _SYNCED for _, core in self.entries[first:])
        return len(self.entries) if was_synced else first

    @property
    def is_torn(self) -> bool:
        if self.intact_entries < len(self.entries):
            return True
        # The ledger itself may be what lost its tail.
        return bool(self._surplus) and not self.has_ended and any(self.path.glob("*/*.arrows"))

    def verify(
        self, head: str | None = None, checkpoint: str | PathLike[str] | None = None
    ) -> Verification:
        """Read the record from disk again and check it.

        Args:
            head: A head logged during or after the run. It exposes a cut-off tail or a rewrite,
                which the chain alone cannot.
            checkpoint: A checkpoint folder, whose saved head and weights are checked too.
        """
        record = Record(self.path)
        problems, notes = list(record.problems), []
        if head is not None:
            head = head.strip().lower()
            problems += verification.check_head(record.entries, head)
            if not problems and head != record.head:
                notes.append(say("past_head"))
        if checkpoint is not None:
            differences, limits = checkpoints.check(self.path, record.entries, Path(checkpoint))
            problems, notes = problems + differences, notes + limits
        notes += record.superseded if record.problems else record.notes
        return Verification(
            ok=not problems,
            head=record.head,
            entries=len(record.entries),
            problems=tuple(problems),
            notes=tuple(notes),
        )

    @cached_property
    def problems(self) -> list[str]:
        """Every way in which the record differs from its ledger. It reads all the parts."""
        if self._ledger.problem:
            return [self._ledger.problem]
        return verification.check_tables(self._layouts) or self._surplus

    @cached_property
    def superseded(self) -> list[str]:
        """A note, if a later run was recorded in the same folder."""
        newer = folders.newer_than(self.path)
        return [say("superseded", newer=newer)] if newer else []

    @cached_property
    def notes(self) -> list[str]:
        """What a reader should know about the log: faults, resumes, gaps and outside changes."""
        notes, last = list(self.superseded), self._cores[-1]["step"] if self._cores else 0
        if self.branch:
            return [
                *notes,
                say("branch", number=self.branch, step=last),
                *history.notes(self._cores, self.updates),
            ]
        if self.is_torn:
            notes.append(say("torn", step=last))
        notes += history.notes(self._cores, self.updates)
        own = set(self.lineage)
        for number, tip in enumerate(self._tips, 1):
            places = set(ledger.lineage(self.entries, tip)) - own
            steps = [self.entries[place].core["step"] for place in places]
            code = "reread" if self.config.get("follows") else "abandoned"
            notes.append(say(code, number=number, first=min(steps), last=max(steps)))
        return notes if self.has_ended else [*notes, say("unfinished")]

    @cached_property
    def _cores(self) -> list[dict[str, Any]]:
        return [self.entries[place].core for place in self.lineage]

    @cached_property
    def _tips(self) -> list[int]:
        return ledger.abandoned_tips(self.entries[: self.intact_entries])

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        folder = self.path.absolute()
        return {name: tables.lay_out(folder / name, self.entries) for name in SCHEMAS}

    @property
    def _missing(self) -> list[tables.Claim]:
        return [claim for layout in self._layouts.values() for claim in layout.missing[:1]]

    @cached_property
    def _surplus(self) -> list[str]:
        layouts, step = self._layouts, self.entries[-1].core["step"] if self.entries else 0
        # Rows past our copy of the ledger are expected if a writer has since extended it.
        if self._ledger.problem or self.has_changed():
            return []
        extra = {table: layout.surplus for table, layout in layouts.items() if layout.surplus}
        return [say("surplus", table=table, count=n, step=step) for table, n in extra.items()]


RecordLike = Record | str | PathLike[str]


def open_record(path: RecordLike, branch: int | None = None) -> Record:
    """Open the record at `path`, or the newest one in a run's folder. An open record is kept.

    Args:
        branch: The number of a branch that a resume abandoned, as the record's notes give it.
    """
    if isinstance(path, Record):
        return path if branch is None else Record(path.path, branch)
    if not isinstance(path, str | PathLike):
        raise InputError(
            f"Expected a record or its path, not a {type(path).__name__}. "
            "From a callback, pass audit.record."
        )
    return Record(folders.newest_at(Path(path)), branch or 0)


def _joined(parts: list[pa.Table], table: str) -> pa.Table:
    held = [part for part in parts if part.num_rows]
    return (
        pa.concat_tables(held, promote_options="permissive")
        if held
        else SCHEMAS[table].empty_table()
    )
