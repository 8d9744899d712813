"""Verify a record and read it as the kind of `Run` that it holds."""

from reward_lens.errors import InputError
from reward_lens.measure.frame.control import ControlRun
from reward_lens.measure.frame.run import Features, Run, Tables
from reward_lens.record import RecordLike, open_record
from reward_lens.record.redaction import redact_table


def load(record: RecordLike, features: Features = None) -> Run:
    record = open_record(record)
    name, kind = ("transitions", ControlRun) if record.is_control else ("rollouts", Run)
    rows = record.table(name) if record.is_control else redact_table(record.table(name))
    if not rows.num_rows:
        raise InputError(f"The record at {record.path} has no {name} yet. Train first.")
    tables = Tables(rows, record.updates, record.config, record.probes, record.notes, record.head)
    return kind(tables, features)


def load_language(record: RecordLike, features: Features, task: str) -> Run:
    record = open_record(record)
    if record.is_control:
        raise InputError(
            f"{task} needs a language model's record, and this is a control run's. "
            "Use selection, movement or reconcile."
        )
    return load(record, features)
