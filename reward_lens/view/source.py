"""One record as the viewer holds it, kept up with a run that is still training."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any

from reward_lens.record import Record
from reward_lens.view import worker
from reward_lens.view.shelf import Shelf
from reward_lens.view.worker import Findings


class Latest:
    """A job's newest result. It is run again, one run at a time, whenever its input has changed."""

    def __init__(self, executor: Executor, job: Callable[..., Any], *arguments: Any) -> None:
        self._submit = lambda: executor.submit(job, *arguments)
        self._lock = threading.Lock()
        self._version: object = None
        self._running: Future[Any] | None = None
        self._done: Future[Any] | None = None

    def get(self, version: object, seconds: float = 0.0) -> tuple[Any, bool]:
        """The result, None before the first, and whether a newer one is on its way."""
        with self._lock:
            if not (self._running and not self._running.done()):
                self._done, self._running = self._running or self._done, None
                if version != self._version:
                    self._version, self._running = version, self._submit()
            running, done = self._running, self._done
        if running and wait([running], seconds).done:
            done, running = running, None
        if running and done and done.exception():  # such as of a run that had no rollouts yet
            done = None
        return done and done.result(), running is not None


class Source:
    def __init__(self, record: Record, executor: Executor) -> None:
        self.record, self.place = record, (record.path, record.branch)
        self._lock, self._executor = threading.Lock(), executor
        self._forget()
        self.shelf.extend(record)

    @property
    def name(self) -> str:
        path = self.record.path.absolute()
        return f"{path.parent.name}/{path.name}" if "audit" in path.name else path.name

    def findings(self) -> tuple[Findings | None, bool]:
        return self._findings.get(self.record.head)

    def refresh(self) -> None:
        with self._lock:
            if self.record.has_changed():
                old, new = self.record, Record(*self.place)
                if not new.continues(old):
                    self._forget()
                self.shelf.extend(new)
                self.record = new

    def _forget(self) -> None:
        self.shelf = Shelf()
        self._findings = Latest(self._executor, worker.findings, self.place)
        self.report = Latest(self._executor, worker.report, self.place)
