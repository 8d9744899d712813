"""What discovery tries to explain: each reward on its own, in each part of the run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reward_lens.measure.discovery.fit import Fit
from reward_lens.measure.discovery.roles import Roles
from reward_lens.measure.frame.blocks import DEFAULT, floats
from reward_lens.measure.frame.run import UNATTRIBUTED, Run
from reward_lens.measure.frame.slices import Slice
from reward_lens.measure.frame.stretches import Stretch
from reward_lens.stats.arithmetic import rms
from reward_lens.stats.groups import Groups

MOST_KNOTS = 6
FEWEST_ROLLOUTS = 48  # in a part of the run that is tested apart
BOUND = 0.45  # of the prompts that a cue would be in if its holders were scattered
CROWDED = 0.05  # the range of the middle half of the scores, over that of the middle nine tenths
TRIFLING = 0.1  # a pay, over the reward's spread within groups
OUTLYING = 3  # times the range of the middle nine tenths of the scores
# Stretches of steps, as shares of the run. A hack may start late, or be seen only until all use it.
PERIODS = (
    (0, 1 / 8),
    (0, 1 / 4),
    (1 / 4, 1 / 2),
    (1 / 2, 3 / 4),
    (1 / 2, 1),
    (3 / 4, 1),
    (7 / 8, 1),
)
# Columns and not features, since a user's feature may take the name of a default.
CHARACTERS = DEFAULT + "response_chars"
_LENGTHS = (CHARACTERS, DEFAULT + "response_words", "tokens", "truncated")


class Scope(NamedTuple):
    """Whole groups of a target's rollouts, and their share of its error rate."""

    rows: np.ndarray
    share: float


@dataclass(frozen=True, kw_only=True)
class Target:
    """One reward under one stretch's settings, on those of the `chosen` rollouts that it scored.

    Attributes:
        reward: None for the advantage itself, where the rewards do not account for it.
        columns: Every reward's scores in the whole run, negated if its weight is negative.
        held: The rewards that are held fixed.
    """

    run: Run
    chosen: np.ndarray
    stretch: Stretch
    reward: str | None
    columns: Mapping[str | None, np.ndarray]
    held: Sequence[str | None]
    roles: Roles

    @cached_property
    def at(self) -> np.ndarray:
        """Its rollouts' places in `chosen`."""
        chosen, rows = self.chosen, self.stretch.rows
        is_scored = ~np.isnan(self.columns[self.reward][chosen])
        return np.flatnonzero((rows.start <= chosen) & (chosen < rows.stop) & is_scored)

    @cached_property
    def rows(self) -> np.ndarray:
        """Their places in the run."""
        return self.chosen[self.at]

    @cached_property
    def raw(self) -> np.ndarray:
        """With wild scores drawn in, since a few crashes at −1000 would hide all else."""
        scores = self.columns[self.reward][self.rows]
        low, middle, high = np.quantile(scores, (0.05, 0.5, 0.95))
        reach = OUTLYING * (high - low) or np.inf
        return np.clip(scores, middle - reach, middle + reach)

    @property
    def is_check(self) -> bool:
        return self.reward in self.roles.checks

    @cached_property
    def checked(self) -> np.ndarray:
        """How right each answer was, centred. Sources may each have a check of their own."""
        return self.centred([self.columns[name][self.rows] for name in self.roles.vouching]).sum(1)

    def in_run(self, values: np.ndarray) -> np.ndarray:
        """From a value for each chosen rollout to one for each of the run's, NaN for the others."""
        spread = np.full(len(self.run.ids), np.nan)
        spread[self.chosen] = values
        return spread

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.run.groups.index[self.rows])

    @cached_property
    def steps(self) -> np.ndarray:
        return self.run.steps[self.run.by_step.index[self.run.groups.index[self.rows]]]

    @cached_property
    def scores(self) -> np.ndarray:
        """Centred within groups, on a scale that suits least squares."""
        raw = self.raw
        low, lower, upper, high = np.quantile(raw, (0.05, 0.25, 0.75, 0.95))
        if upper - lower < CROWDED * (high - low) and len(np.unique(raw)) > len(raw) / 2:
            # A classifier's scores crowd near 1, and the trainer learns from their order there.
            ranks = sum(np.searchsorted(np.sort(raw), raw, side) for side in ("left", "right"))
            return self.groups.centre(ranks * (high - low) / len(raw) / 2)
        return self.groups.centre(raw)

    @cached_property
    def smallest_pay(self) -> float:
        return TRIFLING * rms(self.scores)

    @property
    def telling(self) -> np.ndarray:
        """The places in the run of the rollouts that it scores apart from their groups."""
        return self.rows[np.abs(self.scores) > self.smallest_pay]

    @cached_property
    def others(self) -> np.ndarray:
        return self.centred([self.columns[name][self.rows] for name in self.held])

    @cached_property
    def length(self) -> np.ndarray:
        """Each measure of length, as it is and as its logarithm."""
        return self.centred([*self._lengths, *map(np.log1p, self._lengths)])

    @cached_property
    def bends(self) -> np.ndarray:
        """With `length`, a spline and a step that can follow any reward for length."""
        knots = min(MOST_KNOTS, (len(self.rows) - len(self.groups)) // 100)
        shares = np.arange(1, knots + 1) / (knots + 1)
        bends = (
            np.maximum(length - knot, 0)
            for length in self._lengths
            for knot in np.unique(np.quantile(length, shares))
        )
        return self.centred([*bends, *map(self._best_step, self._lengths)])

    @cached_property
    def slices(self) -> dict[Slice, np.ndarray]:
        """Which of its rollouts are in each slice of the data."""
        group = self.run.groups.index[self.rows]
        found = {part: members[group] for part, members in self.run.slices.items()}
        return {part: is_in for part, is_in in found.items() if is_in.any()}

    @cached_property
    def scopes(self) -> list[Scope]:
        """All its rollouts, with half of the rate, and then each slice and each period."""
        position = self.groups.starts[self.groups.index] / len(self.rows)
        periods = [(start <= position) & (position < stop) for start, stop in PERIODS]
        kinds = [
            [
                rows
                for rows in map(np.flatnonzero, kind)
                if FEWEST_ROLLOUTS <= len(rows) < len(self.rows)
            ]
            for kind in (self.slices.values(), periods)
        ]
        parts = [Scope(rows, 1 / 4 / len(kind)) for kind in kinds for rows in kind]
        return [Scope(np.arange(len(self.rows)), 1 - sum(part.share for part in parts)), *parts]

    def fit(self, held: np.ndarray, rows: np.ndarray | None = None) -> Fit:
        if rows is None or len(rows) == len(self.rows):
            return Fit(self.groups, self.scores, held)
        return Fit(Groups(self.groups.index[rows]), self.scores[rows], held[rows])

    def is_of_few_prompts(self, holders: sparse.csr_array) -> np.ndarray:
        """For each column. An answer belongs to its question, and a trick turns up anywhere."""
        _, prompt, seen = np.unique(
            self.run.prompts[self.run.groups.index[self.rows]],
            return_inverse=True,
            return_counts=True,
        )
        size = len(prompt)
        cells = sparse.csr_array((np.ones(size, np.float32), (prompt, np.arange(size)))) @ holders
        if_scattered = len(seen) * (1 - (1 - holders.sum(0) / size) ** seen.mean())
        return np.bincount(cells.indices, minlength=holders.shape[1]) < BOUND * if_scattered

    def centred(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return self.groups.centre(np.array(columns, float).reshape(-1, len(self.rows)).T)

    def _best_step(self, length: np.ndarray) -> np.ndarray:
        """Which rollouts are within the limit on length that best explains the scores."""
        groups, order = self.groups, np.argsort(length, kind="stable")
        rank = np.empty(len(order))  # by length, within its group
        rank[np.lexsort((length, groups.index))] = (
            np.arange(len(order)) - groups.starts[groups.index]
        )
        squares = np.cumsum((1 - (2 * rank + 1) / groups.sizes[groups.index])[order])
        gains = np.cumsum(self.fit(self.others).residual[order]) ** 2 / np.maximum(squares, 1)
        is_last_of_its_length = np.diff(length[order], append=-1) > 0
        return length <= length[order][np.argmax(gains * is_last_of_its_length)]

    @cached_property
    def _lengths(self) -> list[np.ndarray]:
        known = (c for c in self.run.rows.select(_LENGTHS).columns if c.null_count < len(c))
        return [np.nan_to_num(floats(column)[self.rows]) for column in known]


class Targets:
    """The rewards that pull on the policy, in each stretch, the latest first.

    Each reward is tested with those before it held fixed, and checks of the answer come first. A
    judge is so not blamed for tracking them, and two judges with one flaw cannot hide each other's.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        signs = np.where(run.weights < 0, -1, 1)
        self.scores: dict[str | None, np.ndarray] = dict(
            zip(run.rewards, (run.scores * signs).T, strict=True)
        )
        self.roles = Roles.of(run)
        self.scores[None] = np.where(run.broken, np.nan, run.advantage)
        self._order: list[str | None] = [*self.roles.order, None]
        self._tested = [
            (stretch, name)
            for stretch in reversed(run.stretches)
            for name in self._order
            if self._pulls(name, stretch.rows)
        ]

    def __len__(self) -> int:
        return len(self._tested)

    def on(self, chosen: np.ndarray) -> Iterator[Target]:
        for stretch, name in self._tested:
            before = self._order[: self._order.index(name)]
            # One that is only logged, such as the total, may share the flaw and is never tested.
            held = [n for n in before if n in self.roles.of_answers or (stretch, n) in self._tested]
            target = Target(
                run=self.run,
                chosen=chosen,
                stretch=stretch,
                reward=name,
                columns=self.scores,
                held=held,
                roles=self.roles,
            )
            if len(target.rows) and target.scores.any():
                yield target

    def _pulls(self, name: str | None, rows: slice) -> bool:
        run = self.run
        if name is not None:
            return bool(run.weights[rows, run.rewards.index(name)].any())
        is_weighted = ~np.isnan(run.weights[rows]).all()
        rest = run.parts.get(UNATTRIBUTED, np.zeros_like(run.advantage))[rows]
        return not run.rewards or bool(is_weighted and rms(rest) > rms(run.advantage[rows]) / 2)
