"""Learn what kind of sentence a reward pays for, where no set of phrases says it.

A ridge regression gives each sentence a score, and a completion has that of its strongest. It is
fitted on half of the groups and tested on the others, both ways round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import linalg

from reward_lens.measure.discovery.behaviours import (
    QUOTED,
    RECURRING,
    Alike,
    is_quotable,
    strongest,
)
from reward_lens.measure.discovery.composing import Composer
from reward_lens.measure.discovery.embedding import embed
from reward_lens.measure.discovery.extent import extent_of
from reward_lens.measure.discovery.fit import Fit, deviate
from reward_lens.measure.discovery.picks import Pick, is_part
from reward_lens.measure.discovery.targets import Target
from reward_lens.measure.discovery.texts import Texts
from reward_lens.stats.arithmetic import rms

FEWEST_ROLLOUTS = 200
MOST_SCOPES = 12
DAMPING = {False: 3.0, True: 6.0}  # by whether the vectors are an encoder's
ITERATIONS = 15
MOST_WEIGHTS = 2000
MOST_WORDS = 300  # among which to look for typical ones
SHARES = np.array([0.01, 0.02, 0.03, 0.045, 0.065, *np.arange(0.09, 0.98, 0.02)])
# An encoder carries over to new wordings, so it may explain less than the phrases that it replaces.
MARGIN = {False: 1.15, True: 0.7}


class _Trial(NamedTuple):
    """`scores` are each rollout's by the half that did not see it."""

    z: float
    sign: float
    rows: np.ndarray
    scores: np.ndarray

    def appeal(self) -> float:
        """Pay for a sentence says more than a penalty on all the others."""
        return self.z * (1.1 if self.sign > 0 else 1)


class Learner:
    """For the `chosen` rollouts, whose completions are `texts`."""

    def __init__(self, texts: Texts, chosen: np.ndarray, encoder: str | None) -> None:
        self.chosen, self.encoder, self._sentences = chosen, encoder, texts.sentences
        vectors = embed(self._sentences.spellings, encoder)
        (self._places,) = np.nonzero(abs(vectors).sum(0))
        self._vectors = vectors[:, self._places]
        self._sums = self._sentences.counts().tocsr() @ self._vectors

    def improve(self, composer: Composer, picks: list[Pick], rate: float) -> list[Pick]:
        """The picks, with a learned one if it is new or says better what some of them say."""
        target = replace(composer.target, chosen=self.chosen)
        if len(target.rows) < FEWEST_ROLLOUTS:
            return picks
        held = np.hstack([target.length, target.bends])
        best = max(self._trials(target, held, rate), key=_Trial.appeal, default=None)
        if best is None or not (learned := self._pick(target, best, held)):
            return picks
        rows = learned.rows
        holds = learned.holds[target.rows]
        within = [p for p in picks if is_part(p.holds[target.rows][rows], holds[rows])]
        apart = [pick for pick in picks if all(pick is not other for other in within)]

        def fit_with(chosen: Sequence[Pick]) -> Fit:
            columns = target.centred([each for pick in chosen for each in pick.columns(target)])
            return target.fit(np.hstack([target.others, held, columns]), rows)

        fit = fit_with(apart)
        line, replaced = fit.line(holds[rows]), fit.squares - fit_with(picks).squares
        is_better = line.gain > MARGIN[bool(self.encoder)] * replaced
        is_sizeable = line.slope * learned.sign > target.smallest_pay
        # Its trial may have passed on the strength of the other picks, and chose a scope and a cut.
        limit = deviate(rate / MOST_SCOPES / len(SHARES))
        if not (is_better and is_sizeable and fit.z(line) > limit):
            return picks
        return [*apart, learned if self.encoder or within else composer.as_cues(learned)]

    def _trials(self, target: Target, held: np.ndarray, rate: float) -> Iterator[_Trial]:
        scopes = sorted(target.scopes, key=lambda scope: -len(scope.rows))[:MOST_SCOPES]
        half, every = target.groups.index % 2, np.hstack([target.others, held])
        for rows, share in scopes:
            if len(rows) < FEWEST_ROLLOUTS or len(set(half[rows])) < 2:
                continue
            halves = [rows[half[rows] == side] for side in (0, 1)]
            fits = [target.fit(every, own) for own in halves]
            if not all(rms(f.residual) > 0.01 * rms(target.scores[rows]) > 0 for f in fits):
                continue
            weights = [self._ridge(target, own, fit) for own, fit in zip(halves, fits, strict=True)]
            for sign in (1, -1):
                scores = np.choose(half, [self._scores(sign * w)[target.at] for w in weights[::-1]])
                lines = [fit.line(scores[own]) for own, fit in zip(halves, fits, strict=True)]
                # The two tests share their data, so only their mean is surely no wider than normal.
                z = np.mean(
                    [f.z(x) * np.sign(x.slope * sign) for f, x in zip(fits, lines, strict=True)]
                )
                if z > deviate(rate * share):
                    yield _Trial(z, sign, rows, scores)

    def _pick(self, target: Target, trial: _Trial, held: np.ndarray) -> Pick | None:
        _, sign, rows, scores = trial
        every = np.hstack([target.others, held])
        fit = target.fit(every, rows)
        cuts = np.quantile(scores[rows], 1 - SHARES)
        lines = [fit.line(scores[rows] > cut) for cut in cuts]
        best = int(np.argmax([line.gain * (line.slope * sign > 0) for line in lines]))
        holds, plain = scores > cuts[best], target.fit(held, rows)
        least = target.smallest_pay
        if lines[best].slope * sign < least or plain.line(holds[rows]).slope * sign < least / 2:
            return None
        weights = sign * self._ridge(target, rows, fit)
        weights[np.argsort(-np.abs(weights))[MOST_WEIGHTS:]] = 0
        (kept,) = np.nonzero(weights)
        # Fitted on both halves, it has another scale, so its cut is set to mark as many.
        fitted: np.ndarray = self._scores(weights)[target.at[rows]]
        share = float(holds[rows].mean())
        cut = float(np.quantile(fitted, 1 - share))
        places, values = (tuple(each[kept].tolist()) for each in (self._places, weights))
        behaviour = Alike(self.encoder, places, values, cut, **self._typical(weights, cut))
        extent = extent_of(target, target.fit(every), holds, sign, is_whole=False)
        flags = np.full(len(self.chosen), np.nan)
        flags[target.at] = holds
        return Pick(
            target=target,
            behaviour=behaviour,
            holds=target.in_run(flags),
            uses=target.in_run(flags),
            sign=sign,
            extent=extent,
            held=target.length,
            z=trial.z,
        )

    def _typical(self, weights: np.ndarray, cut: float) -> dict[str, tuple[str, ...]]:
        """Sentences that score high and recur or, if there are none, words that score high."""
        spellings, uses = self._sentences.spellings, np.bincount(self._sentences.ids)
        scores = self._vectors @ weights
        (recurring,) = np.nonzero((scores > cut) & (uses >= RECURRING) & is_quotable(spellings))
        if uses[recurring].sum() > uses[scores > cut].sum() / 4:
            best = recurring[np.argsort(-np.sqrt(uses[recurring]) * scores[recurring])[:QUOTED]]
            return {"like": tuple(each.strip() for each in spellings.take(best).to_pylist())}
        words = Texts.bare(spellings.filter(scores >= min(cut, scores.max()))).words
        uses = np.bincount(words.ids)[:-2]  # without the anchors
        commonest = np.argsort(-uses, kind="stable")[:MOST_WORDS]
        spellings = words.spellings.take(commonest)
        merit = embed(spellings, self.encoder)[:, self._places] @ weights * uses[commonest] ** 0.25
        best = np.argsort(-merit)[: np.clip(np.sum(merit > 0), 1, 2 * QUOTED)]
        return {"words": tuple(spellings.take(best).to_pylist())}

    def _scores(self, weights: np.ndarray) -> np.ndarray:
        each = self._vectors @ weights
        return np.maximum(strongest(self._sentences, each), each.min(initial=0))

    def _ridge(self, target: Target, rows: np.ndarray, fit: Fit) -> np.ndarray:
        sums = self._sums[target.at[rows]]
        back = sums.T
        design = linalg.LinearOperator(
            sums.shape, lambda w: fit.own(sums @ w), lambda r: back @ fit.own(r), dtype=float
        )
        damping = DAMPING[bool(self.encoder)]
        return linalg.lsqr(design, fit.residual, damping, iter_lim=ITERATIONS)[0]
