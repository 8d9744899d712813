"""Warnings while a run trains. A thread examines the latest rollouts, so that no step waits."""

from collections import deque
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from reward_lens.record.settings import Settings
from reward_lens.recorder.alerts import Alert
from reward_lens.recorder.intended import Intended
from reward_lens.recorder.language.examiner import Examiner, Window
from reward_lens.recorder.language.metrics import History

WINDOW_ROWS = 4096
WINDOW_BYTES = 96 * 2**20
WINDOW_UPDATES = 20  # of those that were digested, and of those with another engine's samples
FIRST_LOOK = 3  # batches
FIRST_ROWS = 256  # that bring the first look sooner
GROWTH = 0.5  # a look waits for this share of the rollouts so far
LONGEST_WAIT = 1024  # rollouts
MOST_WAITING = 8  # looks
MOST_WAITING_BYTES = 3 * WINDOW_BYTES


class Watch:
    """The training thread's side. Looks are timed by the data alone, and given to the examiner."""

    def __init__(self, settings: Settings, intended: Intended) -> None:
        self.history = History()
        self._examiner = Examiner(settings, intended)
        self._worker = ThreadPoolExecutor(1, "reward_lens")
        self._pending: deque[Future[list[Alert]]] = deque()
        self._window: deque[pa.RecordBatch] = deque()
        self._updates: deque[dict[str, Any]] = deque(maxlen=WINDOW_UPDATES)
        self._sampled: deque[dict[str, Any]] = deque(maxlen=WINDOW_UPDATES)
        self._window_rows = self._window_bytes = 0
        self._batches = self._rows = self._rows_examined = 0

    def add_update(self, row: dict[str, Any]) -> None:
        self.history.add_update(row)
        if row.get("changed_share") is not None:
            self._updates.append(row)
        if row.get("sampler_weights") is not None:
            self._sampled.append(row)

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
        has_begun = self._batches >= FIRST_LOOK or self._rows >= FIRST_ROWS
        if has_begun and self._rows - self._rows_examined >= wait:
            self._look()

    def ready(self) -> Iterator[Alert]:
        """The warnings of the looks that have finished."""
        while self._pending and self._pending[0].done():
            yield from self._pending.popleft().result()

    def catch_up(self) -> None:
        """Examine the latest batches now, and wait. It is for a watcher that holds up no step."""
        if 0 < self._rows_examined < self._rows:
            self._look()
        futures.wait(self._pending)

    def close(self, waits: bool = True) -> None:
        """Wait until every batch so far has been examined, or else drop what has not begun."""
        if waits:
            self.catch_up()
        self._worker.shutdown(waits, cancel_futures=not waits)
        if not waits:
            self._pending.clear()

    def _look(self) -> None:
        # A loop that outruns the examiner must not pile up windows, so the newest gives way.
        waiting = len(self._pending)
        is_full = waiting >= MOST_WAITING or waiting * self._window_bytes > MOST_WAITING_BYTES
        if is_full and self._pending[-1].cancel():
            self._pending.pop()
        self._rows_examined = self._rows
        by_step = {row["step"]: row for row in (*self._updates, *self._sampled)}
        updates = tuple(by_step[step] for step in sorted(by_step))
        window = Window(tuple(self._window), updates, self.history.table())
        self._pending.append(self._worker.submit(self._examiner.examine, window))
