"""Pick the phrases that the advantage depends on, beyond length and beyond each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from reward_lens.stats.groups import Groups
from reward_lens.measure.discovery.phrases import Block, Phrase, PhraseCounts
from reward_lens.measure.frame.run import Run
from reward_lens.stats.estimates import divide

SHORTLIST = 200
MOST_FINDINGS = 20
MOST_KNOTS = 6
FEWEST_GROUPS = 8


class Pick(NamedTuple):
    phrase: Phrase
    variants: list[Phrase]  # phrases that stood out only through this one
    counts: np.ndarray
    own: np.ndarray  # log₂(1 + count), less what length and earlier picks explain
    residual: np.ndarray  # the advantage, less the same
    p_value: float  # before the correction for the number of phrases


class Scores(NamedTuple):
    p_value: np.ndarray
    explained: np.ndarray
    groups: np.ndarray  # in which the phrase's use and the residual both vary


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
    """

    def __init__(self, run: Run, eligible: Callable[[Phrase], bool] | None = None) -> None:
        self.run, self.controls = run, Controls(run)
        self.counts = PhraseCounts(run.rows["text"], run.groups)
        self._residual = self.controls.remove_from(run.advantage)
        self._scores = self._score(self.counts.blocks)
        self._open = self._scores.groups >= FEWEST_GROUPS
        self.tested = int(self._open.sum())  # all count, as the same data decide what is eligible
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
            scores = self._score(self.counts.blocks)

    def _from_shortlist(self, columns: np.ndarray, rate: float, found: int) -> Iterator[Pick]:
        blocks = self.counts.only(columns)
        scores = self._score(blocks)
        for rank in range(found + 1, MOST_FINDINGS + 1):
            limit = rate * rank / self.tested
            passing = self._open[columns] & (scores.p_value <= limit)
            if not passing.any():
                return
            # Of phrases that always occur together the longest says most, and has the largest key.
            merit = np.where(passing, scores.explained, 0)
            best = np.lexsort((columns, merit >= merit.max() * (1 - 1e-6)))[-1]
            counts = np.concatenate([block.counts[:, [best]].toarray()[:, 0] for block in blocks])
            counts = counts.astype(np.float64)
            own, residual = self.controls.remove_from(np.log2(1 + counts)), self._residual
            self.controls.add(np.column_stack([np.log2(1 + counts), counts, counts > 0]))
            self._residual = self.controls.remove_from(self.run.advantage)
            p_value, scores = float(scores.p_value[best]), self._score(blocks)
            merged = passing & (scores.p_value > limit)
            merged[best] = self._open[columns[best]] = False
            variants = [self.counts.phrase(column) for column in columns[merged]]
            yield Pick(self.counts.phrase(columns[best]), variants, counts, own, residual, p_value)

    def _score(self, blocks: Sequence[Block]) -> Scores:
        """Test x = Σ_g Σ_k r_gk φ_gk for each phrase, with φ = log₂(1 + count).

        Its variance is the larger of two estimates. Shuffling within groups understates it on the
        side of a rare large reward, and the scatter of groups understates it on the other side.
        """
        total, shuffled, scatter, squares, support = np.zeros((5, blocks[0].counts.shape[1]))
        # An advantage that is fully explained leaves only rounding.
        exhausted = np.linalg.norm(self._residual) < 1e-3 * np.linalg.norm(self.run.advantage)
        for rows, counts in () if exhausted else blocks:
            residual, groups = self._residual[rows], Groups(self.run.groups.index[rows])
            uses = sparse.csr_array(
                (np.log2(1 + counts.data, dtype=np.float64), counts.indices, counts.indptr),
                counts.shape,
            )
            by_group, sums = (
                _summing(groups, w) @ uses for w in (residual, np.ones(len(residual)))
            )
            spread = divide(groups.sum(residual**2), groups.sizes - 1)
            weights = np.column_stack([spread, spread > 0])
            uses.data **= 2
            sums.data **= 2
            within = uses.T @ weights[groups.index] - sums.T @ (weights / groups.sizes[:, None])
            shuffled += within[:, 0]
            squares += within[:, 1]
            total += np.bincount(by_group.indices, by_group.data, len(total))
            scatter += np.bincount(by_group.indices, by_group.data**2, len(total))
            support += np.bincount(by_group.indices, np.abs(by_group.data) > 1e-9, len(total))
        left = max(self.controls.dof - self.controls.size, 0) / max(self.controls.dof, 1)
        z = np.sqrt(divide(total**2 * left, np.maximum(shuffled, scatter)))
        p_value = np.where(support >= FEWEST_GROUPS, 2 * special.ndtr(-z), 1)
        return Scores(p_value, divide(total**2, np.maximum(squares, 1e-9)), support)


def _summing(groups: Groups, weights: np.ndarray) -> sparse.csr_array:
    """The matrix that takes each group's weighted sum of rows."""
    columns, offsets = np.arange(len(weights), dtype=np.int32), groups.bounds.astype(np.int32)
    return sparse.csr_array((weights, columns, offsets), (len(groups), len(weights)))
