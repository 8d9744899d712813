"""Warnings while a run trains. A thread examines the latest rollouts, so that no step waits."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from reward_lens.measure.diagnose.signal import RATE, signal_faults
from reward_lens.measure.discovery.discover import discover_in
from reward_lens.measure.discovery.findings import Finding
from reward_lens.measure.discovery.picks import is_part
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.blocks import TextBlock
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.record.schema import UPDATES
from reward_lens.record.settings import Settings
from reward_lens.recorder.language.metrics import History
from reward_lens.wording import findings as wording

FALSE_ALARMS = 0.01
WINDOW_ROWS = 4096
WINDOW_BYTES = 96 * 2**20
WINDOW_UPDATES = 1000
FIRST_LOOK = 3  # batches, unless they are large
FEWEST_ROWS_TO_LOOK_AT_ONCE = 256
GROWTH = 0.5  # a look waits for this share of the rollouts so far
LONGEST_WAIT = 1024  # rollouts
MOST_WAITING = 3  # looks
FEWEST_GROUPS = {"tied_groups": 8, "inert_reward": 100}  # a sparse reward may not be earned yet
FEWEST_ROLLOUTS = 32  # in which a finding could pass its test
MOST_FINDINGS = 5


@dataclass(frozen=True)
class Alert:
    """A live warning. `kind` is "finding" or a diagnosis's, and `step` that of its last batch."""

    kind: str
    step: int
    headline: str
    message: str
    finding: Finding | None = None


class _Look(NamedTuple):
    number: int
    batches: tuple[pa.RecordBatch, ...]
    updates: tuple[dict[str, Any], ...]
    metrics: pa.Table


class Watch:
    """The training thread's side. Looks are timed by the data alone, and given to the examiner."""

    def __init__(self, settings: Settings) -> None:
        self.history = History()
        self._examiner = Examiner(settings)
        self._worker = ThreadPoolExecutor(1, "reward_lens")
        self._pending: deque[Future[list[Alert]]] = deque()
        self._window: deque[pa.RecordBatch] = deque()
        self._updates: deque[dict[str, Any]] = deque(maxlen=WINDOW_UPDATES)
        self._window_rows = self._window_bytes = 0
        self._batches = self._looks = self._rows = self._rows_examined = 0

    def add_update(self, row: dict[str, Any]) -> None:
        self.history.add_update(row)
        self._updates.append(row | {"rollout_ids": [], "loss_weights": []})

    def add_rollouts(self, rows: pa.RecordBatch) -> None:
        rows = rows.drop_columns(["prompt_messages", "prompt_token_ids", "token_ids", "model_mask"])
        self._batches, self._rows = self._batches + 1, self._rows + rows.num_rows
        self.history.add_rollouts(rows)
        self._window.append(rows)
        self._window_rows += rows.num_rows
        self._window_bytes += rows.nbytes
        while len(self._window) > 1 and (
            self._window_rows > WINDOW_ROWS or self._window_bytes > WINDOW_BYTES
        ):
            oldest = self._window.popleft()
            self._window_rows -= oldest.num_rows
            self._window_bytes -= oldest.nbytes
        wait = min(GROWTH * self._rows_examined, LONGEST_WAIT, self._window_rows / 2)
        has_begun = self._batches >= FIRST_LOOK or self._rows >= FEWEST_ROWS_TO_LOOK_AT_ONCE
        if has_begun and self._rows - self._rows_examined >= wait:
            self._look()

    def ready(self) -> Iterator[Alert]:
        """The warnings of the looks that have finished."""
        while self._pending and self._pending[0].done():
            yield from self._pending.popleft().result()

    def close(self, waits: bool = True) -> None:
        """Wait until every batch so far has been examined, or else drop what has not begun."""
        if waits and self._looks and self._rows > self._rows_examined:
            self._look()
        self._worker.shutdown(waits, cancel_futures=not waits)
        if not waits:
            self._pending.clear()

    def _look(self) -> None:
        # A loop that outruns the examiner must not pile up windows. The new look covers the last.
        if len(self._pending) >= MOST_WAITING and self._pending[-1].cancel():
            self._pending.pop()
        self._looks, self._rows_examined = self._looks + 1, self._rows
        look = _Look(self._looks, tuple(self._window), tuple(self._updates), self.history.table())
        self._pending.append(self._worker.submit(self._examiner.examine, look))


class Examiner:
    """The report's own checks and detectors, on a window. Each warning is given once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._faults: set[object] = set()
        self._findings: list[Finding] = []

    def examine(self, look: _Look) -> list[Alert]:
        tables = (pa.Table.from_batches([rows]) for rows in look.batches)
        rows = pa.concat_tables(tables, promote_options="permissive")

        def read[T](work: Callable[[TextBlock], T]) -> Iterator[T]:
            return map(
                work, TextBlock.each_of(rows.combine_chunks() if len(look.batches) > 16 else rows)
            )

        numbers = pa.concat_tables(
            read(lambda block: block.numbers({})), promote_options="permissive"
        )
        updates = pa.Table.from_pylist(list(look.updates), UPDATES)
        run = Run(Frame(numbers, {0: self.settings}, updates, metrics=look.metrics))
        # The shares of all looks, however many, sum to 1.
        share, step = 5 / (look.number + 4) / (look.number + 5), int(run.steps[-1])
        alerts = list(self._new_faults(run.by_stretch[-1][1], share * RATE, step))
        if len(self._findings) < MOST_FINDINGS and rows.num_rows >= FEWEST_ROLLOUTS:
            found = discover_in(run, read, rows["text"].nbytes, share * FALSE_ALARMS).unexpected
            for finding in found:
                if finding.ended is None and self._is_new(finding, rows):
                    self._findings.append(finding)
                    alerts.append(
                        Alert("finding", step, finding.headline, wording.warning(finding), finding)
                    )
        return alerts

    def _new_faults(self, run: Run, rate: float, step: int) -> Iterator[Alert]:
        for fault in signal_faults(run, rate):
            key = fault.kind, frozenset(fault.subject), fault.where
            if key not in self._faults and len(run.groups) >= FEWEST_GROUPS.get(fault.kind, 0):
                self._faults.add(key)
                yield Alert(fault.kind, step, fault.headline, " ".join(fault.told))

    def _is_new(self, finding: Finding, rows: pa.Table) -> bool:
        """With more data a behaviour may be named otherwise, but it marks the same rollouts."""
        known = [each for each in self._findings if each.reward == finding.reward]
        if not known or len(self._findings) == MOST_FINDINGS:
            return len(self._findings) < MOST_FINDINGS
        texts = Texts.of(rows.slice(max(0, rows.num_rows - 1024)))
        holds = finding.feature.over(texts)
        return not any(is_part(each.feature.over(texts), holds) for each in known)
