"""One environment's resets and steps, held until they are written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.record.schema import TRANSITIONS
from reward_lens.record.spaces import Layout, State


class Start(NamedTuple):
    """What happened to the environment since its last transition."""

    resets: int = 0
    seed: str | None = None  # of the first of those resets. It may have 128 bits.
    generator: str | None = None  # its random state, where the audit joined it already running


@dataclass(slots=True)
class Pending:
    step: int
    env: int
    start: Start
    state: State
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    next_state: State
    batch: int | None = None
    advantage: float | None = None


_NO_START = Start()


class Stream:
    def __init__(self, index: int, layout: Layout, is_discrete: bool) -> None:
        self.index = index
        self.pending: list[Pending] = []
        self._encode = layout.encode
        self._copy_action = int if is_discrete else _copy
        self._start = _NO_START
        self._state: State | None = None

    def join(self, observation: Any, start: Start) -> None:
        self._state, self._start = self._encode(observation), start

    def reset(self, observation: Any, seed: int | None = None) -> None:
        before = self._start
        counted = before._replace(resets=before.resets + 1, generator=None)
        self.join(observation, counted if seed is None else Start(1, str(seed)))

    def step(
        self, step: int, action: Any, observation: Any, reward: Any, ended: Any, cut: Any
    ) -> None:
        state, start, after = self._state, self._start, self._encode(observation)
        if state is None:
            raise ValueError("the environment was stepped before a reset that the audit saw")
        action = self._copy_action(action)
        self.pending.append(
            Pending(
                step, self.index, start, state, action, float(reward), bool(ended), bool(cut), after
            )
        )
        self._state, self._start = after, _NO_START


def _copy(action: Any) -> np.ndarray:
    # The type is kept, because an environment computes in the type that it is given.
    action = np.array(action).ravel()
    return action if action.dtype.kind == "f" else action.astype(np.int64)


def as_rows(block: Sequence[Pending], width: int) -> pa.RecordBatch:
    """Each state is stored once: a next observation only where no later row here begins with it."""
    ends: list[State | None] = [None] * len(block)
    following: dict[int, Pending] = {}
    for i in reversed(range(len(block))):
        row = block[i]
        later = following.get(row.env)
        if later is None or later.start is not _NO_START:
            ends[i] = row.next_state
        following[row.env] = row

    def lists(values: np.ndarray, sizes: Any, missing: Any = None) -> pa.Array:
        offsets = np.append(0, np.cumsum(sizes)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values, mask=missing)

    def states(name: str, column: Sequence[State | None]) -> dict[str, Any]:
        values = np.frombuffer(b"".join([state[0] for state in column if state]), np.float32)
        missing = np.array([state is None for state in column])
        return {
            name: lists(values, width * ~missing, pa.array(missing)),
            f"{name}_digest": [state and state[1] for state in column],
        }

    actions = np.array([row.action for row in block])
    resets, seeds, generators = zip(*(row.start for row in block), strict=True)
    columns = {
        "step": [row.step for row in block],
        "batch": [row.batch for row in block],
        "env": [row.env for row in block],
        "resets": resets,
        "seed": seeds,
        "generator": generators,
        **states("observation", [row.state for row in block]),
        "action": pa.array(actions)
        if actions.ndim == 1
        else lists(actions.ravel(), [actions.shape[1]] * len(block)),
        "reward": [row.reward for row in block],
        "terminated": [row.terminated for row in block],
        "truncated": [row.truncated for row in block],
        **states("next_observation", ends),
        "advantage": [row.advantage for row in block],
    }
    place = TRANSITIONS.get_field_index("action")
    schema = TRANSITIONS.set(place, pa.field("action", columns["action"].type))
    return pa.RecordBatch.from_pydict(columns, schema)
