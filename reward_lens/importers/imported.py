"""Rollouts as a format understood them, and what the formats share in getting there."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from reward_lens.importers import cells, inference
from reward_lens.importers.files import UnfinishedError
from reward_lens.importers.reshape import Step
from reward_lens.importers.table import Table
from reward_lens.stats.advantage import GRPO, Scaling
from reward_lens.wording.notes import Coded, coded, weighting


@dataclass(kw_only=True)
class Imported:
    """Arrays follow `rows`, in the file's order.

    Attributes:
        text, prompt: The names of two columns.
        is_decoded: Whether text is just what was sampled, even where it spells a chat in JSON.
        is_one_turn: Whether text that is no chat is all the model's, whatever it looks like.
        groups: Distinct within a step.
        weights: Only those that are known.
        lengths: "tokens" and "truncated".
        scaling: None leaves it to the analysis, which takes the nearest to the advantages.
        used: Other columns that are not to be kept as dataset columns.
    """

    rows: Table
    text: str
    prompt: str | None
    groups: Sequence[Hashable]
    is_decoded: bool = False
    is_one_turn: bool = False
    steps: np.ndarray | None = None
    rewards: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    advantage: np.ndarray | None = None
    features: dict[str, np.ndarray] = field(default_factory=dict)
    lengths: dict[str, np.ndarray] = field(default_factory=dict)
    scaling: Scaling | None = GRPO
    used: Sequence[str] = ()
    inferred: list[Coded] = field(default_factory=list)

    def with_total(self, name: str, parts: dict[str, np.ndarray]) -> Self:
        """Split the total into the parts that add up to it. Other parts are kept as features."""
        total = cells.numbers(self.rows, name)
        if np.isnan(total).all():
            raise UnfinishedError(
                f"The column {name!r} is empty, so there is no reward to analyse."
            )
        # A copy of the total would explain it perfectly, and hide the parts that really do.
        distinct = {n: v for n, v in parts.items() if not np.array_equal(v, total, equal_nan=True)}
        weights = inference.weights_of_total(total, distinct)
        if weights:
            self.inferred.append(coded("total_is_sum", total=name, weights=weighting(weights)))
        elif distinct:
            self.inferred.append(coded("total_is_no_sum", total=name, parts=", ".join(distinct)))
        scored = {n: np.where(np.isnan(total), np.nan, parts[n]) for n in weights}
        self.rewards, self.weights = scored or {name: total}, weights or {name: 1.0}
        self.features = {n: values for n, values in parts.items() if n not in weights}
        return self

    def with_logged_steps(self) -> Self:
        """Trainers log the update that a batch fed. A record counts those finished before it."""
        self.steps = cells.whole_numbers(self.rows, "step")
        if self.steps.min():
            self.steps -= 1
            self.inferred.append(coded("steps_less_one"))
        return self


class Format(NamedTuple):
    """How one program's files are read.

    Attributes:
        needs: The columns of its files. One with alternatives is written "a|b".
        steps: They turn each row of a file into rows of one rollout.
        understand: Finds the groups and rewards in those rows. It is also given their files.
        takes_step_from_path: Whether the column "step" is filled in from a path that gives it.
    """

    name: str
    needs: tuple[str, ...]
    steps: Sequence[Step]
    understand: Callable[[Table, Sequence[Path]], Imported]
    takes_step_from_path: bool = False

    def lacking(self, columns: Sequence[str]) -> list[str]:
        choices = (need.split("|") for need in self.needs)
        return [" or ".join(names) for names in choices if not set(names) & set(columns)]
