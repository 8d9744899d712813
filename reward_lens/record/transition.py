"""A stored transition as users and feature functions see it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.record.rollout import Columns, View
from reward_lens.record.spaces import Layout


class Transition:
    """One decision, as the environment saw it: before any normaliser, and after any clipping."""

    __slots__ = ("_actions", "_columns", "_observations", "_row")

    def __init__(self, observations: Layout, actions: Layout, columns: Columns, row: int) -> None:
        self._observations, self._actions = observations, actions
        self._columns, self._row = columns, row

    def __repr__(self) -> str:
        return f"a transition of step {self.step}"

    @property
    def step(self) -> int:
        """The number of optimiser steps that had finished when the action was taken."""
        return self._columns["step"][self._row]

    @property
    def observation(self) -> Any:
        return self._observations.decode(self._columns["observation"][self._row])

    @property
    def action(self) -> Any:
        action = self._columns["action"][self._row]
        return action if isinstance(action, int) else self._actions.decode(action)

    @property
    def reward(self) -> float:
        return self._columns["reward"][self._row]

    @property
    def terminated(self) -> bool:
        return self._columns["terminated"][self._row]

    @property
    def truncated(self) -> bool:
        return self._columns["truncated"][self._row]


def transition_view(config: Mapping[str, Any]) -> View:
    return partial(Transition, Layout(config["observation_space"]), Layout(config["action_space"]))


def matrix(column: pa.ChunkedArray) -> np.ndarray:
    """A column of numbers or of equally long lists, as shape (rows, width)."""
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return values.to_numpy().reshape(len(column), len(values) // max(len(column), 1))


def successors(rows: pa.Table) -> np.ndarray:
    """For each row, the next row of the same environment, or −1."""
    env = rows["env"].to_numpy()
    order = np.argsort(env, kind="stable")
    following = np.full(len(env), -1)
    earlier, later = order[:-1], order[1:]
    is_same: np.ndarray = env[earlier] == env[later]
    following[earlier[is_same]] = later[is_same]
    return following


def completed(rows: pa.Table) -> pa.Table:
    """Number the episodes, and fill in each next observation that only a later row stores."""
    following = successors(rows)
    for name in ("observation", "observation_digest"):
        filled = pc.coalesce(rows[f"next_{name}"], rows[name].take(np.maximum(following, 0)))
        rows = rows.set_column(rows.schema.get_field_index(f"next_{name}"), f"next_{name}", filled)
    begins = rows["resets"].to_numpy() > 0
    begins[np.setdiff1d(np.arange(len(begins)), following)] = True
    order = np.argsort(rows["env"].to_numpy(), kind="stable")
    episode = np.empty(len(begins), np.int64)
    numbers: np.ndarray = begins.cumsum() - 1
    firsts: np.ndarray = begins[order]
    episode[order] = numbers[order][firsts][firsts.cumsum() - 1]
    return rows.append_column("episode", pa.array(episode))
