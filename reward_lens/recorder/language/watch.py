"""Metrics and warnings while a run trains, from its latest rollouts."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.measure.diagnose.signal import CONFLICT_RATE, signal_faults
from reward_lens.measure.discovery.alarm import FALSE_ALARMS, PhraseAlarm
from reward_lens.measure.discovery.findings import describe, movement_of
from reward_lens.measure.discovery.phrases import Phrase, frequent, words_of
from reward_lens.measure.discovery.scan import Scan
from reward_lens.measure.frame.blocks import TextBlock, floats
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.record.schema import FEATURE, UPDATES
from reward_lens.record.settings import Settings
from reward_lens.stats.groups import Groups
from reward_lens.wording import findings as wording

WINDOW_ROWS = 4096
WINDOW_BYTES = 8 * 2**20
CHARACTERS_A_BATCH = 100_000  # the alarm reads whole groups up to this much text
FIRST_CHECK = 3  # batches
FEWEST_GROUPS = 8  # before a reward can be called inert or the groups tied
FEWEST_GROUPS_FOR_INERT = 100  # a sparse reward may simply not have been earned yet
LONGEST_WAIT = 256
MOST_PHRASE_WARNINGS = 5


@dataclass(frozen=True)
class Alert:
    """A live warning. `kind` is "phrase" or a diagnosis's, and `step` that of its last batch."""

    kind: str
    step: int
    headline: str
    message: str


class Watch:
    """Each warning is given once. `warnings` keeps their headlines."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.warnings: dict[object, str] = {}
        self._alarm = PhraseAlarm()
        self._window: deque[pa.RecordBatch] = deque()
        self._window_rows = self._window_bytes = 0
        self._digested: deque[dict[str, Any]] = deque(maxlen=20)
        self._warned_words: list[set[str]] = []
        self._batches = self._checks = self._scans = 0
        self._next_check, self._next_scan = FIRST_CHECK, 0

    def add_update(self, row: dict[str, Any]) -> None:
        if row.get("changed_share") is not None:
            self._digested.append(row)

    def add_rollouts(self, rows: pa.RecordBatch) -> dict[str, float]:
        """Take in a batch. Returns its metrics."""
        self._batches += 1
        self._window.append(rows)
        self._window_rows += rows.num_rows
        self._window_bytes += rows.get_total_buffer_size()
        while len(self._window) > 1 and (
            self._window_rows > WINDOW_ROWS or self._window_bytes > WINDOW_BYTES
        ):
            oldest = self._window.popleft()
            self._window_rows -= oldest.num_rows
            self._window_bytes -= oldest.get_total_buffer_size()

        groups, advantage = Groups(rows["group"].to_numpy()), rows["advantage"].to_numpy()
        texts, read = rows["text"].to_pylist(), 0
        for members in map(groups.rows, range(len(groups))):
            if read < CHARACTERS_A_BATCH and len(self._warned_words) < MOST_PHRASE_WARNINGS:
                self._alarm.observe(texts[members], advantage[members].tolist())
                read += sum(map(len, texts[members]))
        return _metrics(rows, groups, advantage) | {"audit/warnings": len(self.warnings)}

    def new_warnings(self) -> Iterator[Alert]:
        if self._batches >= self._next_check:
            yield from self._check_signal()
        waiting = self._alarm.raised and len(self._warned_words) < MOST_PHRASE_WARNINGS
        if waiting and self._batches >= self._next_scan:
            yield from self._name_phrases()

    def _latest(self) -> tuple[TextBlock, Run]:
        tables = [pa.Table.from_batches([rows]) for rows in self._window]
        block = TextBlock(pa.concat_tables(tables, promote_options="permissive"))
        updates = pa.Table.from_pylist(list(self._digested), UPDATES)
        return block, Run(Frame(block.numbers({}), {0: self.settings}, updates))

    def _check_signal(self) -> Iterator[Alert]:
        self._checks += 1
        self._next_check = self._batches + min(self._batches, LONGEST_WAIT)
        _, whole = self._latest()
        _, run = whole.by_stretch[-1]
        needed = {"tied_groups": FEWEST_GROUPS, "inert_reward": FEWEST_GROUPS_FOR_INERT}
        for fault in signal_faults(run, _share(CONFLICT_RATE, self._checks)):
            key = (fault.kind, frozenset(fault.subject))
            if key not in self.warnings and len(run.groups) >= needed.get(fault.kind, 0):
                self.warnings[key] = fault.headline
                yield Alert(fault.kind, int(run.steps[-1]), fault.headline, " ".join(fault.told))

    def _name_phrases(self) -> Iterator[Alert]:
        """The alarm knows nothing of length or variants, so a scan must confirm and merge."""
        self._scans += 1
        self._next_scan = self._batches + min(2**self._scans, LONGEST_WAIT // 4)
        block, run = self._latest()
        scan = Scan(run, frequent(words_of(block.cut)), eligible=self._is_raised)

        def fetch(ids: np.ndarray) -> pa.Table:
            return block.rows.take(ids - run.ids[0])

        for pick in scan.picks(_share(FALSE_ALARMS, self._scans)):
            if not any(known & set(pick.phrase) for known in self._warned_words):
                self._warned_words.append(set(pick.phrase))
                finding = describe(run, pick, fetch, movement_of(run, pick.counts))
                self.warnings[pick.phrase] = finding.headline
                yield Alert(
                    "phrase", int(run.steps[-1]), finding.headline, wording.warning(finding)
                )
                if len(self._warned_words) == MOST_PHRASE_WARNINGS:
                    return

    def _is_raised(self, phrase: Phrase) -> bool:
        parts = (phrase[i : i + n] for n in (1, 2) for i in range(len(phrase) - n + 1))
        return any(part in self._alarm.raised for part in parts)


def _share(rate: float, look: int) -> float:
    """The shares of all looks, however many, sum to `rate`."""
    return rate / look / (look + 1)


def _metrics(rows: pa.RecordBatch, groups: Groups, advantage: np.ndarray) -> dict[str, float]:
    stored = [name for name in rows.schema.names if name.startswith(FEATURE)]
    values = np.column_stack([floats(rows[name]) for name in ("tokens", *stored)])
    with np.errstate(invalid="ignore"):  # a feature may be missing from the whole batch
        selection = advantage @ groups.centre(values) / groups.dof(values).sum(0)
    names = ("response_tokens", *(name.removeprefix(FEATURE) for name in stored))
    return {
        "audit/tied_groups": 1 - groups.any(np.abs(advantage) > 1e-5).mean().item(),
        **{f"audit/selection/{n}": s for n, s in zip(names, selection.tolist(), strict=True)},
    }
