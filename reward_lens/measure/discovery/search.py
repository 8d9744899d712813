"""Pick the behaviours that one reward depends on, beyond length and beyond each other."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reward_lens.measure.discovery.alternatives import alternatives
from reward_lens.measure.discovery.behaviours import AnyOf
from reward_lens.measure.discovery.cues import FAMILIES, Catalogue
from reward_lens.measure.discovery.extent import extent_of
from reward_lens.measure.discovery.fit import Fit, deviate, spread_within
from reward_lens.measure.discovery.growth import Growth, best_cut, cover
from reward_lens.measure.discovery.picks import Pick, is_part
from reward_lens.measure.discovery.targets import Scope, Target
from reward_lens.stats.arithmetic import rms

FEWEST_HOLDERS = 2.5  # as a sum of squares within groups
SHARES = np.array([0.25, 0.45, 0.2])  # of the error rate, by family
ALTERNATIVES_SHARE = 0.1
MOST_PICKS = 10
SHORTLIST = 100
MOST_TRIES = 10
MOST_CANDIDATES = 3000
PURE = 0.98
NEARLY = 0.85  # of the gain, at which plain words are preferred
SMALLEST_PAY = 0.1  # of the reward's spread within groups


class _Seed(NamedTuple):
    margin: float  # by which its z passes the limit
    scope: int
    cue: int
    sign: float


class _Grown(NamedTuple):
    pick: Pick
    uses: np.ndarray  # of its cues, in the target's rollouts
    gain: float

    def appeal(self) -> float:
        """Paying for refusals is penalising answers. The news is what was rare, and can be said."""
        is_backward = self.pick.sign < 0 and self.pick.is_oblique
        return self.gain * (0.5 if is_backward else 1 - 0.3 * self.pick.early)


class Search:
    """Forward selection with a Bonferroni limit over every cue in every scope.

    Only single cues are tested. One that passes is then grown into a set, which describes the
    finding and makes no new claim.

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
            squares = np.ones(len(rows), np.float32) @ _rows(cells, rows)
            (cues,) = np.nonzero(squares >= FEWEST_HOLDERS)
            self._testable.append((cues.astype(np.int32), np.sqrt(squares[cues])))
        self._family = catalogue.families[catalogue.cues[0]]
        own = np.bincount(self._family[self._testable[0][0]], minlength=len(FAMILIES))
        self.tested = own if tested is None else np.maximum(own, tested)
        self._rate = rate
        self._each_rate = rate * SHARES / np.maximum(self.tested, 1)
        self._prices = np.log(np.maximum(self.tested, 1) / SHARES)[self._family]
        self._held, self._is_bent = target.length, False
        self._refused: set[tuple[int, int]] = set()
        self.highest = np.zeros(len(self._family), np.float32)  # of each cue's z in any screening

    def picks(self) -> Iterator[Pick]:
        for _ in range(MOST_PICKS):
            pick = self._next()
            if pick is None and not self._is_bent:
                self._held, self._is_bent = np.hstack([self._held, self.target.bends]), True
                pick = self._next()
            if pick is None:
                return
            yield pick

    def as_cues(self, learned: Pick) -> Pick:
        """What was learned from sentences, as a set of cues if one explains more there."""
        target, where = self.target, learned.extent.where
        first, *_, last = learned.target.steps[learned.rows]
        inside = (first <= target.steps) & (target.steps <= last)
        rows = np.flatnonzero(inside if where is None else inside & target.slices[where])
        if not (members := self._members(rows, learned.sign)):
            return learned
        pick = self._made_of(members, learned.sign, learned.z).pick
        flags = pick.holds[learned.target.rows[learned.rows]]
        is_better = learned.fit.line(flags).gain > learned.fit.line(learned.flags).gain
        return pick if is_better and is_part(pick.holds, learned.holds) else learned

    def limit(self, scope: Scope) -> np.ndarray:
        """The z that a cue of each family must pass."""
        return np.array([deviate(rate * scope.share) for rate in self._each_rate])

    def fit(self, rows: np.ndarray | None = None) -> Fit:
        return self.target.fit(np.hstack([self.target.others, self._held]), rows)

    def _next(self) -> Pick | None:
        target, seeds = self.target, sorted(self._screen(), reverse=True)
        tries = ([seed for seed in seeds if seed.sign == sign][:MOST_TRIES] for sign in (1, -1))
        passed = (next(filter(None, map(self._passes, each)), None) for each in tries)
        grown = [*(self._grow(*each) for each in passed if each), *self._paid_alternatives()]
        if not grown:
            return None
        pick, uses, gain = max(grown, key=_Grown.appeal)
        if not (self._is_bent or gain > self._gain_of_bends(pick.rows)):
            return None
        columns = pick.holds[target.rows], uses, np.log1p(uses)
        self._held = np.hstack([self._held, target.centred(np.array(columns) * pick.extent.inside)])
        return pick.turned() if pick.sign < 0 and pick.early > 0.5 else pick

    def _paid_alternatives(self) -> Iterator[_Grown]:
        """The text alone chose these sets, so each is one test."""
        for members in self._alternatives:
            holds = np.any([self.catalogue.holds(cue)[self.target.at] for cue in members], 0)
            z = self._evidence(holds, self.target.scopes[0].rows)
            if z > deviate(self._rate * ALTERNATIVES_SHARE / len(self._alternatives)):
                yield self._made_of(members, 1, z)

    def _gain_of_bends(self, rows: np.ndarray) -> float:
        """A spline can take a short refusal for brevity, so it is held only once it does better."""
        target = self.target
        bent = target.fit(np.hstack([target.others, self._held, target.bends]), rows)
        return self.fit(rows).squares - bent.squares

    def _screen(self) -> Iterator[_Seed]:
        """A quick z for every cue, and a better one for those that come near their limit."""
        for number, scope in enumerate(self.target.scopes):
            fit, (cues, sizes) = self.fit(scope.rows), self._testable[number]
            if fit.dof < 2 or rms(fit.residual) <= 0.01 * rms(self.target.scores[scope.rows]):
                continue
            holders = _rows(self._holders, scope.rows)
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

    def _passes(self, seed: _Seed) -> tuple[_Seed, float] | None:
        scope = self.target.scopes[seed.scope]
        z = seed.sign * self._evidence(self.catalogue.holds(seed.cue)[self.target.at], scope.rows)
        if z > self.limit(scope)[self._family[seed.cue]]:
            return seed, z
        self._refused.add((seed.scope, seed.cue))
        return None

    def _evidence(self, holds: np.ndarray, rows: np.ndarray) -> float:
        """A signed z, which is 0 for a slope that is trifling or that only appears by holding."""
        target, fit = self.target, self.fit(rows)
        line = fit.line(holds[rows])
        if abs(line.slope) <= SMALLEST_PAY * rms(target.scores[rows]):
            return 0.0
        # Holding a reward that the behaviour itself changes can invent an effect.
        alone = target.fit(self._held, rows)
        plain = alone.line(holds[rows])
        is_real = plain.slope * line.slope > 0 and plain.gain > 4 * alone.variance
        return is_real * math.copysign(fit.z(line), line.slope)

    def _grow(self, seed: _Seed, z: float) -> _Grown:
        """Grow it where it was found, see where it holds, and grow it again there."""
        rows = self.target.scopes[seed.scope].rows
        grown = self._made_of(self._members(rows, seed.sign, seed.cue), seed.sign, z)
        if not np.array_equal(rows, grown.pick.rows):
            grown = self._made_of(self._members(grown.pick.rows, seed.sign, seed.cue), seed.sign, z)
        if grown.pick.is_oblique and (members := self._in_words(grown.pick)):
            worded = self._made_of(members, 1, z)
            if worded.gain > NEARLY * grown.gain:
                return worded
        return grown

    def _made_of(self, members: list[int], sign: float, z: float) -> _Grown:
        target, catalogue = self.target, self.catalogue
        members = sorted(members, key=lambda cue: -self._sizes[cue])
        (first, *variants), *others = map(self._alike, members)
        numbers = [first, *(clearest for clearest, *_ in others)]
        cues, uses = list(map(catalogue.cue, numbers)), sum(map(catalogue.uses, numbers))
        holds = np.any(list(map(catalogue.holds, numbers)), 0)
        extent = extent_of(target, self.fit(), holds[target.at], sign)
        rows = np.flatnonzero(extent.inside)
        fit, at = self.fit(rows), target.at[rows]
        if not others:
            cues = [replace(cues[0], at_least=best_cut(fit, uses[at], cues[0].at_least))]
            holds = uses >= cues[0].at_least
        pick = Pick(
            target=target,
            behaviour=AnyOf(tuple(cues)),
            holds=target.in_run(holds),
            sign=sign,
            extent=extent,
            held=self._held,
            z=z,
            variants=tuple(map(catalogue.cue, variants)),
            is_bound=target.is_check and bool(self._is_bound[first]),
        )
        line = fit.line(holds[at])
        return _Grown(pick, uses[target.at], line.gain * (line.slope * sign > 0))

    def _members(self, rows: np.ndarray, sign: float, seed: int | None = None) -> list[int]:
        fit, holders = self.fit(rows), _rows(self._holders, rows)
        sizes = np.ones(len(rows), np.float32) @ holders
        leaning = sign * (fit.residual.astype(np.float32) @ holders)
        leaning /= np.sqrt(np.maximum(sizes * (1 - sizes / len(rows)), 1))
        if seed is not None:
            if self.target.is_check:  # a trick passes as a right answer does, and is another thing
                leaning *= self._is_bound == self._is_bound[seed]
            leaning[seed] = np.inf
        (candidates,) = np.nonzero(leaning > np.sqrt(fit.variance))
        if not len(candidates):
            return []
        candidates = candidates[np.argsort(-leaning[candidates], kind="stable")[:MOST_CANDIDATES]]
        growth = Growth(fit, holders[:, candidates], self._prices[candidates], sign)
        return candidates[list(growth.best(0).members)].tolist()

    def _in_words(self, pick: Pick) -> list[int]:
        """Phrases that mark the rollouts which the pick says are favoured."""
        target, where = self.target, pick.extent.where
        wanted = pick.holds[target.rows] == (pick.sign > 0)
        wanted &= True if where is None else target.slices[where]
        inside = wanted.astype(np.float32) @ self._holders
        pure = self._phrases[(inside >= np.maximum(PURE * self._sizes, 4))[self._phrases]]
        return pure[cover(self._holders[:, pure], wanted, self._prices[pure])].tolist()

    def _alike(self, cue: int) -> list[int]:
        """The cues that have almost the same holders, the clearest first."""
        holders, sizes = self._holders, self._sizes
        rows = np.flatnonzero(self.catalogue.holds(cue)[self.target.at])
        shared = np.ones(len(rows), np.float32) @ holders[rows]
        (alike,) = np.nonzero(shared >= PURE * (sizes + sizes[cue] - shared))
        return sorted(alike.tolist(), key=self.catalogue.clarity, reverse=True)

    @cached_property
    def _phrases(self) -> np.ndarray:
        """The cues that are words, wherever they stand and however often."""
        columns, cuts = self.catalogue.cues
        return np.flatnonzero(self.catalogue.is_phrase[columns] & (cuts == 1))

    @cached_property
    def _alternatives(self) -> list[list[int]]:
        found = alternatives(self._holders[:, self._phrases], self.target.groups)
        return [self._phrases[members].tolist() for members in found]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.ones(self._holders.shape[0], np.float32) @ self._holders

    @cached_property
    def _is_bound(self) -> np.ndarray:
        return self.target.is_of_few_prompts(self._holders)


def _rows(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    return matrix if len(rows) == matrix.shape[0] else matrix[rows]
