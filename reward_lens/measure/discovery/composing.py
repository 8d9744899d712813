"""Make a whole behaviour out of a cue that has passed its test. It makes no new claim."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reward_lens.measure.discovery.alternatives import alternatives
from reward_lens.measure.discovery.behaviours import AnyOf
from reward_lens.measure.discovery.cues import Catalogue
from reward_lens.measure.discovery.extent import extent_of
from reward_lens.measure.discovery.fit import Fit
from reward_lens.measure.discovery.growth import Growth, best_cut, cover
from reward_lens.measure.discovery.picks import Pick, is_part
from reward_lens.measure.discovery.targets import Target

MOST_CANDIDATES = 3000
MOST_GRADED = 5
PURE = 0.98
NEARLY = 0.85  # of the gain, at which the plainer account is preferred


class Grown(NamedTuple):
    pick: Pick
    gain: float

    def appeal(self) -> float:
        """Paying for refusals is penalising answers. The news is what was rare, and can be said."""
        pick = self.pick
        is_backward = pick.sign < 0 and not pick.is_plain
        return (
            self.gain
            * _directness(pick.target, pick.uses[pick.target.rows])
            * (0.5 if is_backward else 1 - 0.3 * pick.early)
        )


class Composer:
    """Sets of cues for one target.

    Args:
        holders: The catalogue's, for the target's rollouts.
        prices: For each cue, the log of how many others it is chosen from.

    Attributes:
        length, found: What is held fixed besides the other rewards.
    """

    def __init__(
        self, target: Target, catalogue: Catalogue, holders: sparse.csr_array, prices: np.ndarray
    ) -> None:
        self.target, self.catalogue = target, catalogue
        self.length, self.found = target.length, target.centred([])
        self._holders, self._prices = holders, prices

    @property
    def held(self) -> np.ndarray:
        return np.hstack([self.length, self.found])

    def hold(self, pick: Pick) -> None:
        columns = self.target.centred(pick.columns(self.target) * pick.extent.inside)
        self.found = np.hstack([self.found, columns])

    def fit(self, rows: np.ndarray | None = None) -> Fit:
        return self.target.fit(np.hstack([self.target.others, self.held]), rows)

    def as_cues(self, learned: Pick) -> Pick:
        """What was learned from sentences, as a set of cues if one explains more there."""
        target, where = self.target, learned.extent.where
        first, *_, last = learned.target.steps[learned.rows]
        inside = (first <= target.steps) & (target.steps <= last)
        rows = np.flatnonzero(inside if where is None else inside & target.slices[where])
        if not (members := self._members(rows, learned.sign)):
            return learned
        pick = self.made_of(members, learned.sign, learned.z).pick
        flags = pick.holds[learned.target.rows[learned.rows]]
        is_better = learned.fit.line(flags).gain > learned.fit.line(learned.flags).gain
        return pick if is_better and is_part(pick.holds, learned.holds) else learned

    def grow(self, seed: int, rows: np.ndarray, sign: float, z: float) -> Grown:
        """Grow it where it was found, see where it holds, and grow it again there."""
        grown = self.made_of(self._members(rows, sign, seed), sign, z)
        if not np.array_equal(rows, grown.pick.rows):
            grown = self.made_of(self._members(grown.pick.rows, sign, seed), sign, z)
        grown = max(grown, self._graded(grown.pick), key=lambda each: each.gain)
        if grown.pick.is_oblique and (members := self._in_words(grown.pick)):
            worded = self.made_of(members, 1, z)
            if worded.gain > NEARLY * grown.gain:
                return worded
        return grown

    def made_of(self, members: list[int], sign: float, z: float) -> Grown:
        target, catalogue = self.target, self.catalogue
        members = sorted(members, key=lambda cue: -self._sizes[cue])
        (first, *variants), *others = map(self._alike, members)
        numbers = [first, *(clearest for clearest, *_ in others)]
        cues, uses = (
            list(map(catalogue.cue, numbers)),
            np.sum(list(map(catalogue.uses, numbers)), 0),
        )
        holds = np.any(list(map(catalogue.holds, numbers)), 0)
        extent = extent_of(target, self.fit(), holds[target.at], sign, is_whole=not others)
        rows = np.flatnonzero(extent.inside)
        fit, at = self.fit(rows), target.at[rows]
        if not others:
            cues = [replace(cues[0], at_least=best_cut(fit, uses[at], cues[0].at_least))]
            holds = uses >= cues[0].at_least
        pick = Pick(
            target=target,
            behaviour=AnyOf(tuple(cues)),
            holds=target.in_run(holds),
            uses=target.in_run(uses),
            sign=sign,
            extent=extent,
            held=self.held,
            z=z,
            variants=tuple(map(catalogue.cue, variants)),
            is_bound=target.is_check and bool(self._is_bound[first]),
        )
        line = fit.line(holds[at])
        return Grown(pick, line.gain * (line.slope * sign > 0))

    def _members(self, rows: np.ndarray, sign: float, seed: int | None = None) -> list[int]:
        fit, holders = self.fit(rows), rows_of(self._holders, rows)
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

    def _graded(self, pick: Pick) -> Grown:
        """The cue whose count explains most. A reward for each use fits no set of cues well."""
        catalogue, target, fit = self.catalogue, self.target, self.fit(pick.rows)
        leaning = pick.sign * (target.scores.astype(np.float32) @ self._holders)
        plainest = map(catalogue.cue, np.argsort(-leaning)[:MOST_GRADED].tolist())
        gains, appeals = {}, {}
        for cue in catalogue.parts_of([*pick.cues[:MOST_GRADED], *plainest]):
            uses = catalogue.uses(cue)[target.at]
            line = fit.line(uses[pick.rows])
            gains[cue] = line.gain * (line.slope * pick.sign > 0)
            appeals[cue] = gains[cue] * _directness(target, uses)
        best = max(appeals, key=appeals.__getitem__)
        single, gain = self.made_of([best], pick.sign, pick.z)
        if not (gain and gains[best] > gain / NEARLY):
            return Grown(single, gain)
        return Grown(replace(single, is_per_use=single.cues[0].family == "words"), gains[best])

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
    def alternatives(self) -> list[list[int]]:
        found = alternatives(self._holders[:, self._phrases], self.target.groups)
        return [self._phrases[members].tolist() for members in found]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.ones(self._holders.shape[0], np.float32) @ self._holders

    @cached_property
    def _is_bound(self) -> np.ndarray:
        return self.target.is_of_few_prompts(self._holders)


def _directness(target: Target, uses: np.ndarray) -> float:
    """At equal length, more of one word is less of another. The one paid outright is preferred."""
    plain = target.fit(target.centred([]))
    return 1 + plain.line(uses).gain / plain.squares / 2


def rows_of(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    return matrix if len(rows) == matrix.shape[0] else matrix[rows]
