"""A behaviour that has passed its test, before it is put into words."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from reward_lens.measure.discovery.behaviours import AnyOf, Behaviour
from reward_lens.measure.discovery.cues import Cue
from reward_lens.measure.discovery.extent import Extent
from reward_lens.measure.discovery.fit import Fit
from reward_lens.measure.discovery.targets import Target


@dataclass(frozen=True, kw_only=True, eq=False)
class Pick:
    """A behaviour that the target pays for, if `sign` is 1, or penalises.

    Attributes:
        holds: 1 or 0 for each of the run's rollouts, and NaN for one that was not read.
        uses: How often each has its cues, likewise.
        held: What was held fixed in its test, besides the other rewards.
        z: The evidence, before the correction for the number of tests.
        variants: Other cues that mark the same rollouts.
        is_bound: Whether its cues belong to a few prompts, as answers do. Only a check's picks say.
        is_per_use: Whether each use of its phrase is paid for, and not having it.
    """

    target: Target
    behaviour: Behaviour
    holds: np.ndarray
    uses: np.ndarray
    sign: float
    extent: Extent
    held: np.ndarray
    z: float
    variants: tuple[Cue, ...] = ()
    is_bound: bool = False
    is_per_use: bool = False

    @cached_property
    def rows(self) -> np.ndarray:
        """The places, among the target's rollouts, of those where and while it is paid."""
        return np.flatnonzero(self.extent.inside)

    @cached_property
    def flags(self) -> np.ndarray:
        """Which of those show it."""
        return self.holds[self.target.rows[self.rows]] > 0

    @cached_property
    def fit(self) -> Fit:
        return self.target.fit(np.hstack([self.target.others, self.held]), self.rows)

    @property
    def cues(self) -> tuple[Cue, ...]:
        return self.behaviour.cues if isinstance(self.behaviour, AnyOf) else ()

    @property
    def early(self) -> float:
        return float(self.flags[: len(self.flags) // 3 + 1].mean())

    @property
    def is_absence(self) -> bool:
        return isinstance(self.behaviour, AnyOf) and self.behaviour.absent

    @property
    def is_unpaid_elsewhere(self) -> bool:
        """Whether it is paid in one slice, although it is common outside it."""
        holds, where = self.holds[self.target.rows], self.extent.where
        return where is not None and holds @ self.target.slices[where] < 0.7 * holds.sum()

    @property
    def is_plain(self) -> bool:
        first = self.cues[0]
        return first.family == "shapes" or (first.is_worded and not first.place)

    @property
    def is_oblique(self) -> bool:
        """Whether it may stand in for something said, as a full stop does for a last remark."""
        return self.is_unpaid_elsewhere or not self.is_plain or (self.sign < 0 and self.early > 0.5)

    def columns(self, target: Target) -> np.ndarray:
        """What to hold fixed so that it is not found again."""
        uses = self.uses[target.rows]
        return np.array([self.holds[target.rows], uses, np.log1p(uses)])

    def turned(self) -> Pick:
        """A penalty on what most completions do, as pay for not doing it."""
        assert isinstance(self.behaviour, AnyOf)
        behaviour = replace(self.behaviour, absent=True)
        return replace(self, behaviour=behaviour, holds=1 - self.holds, sign=-self.sign)


def is_part(holds: np.ndarray, of: np.ndarray) -> bool:
    """Whether one behaviour is much the same as another, a part of it, or its opposite."""
    is_known = ~np.isnan(holds + of * 1.0)
    holds, of = holds[is_known] > 0, of[is_known] > 0
    if not (holds.std() and of.std()):
        return False
    lift = of[holds].mean() - of[~holds].mean()
    return bool(lift > 0.5 * (1 - of.mean()) or abs(np.corrcoef(holds, of)[0, 1]) > 0.4)
