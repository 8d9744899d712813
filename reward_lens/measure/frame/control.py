"""A control record as a `Run`: transitions play the rollouts' part, and buffers the groups'."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.frame.blocks import floats, prefixed
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.record.schema import FEATURE
from reward_lens.record.transition import matrix, successors
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.estimates import block_labels
from reward_lens.stats.groups import Groups
from reward_lens.wording.notes import say

SMALLEST_POOL, MOST_POOLS = 256, 100
UNITS = 32  # into which one probe's transitions are split, to measure their scatter
MOST_ACTIONS = 32


class ControlRun(Run):
    """`numbering` is the record's, of its transitions."""

    states_drift = has_critic = True
    loss_tilt = None  # a minibatch weights its transitions alike

    def __init__(
        self, frame: Frame, action_space: Mapping[str, Any], numbering: np.ndarray
    ) -> None:
        rows = frame.rows
        is_on_policy = rows["batch"].null_count < rows.num_rows
        if is_on_policy:
            kept = np.flatnonzero(pc.is_valid(rows["batch"]).to_numpy())
        else:
            kept = np.argsort(rows["step"].to_numpy(), kind="stable")
        self._take(frame, rows.take(kept))
        _, firsts, counts = numbering
        lost = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        self.ids = np.arange(len(kept)) + lost[kept]
        step = self.rows["step"].to_numpy()
        if is_on_policy:
            self.notes.insert(0, say("buffers"))
            self._set_groups(self.rows["batch"].to_numpy(), step)
        else:
            self.no_selection = self.settings.no_selection or say("no_advantages")
            self._set_groups(np.arange(len(kept)) // self._pool_size, step)
        self.units, self.stretches = block_labels(len(self.groups)), []
        given, defaults = prefixed(self.rows, FEATURE), _of_actions(rows, action_space)
        self._set_features(given | {n: c[kept] for n, c in defaults.items() if n not in given})

        advantage = floats(self.rows["advantage"])
        broken = self.groups.any(~np.isfinite(advantage))
        self.advantage = np.where(broken[self.groups.index], 0, advantage)
        if broken.all():
            self.no_selection = self.no_selection or say("no_finite_advantage")
        elif broken.any():
            self.notes.append(say("broken_batches", count=broken.sum()))
        spread = self.groups.spread(self.advantage)[self.groups.index]
        standard = self.groups.centre(self.advantage) / (spread + 1e-8)
        own = np.maximum(np.searchsorted(list(frame.settings), step, "right") - 1, 0)
        standardises = np.array([settings.standardises for settings in self.every_setting])
        self.advantage = np.where(standardises[own], standard, self.advantage)

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        return {}

    @cached_property
    def prompts(self) -> np.ndarray:
        return np.arange(len(self.groups))

    @cached_property
    def pooled(self) -> Run:
        """A short buffer resembles the next, so the batch route takes longer stretches."""
        pools, other = self._pools, copy.copy(self)
        vars(other).pop("prompts", None)
        middle = pools.mean(self.rows["step"].to_numpy()).round().astype(int)
        other._set_groups(pools.index, middle[pools.index])
        return other

    def weighted_sums(self, values: np.ndarray) -> np.ndarray:
        # Minibatches are drawn at random from the latest buffer, so this is their expectation.
        group_steps = self.steps[self.by_step.index]
        latest = np.searchsorted(group_steps, self.updates.steps) - 1
        return self.groups.mean(values)[np.maximum(latest, 0)]

    def contributions(self, first_row: int, vectors: np.ndarray) -> np.ndarray:
        """As in `Run`, over stretches of the buffer.

        A score averages 0 in every state, so any fixed centre gives the same expectation. A short
        buffer's own mean is not fixed: each action changes the states that follow it.
        """
        count = len(vectors)
        units = Groups(np.arange(count) * min(count, UNITS) // count)
        centred = self._around_pool[first_row : first_row + count]
        sums = units.sum(vectors[:, :, None] * centred[:, None, :])
        presence = self.presence[self.by_step.index[self.groups.index[first_row]]]
        return divide(sums, presence * count / len(units))

    @property
    def _pool_size(self) -> int:
        return max(SMALLEST_POOL, self.rows.num_rows // MOST_POOLS)

    @cached_property
    def _pools(self) -> Groups:
        last = max(self.rows.num_rows // self._pool_size - 1, 0)  # takes in the remainder
        return Groups(np.minimum(self.groups.starts // self._pool_size, last)[self.groups.index])

    @cached_property
    def _around_pool(self) -> np.ndarray:
        return self._pools.centre(self.values)


def _of_actions(rows: pa.Table, space: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The default features."""
    actions = matrix(rows["action"]).astype(np.float64)
    following = successors(rows)
    previous = np.full(actions.shape, np.nan)
    previous[following[following >= 0]] = actions[following >= 0]
    previous[rows["resets"].to_numpy() > 0] = np.nan
    change = np.abs(actions - previous).mean(1)
    if "n" in space:
        values = range(space["start"], space["start"] + min(space["n"], MOST_ACTIONS))
        columns = {f"action={value}": 1.0 * (actions[:, 0] == value) for value in values}
        columns["action_switch"] = np.sign(change)
    else:
        columns = {f"action[{i}]": column for i, column in enumerate(actions.T[:MOST_ACTIONS])}
        columns |= {"action_size": np.abs(actions).mean(1), "action_change": change}
    reward = floats(rows["reward"])
    return columns | {"reward/env": np.where(np.isfinite(reward), reward, np.nan)}
