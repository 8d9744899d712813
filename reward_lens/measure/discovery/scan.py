"""Pick the phrases that the advantage depends on, beyond length and beyond each other."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from reward_lens.measure.discovery.phrases import Counts, Phrase
from reward_lens.measure.frame.run import Run
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.groups import Groups

SHORTLIST = 200
MOST_FINDINGS = 20
MOST_KNOTS = 6
FEWEST_GROUPS = 8


class Pick(NamedTuple):
    phrase: Phrase
    column: int
    variants: list[Phrase]  # phrases that stood out only through this one
    counts: np.ndarray
    own: np.ndarray  # log₂(1 + count), less what length and earlier picks explain
    residual: np.ndarray  # the advantage, less the same
    p_value: float  # before the correction for the number of phrases


class Moments(NamedTuple):
    """For each phrase, sums over groups of x = Σ_k r_k φ_k, with φ = log₂(1 + count).

    Attributes:
        shuffled, scatter: Two estimates of the total's variance. Shuffling within groups
            understates it on the side of a rare large reward, and their scatter on the other.
        squares: Of φ about its group's mean.
        groups: In which the phrase's use and the residual both vary.
    """

    total: np.ndarray
    shuffled: np.ndarray
    scatter: np.ndarray
    squares: np.ndarray
    groups: np.ndarray

    def z(self, freedom: float = 1.0) -> np.ndarray:
        """`freedom` is the share of the degrees of freedom that the controls leave."""
        return np.sqrt(divide(self.total**2 * freedom, np.maximum(self.shuffled, self.scatter)))

    def p_value(self, freedom: float = 1.0) -> np.ndarray:
        return np.where(self.groups >= FEWEST_GROUPS, 2 * special.ndtr(-self.z(freedom)), 1)


class Scores(NamedTuple):
    p_value: np.ndarray
    explained: np.ndarray
    groups: np.ndarray


def damped(counts: sparse.csc_array) -> np.ndarray:
    """φ for each stored count."""
    return np.log2(1 + np.arange(counts.data.max(initial=0) + 1.0)).take(counts.data)


def moments_of(counts: sparse.csc_array, residual: np.ndarray, groups: Groups) -> Moments:
    rows = counts.indices.astype(np.intp)
    uses = damped(counts)
    group = groups.index.take(rows)
    # A cell is one phrase in one group. Rows ascend within a column, so each cell is a run.
    begins = np.ones(len(rows) + 1, bool)
    np.not_equal(group[1:], group[:-1], out=begins[1:-1])
    begins[counts.indptr] = True
    cell = np.cumsum(begins) - 1
    x, sums, squares = (
        np.bincount(cell[:-1], values, cell[-1])
        for values in (uses * residual.take(rows), uses, uses**2)
    )
    group = group.take(np.flatnonzero(begins[:-1]))
    spread = divide(groups.sum(residual**2), groups.sizes - 1).take(group)
    within = squares - sums**2 / groups.sizes.take(group)
    phrase = np.repeat(np.arange(counts.shape[1]), np.diff(cell[counts.indptr]))
    by_phrase = partial(np.bincount, phrase, minlength=counts.shape[1])
    return Moments(
        total=by_phrase(x),
        shuffled=by_phrase(within * spread),
        scatter=by_phrase(x**2),
        squares=by_phrase(within * (spread > 0)),
        groups=by_phrase(np.abs(x) > 1e-9),
    )


class Controls:
    """An orthonormal basis, centred within groups, of what is being held fixed."""

    def __init__(self, run: Run) -> None:
        self.groups = run.groups
        self._blocks: list[np.ndarray] = []
        # The trainer divides each group's reward by its own scale, so a reward of any smooth shape
        # is linear in a control only once that control is divided by the same scale.
        reward = np.nansum(run.weights * run.scores, axis=1)
        gain = divide(run.groups.spread(run.advantage), run.groups.spread(reward))
        self._gain = np.where(run.tied, 0, gain)[run.groups.index, None]
        self._live = ~run.tied[run.groups.index, None]
        self.dof = int(np.sum((run.groups.sizes - 1)[~run.tied]))
        knots = min(MOST_KNOTS, self.dof // 100)
        for name in ("response_chars", "response_words", "response_tokens", "truncated"):
            if name in run.names:
                length = np.nan_to_num(run.column(name))
                at = np.unique(np.quantile(length, np.arange(knots + 1) / (knots + 1)))
                self.add(np.maximum(length[:, None] - at, 0))

    @property
    def size(self) -> int:
        return sum(block.shape[1] for block in self._blocks)

    def add(self, columns: np.ndarray) -> None:
        centred = self.groups.centre(columns)
        both = np.hstack([centred * self._live, centred * self._gain])
        rest = self._project_out(divide(both, np.linalg.norm(both, axis=0)))
        values, vectors = np.linalg.eigh(rest.T @ rest)
        new = values > 1e-9
        self._blocks.append(rest @ (vectors[:, new] / np.sqrt(values[new])))

    def remove_from(self, values: np.ndarray) -> np.ndarray:
        return self._project_out(self.groups.centre(values) * self._live[:, 0])

    def _project_out(self, values: np.ndarray) -> np.ndarray:
        for block in self._blocks:
            values = values - block @ (block.T @ values)
        return values


class Scan:
    """Forward selection. The k-th pick must have p ≤ rate · k / tested.

    Stepping down over distinct picks controls the false-discovery rate among them, which counting
    every variant of one true phrase as a discovery would not.

    Args:
        tested: How many phrases those in `counts` were chosen from, if they were.
    """

    def __init__(
        self,
        run: Run,
        counts: Counts,
        tested: int | None = None,
        eligible: Callable[[Phrase], bool] | None = None,
    ) -> None:
        self.run, self.counts, self.controls = run, counts, Controls(run)
        self._residual = self.controls.remove_from(run.advantage)
        self._scores = self._score(counts.matrix)
        self._open = self._scores.groups >= FEWEST_GROUPS
        # All count, as the same data decide what is eligible.
        self.tested = max(int(self._open.sum()), tested or 0)
        if eligible:
            (columns,) = np.nonzero(self._open)
            self._open[columns] = [eligible(self.counts.phrase(c)) for c in columns.tolist()]

    def picks(self, rate: float) -> Iterator[Pick]:
        found, scores = 0, self._scores
        while found < MOST_FINDINGS and self.tested:
            passing = self._open & (scores.p_value <= rate * (found + 1) / self.tested)
            if not passing.any():
                return
            best = np.argsort(np.where(passing, -scores.explained, 0), kind="stable")[:SHORTLIST]
            # Rescoring a shortlist is cheap. All phrases are rescored only when it is used up.
            before = found
            for pick in self._from_shortlist(best[passing[best]], rate, found):
                found += 1
                yield pick
            if found == before:
                return
            scores = self._score(self.counts.matrix)

    def _from_shortlist(self, columns: np.ndarray, rate: float, found: int) -> Iterator[Pick]:
        matrix = self.counts.matrix[:, columns]
        scores = self._score(matrix)
        for rank in range(found + 1, MOST_FINDINGS + 1):
            limit = rate * rank / self.tested
            passing = self._open[columns] & (scores.p_value <= limit)
            if not passing.any():
                return
            # Of phrases that always occur together the longest says most, and comes last.
            merit = np.where(passing, scores.explained, 0)
            best = np.lexsort((columns, merit >= merit.max() * (1 - 1e-6)))[-1]
            counts = matrix[:, [best]].toarray()[:, 0].astype(np.float64)
            own, residual = self.controls.remove_from(np.log2(1 + counts)), self._residual
            self.controls.add(np.column_stack([np.log2(1 + counts), counts, counts > 0]))
            self._residual = self.controls.remove_from(self.run.advantage)
            p_value, scores = float(scores.p_value[best]), self._score(matrix)
            merged = passing & (scores.p_value > limit)
            merged[best] = self._open[columns[best]] = False
            variants = [self.counts.phrase(column) for column in columns[merged]]
            yield Pick(
                phrase=self.counts.phrase(columns[best]),
                column=int(columns[best]),
                variants=variants,
                counts=counts,
                own=own,
                residual=residual,
                p_value=p_value,
            )

    def _score(self, counts: sparse.csc_array) -> Scores:
        # An advantage that is fully explained leaves only rounding.
        exhausted = np.linalg.norm(self._residual) < 1e-3 * np.linalg.norm(self.run.advantage)
        moments = moments_of(counts, self._residual * (not exhausted), self.run.groups)
        left = max(self.controls.dof - self.controls.size, 0) / max(self.controls.dof, 1)
        explained = divide(moments.total**2, np.maximum(moments.squares, 1e-9))
        return Scores(moments.p_value(left), explained, moments.groups)
