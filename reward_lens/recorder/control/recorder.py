"""Gather a control run's transitions and updates, and write them in blocks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from reward_lens.errors import InputError
from reward_lens.probe import weights
from reward_lens.record import spaces
from reward_lens.record.transition import transition_view
from reward_lens.recorder.control.optimizer_hook import OptimizerHook, Row, stepped_by
from reward_lens.recorder.control.stream import Pending, Stream, as_rows
from reward_lens.recorder.options import Options
from reward_lens.recorder.session import Session

# An update can take a millisecond, so a write for each would slow training by a fifth.
BLOCK_TRANSITIONS, BLOCK_ROWS = 512, 320


class Recorder:
    """Transitions wait in their streams until `settle` says that their advantages are final.

    Args:
        env: Anything with an `observation_space` and an `action_space`.
        digest: Of all the weights, by which a later run finds this record and continues it.
    """

    def __init__(
        self,
        options: Options,
        folder: Path,
        env: Any,
        count: int,
        config: dict[str, Any],
        digest: str | None = None,
    ) -> None:
        (action, *others) = spaces.describe(env.action_space)
        if others or action["key"] is not None:
            raise InputError(
                "Dict and Tuple actions cannot be recorded. Flatten the action space first."
            )
        observation = spaces.describe(env.observation_space)
        config = config | {"observation_space": observation, "action_space": [action]}
        self._options, self._view = options, transition_view(config)
        self._layout = spaces.Layout(observation)
        self.streams = [Stream(i, self._layout, "n" in action) for i in range(count)]
        self.hooks: list[OptimizerHook] = []
        self._settled: list[Pending] = []
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self.is_open = True
        self.session = Session.of_run(options, folder.absolute() / "audit", None, digest, config)

    def watch(
        self,
        name: str,
        optimizer: Optimizer,
        named: weights.Tensors,
        before: Callable[[Row], None] | None,
        only_rescales: bool = False,
    ) -> None:
        parameters, every = stepped_by(optimizer, named), self._options.digest_every
        hook = OptimizerHook(
            name,
            optimizer,
            parameters,
            every,
            self.session,
            before,
            self._add_update,
            only_rescales,
        )
        self.hooks.append(hook)
        with self.session.guard("recording", essential=True):
            self._bind(hook)

    def add_batch(self, rows: Sequence[Pending], advantages: Sequence[float]) -> None:
        """Make these transitions one batch, within which selection compares them."""
        for row, advantage in zip(rows, advantages, strict=True):
            row.batch, row.advantage = self.session.batches, advantage
        self.session.batches += 1
        self.session.rows += len(rows)

    def add_row(self, table: str, row: Row) -> None:
        self._rows[table].append(row)

    def settle(self) -> None:
        for stream in self.streams:
            self._settled += stream.pending
            stream.pending = []
        if len(self._settled) >= BLOCK_TRANSITIONS:
            self._write()

    def close(self, digest: str | None = None, ended: bool = True) -> None:
        if not self.is_open:
            return
        self.is_open, session = False, self.session
        for hook in self.hooks:
            hook.remove()
        self.settle()
        self._write()
        if session.recording:
            with session.guard("recording", essential=True):
                for hook in self.hooks:
                    self._bind(hook)
                if digest:
                    session.sync()
                    session.note("weights", weights=digest)
                if ended:
                    session.note("end", weights=digest)
        session.close()

    def _add_update(self, row: Row) -> None:
        self.add_row("updates", row)
        if len(self._rows["updates"]) >= BLOCK_ROWS:
            self._write()

    def _bind(self, hook: OptimizerHook) -> None:
        self.session.note(
            "optimizer",
            name=hook.name,
            parameters=list(hook.parameters),
            weights=weights.digest(hook.parameters),
        )

    def _write(self) -> None:
        session, block, tables = self.session, self._settled, self._rows
        self._settled, self._rows = [], defaultdict(list)
        if not session.recording:
            return
        with session.guard("recording", essential=True):
            if block:
                rows = session.with_features(as_rows(block, self._layout.width), self._view)
                numbered = rows.num_rows - rows["batch"].null_count
                session.append("transitions", block[0].step, rows, numbered)
            for table, stored in tables.items():
                session.add_rows(table, *stored)
