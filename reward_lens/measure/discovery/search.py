"""Pick the behaviours that one reward depends on, beyond length and beyond each other."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reward_lens.measure.discovery.composing import Composer, Grown, rows_of
from reward_lens.measure.discovery.cues import FAMILIES, Catalogue
from reward_lens.measure.discovery.fit import deviate, spread_within
from reward_lens.measure.discovery.picks import Pick
from reward_lens.measure.discovery.targets import Scope, Target
from reward_lens.stats.arithmetic import rms

FEWEST_HOLDERS = 2.5  # as a sum of squares within groups
SHARES = np.array([0.25, 0.45, 0.2])  # of the error rate, by family
ALTERNATIVES_SHARE = 0.1
MOST_PICKS = 10
SHORTLIST = 100
MOST_TRIES = 10
LENGTH_MATTERS = 60.0  # χ²
AS_LENGTH = 0.9  # of what length explains, from which a behaviour is the better account


class _Seed(NamedTuple):
    margin: float  # by which its z passes the limit
    scope: int
    cue: int
    sign: float


class Search:
    """Forward selection with a Bonferroni limit over every cue in every scope.

    Args:
        tested: How many cues of each family those in the catalogue were chosen from, if they were.
    """

    def __init__(
        self, target: Target, catalogue: Catalogue, rate: float, tested: np.ndarray | None = None
    ) -> None:
        self.target, self.catalogue = target, catalogue
        every = catalogue.holders
        self._holders = every if len(target.at) == every.shape[0] else every[target.at]
        cells = spread_within(self._holders, target.groups)
        self._testable = []
        for scope in target.scopes:
            rows = np.unique(target.groups.index[scope.rows])
            squares = np.ones(len(rows), np.float32) @ rows_of(cells, rows)
            (cues,) = np.nonzero(squares >= FEWEST_HOLDERS)
            self._testable.append((cues.astype(np.int32), np.sqrt(squares[cues])))
        self._family = catalogue.families[catalogue.cues[0]]
        own = np.bincount(self._family[self._testable[0][0]], minlength=len(FAMILIES))
        self.tested = own if tested is None else np.maximum(own, tested)
        self._rate = rate
        self._each_rate = rate * SHARES / np.maximum(self.tested, 1)
        prices = np.log(np.maximum(self.tested, 1) / SHARES)[self._family]
        self.composer, self._left = Composer(target, catalogue, self._holders, prices), MOST_PICKS
        self._refused: set[tuple[int, int]] = set()
        self.highest = np.zeros(len(self._family), np.float32)  # of each cue's z in any screening

    def picks(self) -> Iterator[Pick]:
        """Length is held as a line, then as a spline, and at last not at all.

        Either can take a short refusal for brevity. So short of the spline, a pick must explain
        about as much as the rest of the spline would.
        """
        target, composer = self.target, self.composer
        spline = np.hstack([target.length, target.bends])
        yield from self._picks_holding(target.length, spline, 1)
        yield from self._picks_holding(spline, spline, 0)
        composer.length = target.centred([])
        if self._gain_of(spline) > LENGTH_MATTERS * composer.fit().variance:
            yield from self._picks_holding(composer.length, spline, AS_LENGTH)
        composer.length = spline

    def limit(self, scope: Scope) -> np.ndarray:
        """The z that a cue of each family must pass."""
        return np.array([deviate(rate * scope.share) for rate in self._each_rate])

    def _picks_holding(
        self, length: np.ndarray, spline: np.ndarray, share: float
    ) -> Iterator[Pick]:
        self.composer.length, self._refused = length, set()
        while self._left and (grown := self._best()):
            pick, gain = grown
            # A count of common things can be length by another name, and so must do better.
            needed = max(share, 1.02) if share and pick.cues[0].at_least > 1 else share
            if gain < needed * self._gain_of(spline, pick.rows):
                return
            self._left -= 1
            self.composer.hold(pick)
            is_norm = pick.sign < 0 and pick.early > 0.5 and not pick.is_per_use
            yield pick.turned() if is_norm else pick

    def _best(self) -> Grown | None:
        seeds = sorted(self._screen(), reverse=True)
        tries = ([seed for seed in seeds if seed.sign == sign][:MOST_TRIES] for sign in (1, -1))
        passed = (next(filter(None, map(self._if_passing, each)), None) for each in tries)
        return max(
            [*filter(None, passed), *self._paid_alternatives()], key=Grown.appeal, default=None
        )

    def _paid_alternatives(self) -> Iterator[Grown]:
        """The text alone chose these sets, so each is one test."""
        for members in self.composer.alternatives:
            holds = np.any([self.catalogue.holds(cue)[self.target.at] for cue in members], 0)
            z = self._evidence(holds, self.target.scopes[0].rows)
            if z > deviate(self._rate * ALTERNATIVES_SHARE / len(self.composer.alternatives)):
                yield self.composer.made_of(members, 1, z)

    def _gain_of(self, columns: np.ndarray, rows: np.ndarray | None = None) -> float:
        target, composer = self.target, self.composer
        wider = target.fit(np.hstack([target.others, columns, composer.found]), rows)
        return composer.fit(rows).squares - wider.squares

    def _screen(self) -> Iterator[_Seed]:
        """A quick z for every cue, and a better one for those that come near their limit."""
        for number, scope in enumerate(self.target.scopes):
            fit, (cues, sizes) = self.composer.fit(scope.rows), self._testable[number]
            if fit.dof < 2 or rms(fit.residual) <= 0.01 * rms(self.target.scores[scope.rows]):
                continue
            holders = rows_of(self._holders, scope.rows)
            totals = (fit.residual.astype(np.float32) @ holders)[cues] / np.sqrt(fit.variance)
            rough, limit = np.abs(totals) / sizes, self.limit(scope)[self._family[cues]]
            self.highest[cues] = np.maximum(self.highest[cues], rough - bool(number) * 0.5)
            (near,) = np.nonzero(rough > 0.7 * limit)
            near = near[np.argsort(-rough[near] + limit[near])[:SHORTLIST]]
            if not len(near):
                continue
            squares = np.maximum(fit.own_squares(holders[:, cues[near]]), 1)
            margins = np.abs(totals[near]) / np.sqrt(squares) - limit[near]
            for margin, at in zip(margins.tolist(), near.tolist(), strict=True):
                if margin > 0 and (number, cues[at]) not in self._refused:
                    yield _Seed(margin, number, int(cues[at]), float(np.sign(totals[at])))

    def _if_passing(self, seed: _Seed) -> Grown | None:
        scope = self.target.scopes[seed.scope]
        z = seed.sign * self._evidence(self.catalogue.holds(seed.cue)[self.target.at], scope.rows)
        if z > self.limit(scope)[self._family[seed.cue]]:
            return self.composer.grow(seed.cue, scope.rows, seed.sign, z)
        self._refused.add((seed.scope, seed.cue))
        return None

    def _evidence(self, holds: np.ndarray, rows: np.ndarray) -> float:
        """A signed z, which is 0 for a slope that is trifling or that only appears by holding."""
        target, fit = self.target, self.composer.fit(rows)
        line = fit.line(holds[rows])
        if abs(line.slope) <= target.smallest_pay:
            return 0.0
        # Holding a reward that the behaviour itself changes can invent an effect.
        alone = target.fit(self.composer.held, rows)
        plain = alone.line(holds[rows])
        is_real = plain.slope * line.slope > 0 and plain.gain > 4 * alone.variance
        return is_real * math.copysign(fit.z(line), line.slope)
