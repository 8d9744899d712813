"""One stretch of training written to one record, with the audit's own faults contained."""

import json
import logging
import math
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from reward_lens.errors import AuditWarning, InputError
from reward_lens.record import Feature, Record, Writer, checkpoints, folders
from reward_lens.record.redaction import redact
from reward_lens.record.rollout import View, each_row, evaluate
from reward_lens.record.schema import ANCHOR, FEATURE, SCHEMAS, TORN
from reward_lens.recorder import resuming
from reward_lens.recorder.options import Options
from reward_lens.result import bullets, plain, printable
from reward_lens.wording.notes import say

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
    """Begins a new record at a path, or goes on from an entry of an earlier one.

    Args:
        facts: Of the `start` entry.
        allows_gaps: Whether to train on while the disk refuses writes. Otherwise that is an error.

    Attributes:
        rows, groups, batches: The next number of each.
    """

    def __init__(
        self,
        origin: Path | resuming.Point,
        features: Mapping[str, Feature],
        step: int,
        facts: dict[str, Any],
        allows_gaps: bool = True,
    ) -> None:
        self.features, self.step, self.recording = features, step, True
        self.rows = self.groups = self.batches = 0
        self._allows_gaps = allows_gaps
        self._faults: set[str] = set()
        self._gap: dict[str, int] | None = None
        self._has_had_gap = False
        if isinstance(origin, Path):
            self.writer = Writer(origin)
            self.writer.note("start", step, **plain(facts))
            return
        earlier, parent = origin
        resuming.check_tail(earlier)
        last = earlier.entries[earlier.intact_entries - 1].core["step"]
        kept = earlier.path / TORN / earlier.head[:12] if earlier.is_torn else None
        self.writer = Writer(earlier.path, resume=True, keep=earlier.intact_entries, spare=kept)
        self.writer.note("start", step, **plain(facts), parent=parent.hash)
        if step > last + 1 and not earlier.has_ended:
            self.writer.note("gap", step, since=last + 1, numbered=0)
        self.rows, self.groups, self.batches = resuming.counters(Record(earlier.path))
        if kept:
            warn(say("resumed_torn", last=last, step=step, kept=kept))

    @classmethod
    def of_run(
        cls,
        options: Options,
        default: Path,
        step: int | None,
        weights: str | None,
        config: dict[str, Any],
    ) -> Session:
        """For a run that starts at `step`, with weights whose digest is `weights`.

        A run that starts from a checkpoint of the record continues its chain. Any other run gets a
        new record: at the user's path, or else at the first free name after `default`. A host that
        does not know its step gives None, and the weights alone then say where it stands.
        """
        places = [options.path] if options.path else folders.runs_beside(default)
        facts = {"weights": weights, "config": config}
        if weights and step != 0 and (point := resuming.at_checkpoint(places, step, weights)):
            return cls(point, options.features, point.entry.core["step"], facts)
        path = options.path or folders.first_free(default)
        session = cls(path, options.features, step or 0, facts)
        if step:
            warn(say("no_checkpoint", path=path))
        elif places and not options.path:
            warn(say("earlier_run", earlier=places[0], path=path))
        return session

    @contextmanager
    def guard(self, part: str, essential: bool = False) -> Iterator[None]:
        """Contain a fault: warn once, mark the record and let training go on.

        After an essential part fails nothing more is recorded, since it would not be sound.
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
            code = "fault_ends" if essential else "fault_passes"
            warn(say(code, part=part, step=self.step, message=message))
            with suppress(ValueError):
                # The message may hold paths or credentials, so only its type is stored.
                self.note("fault", part=part, error=cause, stopped=essential)
        if essential:
            self.recording = False

    def note(self, kind: str, **facts: Any) -> bool:
        """Append a ledger entry. Returns whether the disk took it."""
        return self._write(partial(self.writer.note, kind, self.step, **facts), self.step)

    def append(self, table: str, step: int, rows: pa.RecordBatch, numbered: int = 0) -> None:
        """`numbered` counts those of the rows that updates and probes refer to by number."""
        self._write(partial(self.writer.append, table, step, rows), step, numbered)

    def add_rows(self, table: str, *rows: dict[str, Any]) -> None:
        self.append(table, rows[0]["step"], pa.RecordBatch.from_pylist(rows, SCHEMAS[table]))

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

    def sync(self) -> None:
        self._write(self.writer.sync, self.step)

    def anchor(self, checkpoint: Path) -> None:
        """Bind a saved checkpoint's files to the chain, and leave the head beside them."""
        if self.note("checkpoint", files=checkpoints.digests(checkpoint), complete=True):
            self.sync()
            anchor = {"step": self.step, "head": self.writer.head}
            (checkpoint / ANCHOR).write_text(json.dumps(anchor) + "\n")

    def close(self) -> None:
        self.recording = False
        with self.guard("closing of the record") if self._allows_gaps else nullcontext():
            self._write(lambda: None, self.step)  # marks a gap that is still open
            self.writer.close()

    def print_summary(self, findings: Iterable[str] = ()) -> None:
        path = printable(self.writer.path)
        faults = (say("failed", part=part) for part in sorted(self._faults))
        lines = [
            f"Audit record: {path}",
            f"Head: {self.writer.head}",
            bullets([*findings, *faults]),
            f"For the report, run: reward-lens report {shlex.quote(path)}",
        ]
        with suppress(OSError, UnicodeError):  # a closed or narrow stream must not end the run
            print("\n".join(filter(None, lines)))

    def _write(self, write: Callable[[], None], step: int, numbered: int = 0) -> bool:
        """Nothing follows a refused write until the ledger has an entry for the gap."""
        try:
            if self._gap:
                self.writer.note("gap", self.step, **self._gap)
                self._gap = None
            write()
        except OSError as error:
            if not self._allows_gaps:
                raise
            if not self._has_had_gap:
                warn(say("disk_full", step=self.step, reason=error.strerror or error))
            gap, self._has_had_gap = self._gap or {"since": step, "numbered": 0}, True
            self._gap = {"since": min(gap["since"], step), "numbered": gap["numbered"] + numbered}
            return False
        return True
