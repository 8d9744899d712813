"""The ranks of a TRL run, which meet at fixed points to pool their values and their faults."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from reward_lens.errors import InputError
from reward_lens.recorder.session import Fault, Session
from reward_lens.tap.ranks import Ranks


class Team:
    """A fault changes what a rank brings to a meeting, never whether it comes.

    `is_recording` changes only at a meeting, so all ranks stop meeting together.
    """

    def __init__(self, trainer: Any) -> None:
        self.ranks = Ranks(trainer.accelerator.process_index, trainer.accelerator.num_processes)
        # Under tensor parallelism, this many neighbouring ranks sample the very same rollouts.
        self.copies: int = getattr(trainer, "_tp_size", 1)
        self.session: Session | None = None  # on the first rank
        self.is_recording = True
        self._faults: list[Fault] = []

    def set_up[T](self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If any rank fails, all do, before training starts."""
        result: Any = None
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        shared = self.ranks.share((result, failure and str(failure)))
        if failure:
            raise failure
        if messages := [message for _, message in shared if message is not None]:
            raise InputError(messages[0])
        return [result for result, _ in shared]

    @contextmanager
    def guard(self, part: str, essential: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fault = Fault.of(part, error, essential)
            self._faults.append(fault)
            if self.session:
                self.session.report(fault)

    def recording(self) -> AbstractContextManager[None]:
        """Guards work that the record cannot go on without."""
        return self.guard("recording", essential=True)

    def meet[T](self, value: T) -> tuple[list[T], set[str]]:
        """Each rank's value, and the parts that have failed on any since the last meeting."""
        own, self._faults = self._faults, []
        shared = self.ranks.share((value, own))
        faults = [fault for _, theirs in shared for fault in theirs]
        self.is_recording &= not any(fault.essential for fault in faults)
        if self.session:
            for fault in faults:
                self.session.report(fault)
        return [value for value, _ in shared], {fault.part for fault in faults}

    def distinct[T](self, values: Sequence[T]) -> Sequence[T]:
        """Of each rank's value, those of the ranks whose rollouts are no copies."""
        return values[:: self.copies]

    @property
    def writer(self) -> Session | None:
        """The session, if this rank is to write to it."""
        return self.session if self.session and self.session.recording else None
