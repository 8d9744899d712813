"""Open a record and read its tables."""

from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError, VerificationError
from reward_lens.record import checkpoints, folders, ledger, verification
from reward_lens.record.redaction import redact_table
from reward_lens.record.rollout import with_data_columns
from reward_lens.record.schema import LEDGER, MANIFEST, SCHEMAS, VERSION
from reward_lens.record.transition import completed
from reward_lens.record.verification import Checked, Verification
from reward_lens.result import Foremost

MOST_BYTES = 16 * 2**30  # on disk


class Record:
    """A record as it stood when it was opened. Open it again to see later steps.

    Its tables hold the live branch only, and reading one fails if any stored row differs from the
    ledger. `verify()` says what differs.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        _check_manifest(self.path)
        _require_within_limit(self.path)
        content = (self.path / LEDGER).read_bytes() if (self.path / LEDGER).exists() else None
        missing = ledger.Ledger([], 0, f"The ledger, {LEDGER}, is missing.")
        self._ledger = missing if content is None else ledger.parse(content)
        self.ledger_size = len(content or b"")
        self._live = ledger.lineage(self.entries)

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

    def events(self, kind: str) -> list[dict[str, Any]]:
        """The cores of the live branch's entries of one kind."""
        cores = (self.entries[position].core for position in self._live)
        return [core for core in cores if core["kind"] == kind]

    def entries_of(self, table: str) -> list[ledger.Entry]:
        """The live branch's entries that cover a table's rows, in the rows' order."""
        live = (self.entries[position] for position in self._live)
        return [entry for entry in live if entry.core.get("table") == table]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The trainer's settings, as of the latest start."""
        starts = self.events("start")
        return starts[-1]["config"] if starts else {}

    @cached_property
    def rollouts(self) -> pa.Table:
        """The rollouts, without any credentials that their writer let through."""
        return with_data_columns(redact_table(self.table("rollouts")))

    @cached_property
    def transitions(self) -> pa.Table:
        """A control run's transitions, each with its episode and its next observation."""
        return completed(self.table("transitions"))

    @property
    def is_control(self) -> bool:
        """Whether it holds an environment's transitions, and not a language model's rollouts."""
        return "observation_space" in self.config

    @cached_property
    def updates(self) -> pa.Table:
        return self.table("updates")

    @cached_property
    def probes(self) -> pa.Table:
        return self.table("probes")

    def table(self, name: str) -> pa.Table:
        """The live branch's rows of one table, as stored."""
        self.require_intact()
        stored = self._checked[name].parts
        if not any(part.num_rows for part in stored):
            return SCHEMAS[name].empty_table()
        rows = pa.concat_tables(stored, promote_options="permissive")
        if len(self._live) == len(self.entries):
            return rows
        counts = [core["rows"] if core.get("table") == name else 0 for _, core in self.entries]
        return rows.filter(np.repeat(np.isin(np.arange(len(counts)), self._live), counts))

    def require_intact(self) -> None:
        if self.problems:
            raise VerificationError(
                f"The record at {self.path} does not verify. {' '.join(self.problems)} "
                "Restore it from a copy. To train on without it, move it away."
            )

    def surviving_entries(self) -> int:
        """How many entries, from the first on, have their rows.

        A power cut can tear what was written since the last checkpoint. Other damage is an error.
        """
        left = {name: table.sound for name, table in self._checked.items()}
        count = 0
        for _, core in self.entries:
            if (name := core.get("table")) in left:
                if not left[name]:
                    break
                left[name] -= 1
            count += 1
        was_synced = any(
            core["kind"] in ("checkpoint", "weights") for _, core in self.entries[count:]
        )
        if self._ledger.problem or self.has_ended or was_synced:
            self.require_intact()
        return count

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
                notes.append("The ledger goes on past the given head, which vouches for no more.")
        if checkpoint is not None:
            differences, limits = checkpoints.check(record.entries, Path(checkpoint))
            problems, notes = problems + differences, notes + limits
            saved = checkpoints.anchored_head(Path(checkpoint))
            notes += [
                f"That checkpoint is of the run in {other}. Verify it against that record."
                for other in (folders.runs_beside(self.path) if differences else ())
                if other.name != self.path.name
                and any(e.hash == saved for e in Record(other).entries)
            ]
        notes += record.superseded if record.problems else record.notes
        return Verification(
            not problems, record.head, len(record.entries), tuple(problems), tuple(notes)
        )

    @cached_property
    def superseded(self) -> list[str]:
        """A note, if a later run was recorded in the same folder."""
        if not (newer := folders.newer_than(self.path)):
            return []
        return [Foremost(f"A newer record lies beside this one, in {newer}. This is an older run.")]

    @cached_property
    def notes(self) -> list[str]:
        """What a reader should know about the log: faults, resumes and outside changes."""
        notes = [*self.superseded, *self.config.get("notes", ())]
        notes += verification.outside_changes(self.updates)
        notes += [
            f"The record begins at step {start['step']}, and holds nothing of the run before that."
            for start in self.events("start")[:1]
            if start["step"]
        ]
        notes += [
            f"The audit's {fault['part']} failed at step {fault['step']} ({fault['error']})."
            for fault in self.events("fault")
        ]
        for before, after in pairwise(self.events("start")):
            old, new = before["config"], after["config"]
            settings = (key for key in new if not key.startswith("no_"))  # those are reasons
            if changed := [key for key in settings if old.get(key) != new[key]]:
                notes.append(
                    f"The run resumed at step {after['step']} with a different "
                    f"{', '.join(changed)}. Analyses take the latest settings for every step."
                )
        live = set(self._live)
        abandoned = sum(
            core["rows"]
            for position, (_, core) in enumerate(self.entries)
            if position not in live and core.get("table") == "updates"
        )
        if abandoned:
            notes.append(f"{abandoned} update(s) were abandoned by a resume and are not counted.")
        if not self.has_ended:
            notes.append("The run has not ended: it is still going, or it was interrupted.")
        return notes

    @cached_property
    def _checked(self) -> dict[str, Checked]:
        cores: dict[str, list[dict[str, Any]]] = {name: [] for name in SCHEMAS}
        for _, core in self.entries:
            if core.get("table") in cores:
                cores[core["table"]].append(core)
        return {name: verification.check_table(self.path / name, cores[name]) for name in cores}

    @cached_property
    def problems(self) -> list[str]:
        if self._ledger.problem:
            return [self._ledger.problem]
        problems = [table.problem for table in self._checked.values() if table.problem]
        # Rows past our copy of the ledger are expected if a writer has since extended it.
        if not problems and (self.path / LEDGER).stat().st_size == self.ledger_size:
            step = self.entries[-1].core["step"] if self.entries else 0
            problems += [
                f"The {name} hold {table.surplus} row(s) past the ledger's end at step {step}."
                for name, table in self._checked.items()
                if table.surplus
            ]
        return problems


RecordLike = Record | str | PathLike[str]


def open_record(path: RecordLike) -> Record:
    """Open the record at `path`, or the newest one in a run's folder. An open record is kept."""
    if isinstance(path, Record):
        return path
    if not isinstance(path, str | PathLike):
        raise InputError(
            f"Expected a record or its path, not a {type(path).__name__}. "
            "From a callback, pass audit.record."
        )
    inside = [] if folders.manifest_of(Path(path)) else folders.records_in(Path(path))
    # A run's own records come before those that were named by hand, such as an import.
    inside.sort(key=lambda other: not folders.DEFAULT_NAME.fullmatch(other.name))
    return Record(inside[0] if inside else path)


def _require_within_limit(path: Path) -> None:
    size = 0
    for file in (*path.glob(LEDGER), *path.glob("*/[0-9]*")):
        with suppress(FileNotFoundError):  # the writer sealed it just now
            size += file.stat().st_size
    if size > MOST_BYTES:
        raise InputError(
            f"The record at {path} takes over {MOST_BYTES >> 30} GiB, and analysis holds a record "
            "in memory. Record a long run in stages, each with a path of its own."
        )


def _check_manifest(path: Path) -> None:
    if not (manifest := folders.manifest_of(path)):
        cause = f"it has no readable {MANIFEST}" if path.exists() else "it does not exist"
        nearby = folders.records_in(path) if path.exists() else folders.runs_beside(path)
        remedy = (
            f"Did you mean {nearby[0]}?"
            if nearby
            else "Name the run's output_dir, or the folder that AuditCallback wrote."
        )
        raise InputError(f"{path} is not a record: {cause}. {remedy}")
    if (found := manifest["version"]) != VERSION:
        raise InputError(
            f"The record at {path} has format version {found!r}, and this reward-lens reads "
            f"version {VERSION}. Upgrade reward-lens."
        )
