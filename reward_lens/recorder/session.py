"""One stretch of training written to one record, with the audit's own faults contained."""

import logging
import math
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from reward_lens.errors import AuditWarning, InputError
from reward_lens.record import Feature, Record, Writer, folders
from reward_lens.record.ledger import Entry
from reward_lens.record.redaction import redact
from reward_lens.record.rollout import Rollout, View, each_row, evaluate
from reward_lens.record.schema import FEATURE, MANIFEST, SCHEMAS
from reward_lens.result import bullets, plain, printable

logger = logging.getLogger("reward_lens")


def warn(message: str) -> None:
    try:
        warnings.warn_explicit(printable(message), AuditWarning, "reward_lens", 0)
    except AuditWarning:  # a filter that turns warnings into errors must not end the run
        logger.warning(printable(message))


class Fault(NamedTuple):
    """An exception as plain values, which can pass between processes."""

    part: str
    message: str
    cause: str
    essential: bool

    @classmethod
    def of(cls, part: str, error: Exception, essential: bool) -> Fault:
        message = f"{type(error).__name__}: {redact(str(error)).rstrip('.')}"
        return cls(part, message, type(error.__cause__ or error).__name__, essential)


class Session:
    """Opens the record for a run that starts at `step`, with weights whose digest is `weights`.

    A run that starts from a checkpoint of the record continues its chain. Any other run gets a new
    record: at `path`, or at `path-2` and so on if `path` is the default and is taken. A host that
    does not know its step gives None, and the weights alone then say where it stands.
    """

    def __init__(
        self,
        path: Path,
        is_default: bool,
        features: Mapping[str, Feature],
        step: int | None,
        weights: str | None,
        config: dict[str, Any],
    ) -> None:
        self.features = features
        self.recording = True
        self.rows = self.groups = self.batches = 0
        self._faults: set[str] = set()
        places = folders.runs_beside(path) if is_default else [path]
        found = _find_checkpoint(places, step, weights) if weights and step != 0 else None
        facts = {"weights": weights, "config": plain(config)}
        if found:
            self._resume(*found, facts)
            return
        self.step = step or 0
        self.writer = Writer(folders.first_free(path) if is_default else path)
        self.writer.note("start", self.step, **facts)
        if step:
            warn(f"No record holds this checkpoint, so a new one begins in {self.writer.path}.")
        elif is_default and places:
            warn(f"{places[0]} holds an earlier run. This one is recorded in {self.writer.path}.")

    @contextmanager
    def guard(self, part: str, essential: bool = False) -> Iterator[None]:
        """Contain a fault: warn once, mark the record and let training go on.

        After an essential part fails nothing more is recorded, so that the record has no holes.
        """
        try:
            yield
        except Exception as error:
            self.fault(part, error, essential)

    def fault(self, part: str, error: Exception, essential: bool = False) -> None:
        self.report(Fault.of(part, error, essential))

    def report(self, fault: Fault) -> None:
        part, message, cause, essential = fault
        if part not in self._faults:
            self._faults.add(part)
            outcome = "The record ends here" if essential else "Recording goes on"
            warn(
                f"The audit's {part} failed at step {self.step}: {message}. {outcome}, and "
                "training is unaffected."
            )
            with suppress(OSError, ValueError):
                # The message may hold paths or credentials, so only its type is stored.
                self.writer.note("fault", self.step, part=part, error=cause, stopped=essential)
        if essential:
            self.recording = False

    def add_rollouts(self, rows: pa.RecordBatch, groups: int) -> pa.RecordBatch:
        """Store a batch. Returns it with the user's features added."""
        rows = self.with_features(rows, Rollout)
        self.writer.append("rollouts", self.step, rows)
        self.rows += rows.num_rows
        self.groups += groups
        self.batches += 1
        return rows

    def with_features(self, rows: pa.RecordBatch, view: View) -> pa.RecordBatch:
        for name, feature in self.features.items():
            values = []
            for rollout in each_row(rows, view):
                try:
                    values.append(evaluate(name, feature, rollout))
                except InputError as error:
                    values.append(math.nan)
                    self.fault(f"feature {name!r}", error)
            rows = rows.append_column(FEATURE + name, pa.array(values, pa.float64()))
        return rows

    def add_rows(self, table: str, *rows: dict[str, Any]) -> None:
        self.writer.append(table, rows[0]["step"], pa.RecordBatch.from_pylist(rows, SCHEMAS[table]))

    def close(self) -> None:
        self.recording = False
        with self.guard("closing of the record"):
            self.writer.close()

    def print_summary(self, findings: Iterable[str] = ()) -> None:
        path = printable(self.writer.path)
        faults = (f"The audit's {part} failed." for part in sorted(self._faults))
        lines = [
            f"Audit record: {path}",
            f"Head: {self.writer.head}",
            bullets([*findings, *faults]),
            f"For the report, run: reward-lens report {shlex.quote(path)}",
        ]
        with suppress(OSError, UnicodeError):  # a closed or narrow stream must not end the run
            print("\n".join(filter(None, lines)))

    def _resume(self, earlier: Record, checkpoint: Entry, facts: dict[str, Any]) -> None:
        self.step, was_torn = checkpoint.core["step"], bool(earlier.problems)
        self.writer = Writer(earlier.path, resume=True, keep=earlier.surviving_entries())
        self.writer.note("start", self.step, **facts, parent=checkpoint.hash)
        if was_torn:
            warn(
                f"The record was torn after its last checkpoint, and goes on from step {self.step}."
            )
        record = Record(self.writer.path)
        batches = record.table("transitions" if record.is_control else "rollouts")["batch"]
        self.rows = len(batches) - batches.null_count
        if self.rows:
            self.batches = batches.drop_null()[-1].as_py() + 1
        if self.rows and not record.is_control:
            self.groups = record.table("rollouts")["group"][-1].as_py() + 1


def _find_checkpoint(
    places: list[Path], step: int | None, weights: str
) -> tuple[Record, Entry] | None:
    """The latest record that saved these weights at this step, and the entry that says so."""
    for place in places:
        if not (place / MANIFEST).exists():
            continue
        record = Record(place)
        for entry in reversed(record.entries):
            at = entry.core["step"] if step is None else step
            if entry.core == {"kind": "weights", "step": at, "weights": weights}:
                return record, entry
    return None
