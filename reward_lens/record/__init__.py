"""The record of a run: tables of rows, and a hash ledger that covers them."""

from reward_lens.record.reader import Record, RecordLike, open_record
from reward_lens.record.rollout import Feature, Rollout
from reward_lens.record.verification import Verification
from reward_lens.record.writer import Writer

__all__ = ["Feature", "Record", "RecordLike", "Rollout", "Verification", "Writer", "open_record"]
