"""The stretches of a run over which the rewards were turned into advantages in one way."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from reward_lens.record.settings import Settings
from reward_lens.wording.notes import changes, say

MOST_REWEIGHTINGS = 8  # beyond this they are a schedule, and no stretch would be long enough


class Stretch(NamedTuple):
    """`start` and `stop` are the steps of its first and last rollouts."""

    start: int
    stop: int
    rows: slice
    settings: Settings


def split_run(
    steps: np.ndarray, weights: np.ndarray, rewards: Sequence[str], settings: Mapping[int, Settings]
) -> tuple[list[Stretch], list[str]]:
    """The stretches, and notes on the weights. The record's own notes tell of other changes.

    Args:
        steps, weights: Each rollout's.
        settings: Those that held from each step on.
    """
    (firsts,) = np.nonzero(np.diff(steps, prepend=-1))
    marked = np.nan_to_num(weights[firsts], nan=math.inf)
    reweighted = firsts[1:][(marked[1:] != marked[:-1]).any(1)].tolist()
    notes = []
    if len(reweighted) > MOST_REWEIGHTINGS:
        notes, reweighted = [say("scheduled_weights", count=len(reweighted))], []
    for row in reweighted:
        notes += changes(int(steps[row]), *(_named(weights[r], rewards) for r in (row - 1, row)))
    resumed = (
        int(steps.searchsorted(step))
        for (_, before), (step, after) in pairwise(settings.items())
        if _recipe(before) != _recipe(after)
    )
    stretches = []
    for first, stop in pairwise(sorted({0, *reweighted, *resumed, len(steps)})):
        last = int(steps[stop - 1])
        own = settings[max((step for step in settings if step <= last), default=min(settings))]
        stretches.append(Stretch(int(steps[first]), last, slice(first, stop), own))
    if stretches[1:]:
        notes.append(say("stretches", count=len(stretches)))
    return stretches, notes


def _recipe(settings: Settings) -> tuple[object, ...]:
    return settings.scaling, settings.length_cap, settings.masks_truncated


def _named(weights: np.ndarray, rewards: Sequence[str]) -> dict[str, float]:
    pairs = zip(rewards, weights.tolist(), strict=True)
    return {f"the weight of {name}": weight for name, weight in pairs if not math.isnan(weight)}
