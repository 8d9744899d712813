"""A sequential test for selection on any word or pair of words, valid however often it is read."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from reward_lens.measure.discovery.phrases import Phrase, words

BETS = np.array([-2.0, -0.75, -0.25, 0.25, 0.75, 2.0])  # effects, in a group's standard deviations
FALSE_ALARMS = 0.01
MOST_TRACKED = 50_000
HALF_SPENT = 10_000  # half of the stake goes to this many first observations


class PhraseAlarm:
    """Bets that the completions which hold a phrase have the higher, or the lower, advantages.

    If advantages are exchangeable within a group, a bet exp(λ Σ_holders A) over its exact mean
    under shuffling is fair. Every observation of a phrase adds a new stake, so a late hack is
    caught too, and all stakes sum to 1. By Ville's inequality any phrase's wealth ever reaches
    1 / FALSE_ALARMS with at most that probability.
    """

    def __init__(self) -> None:
        self.raised: set[Phrase] = set()
        self._rows: dict[Phrase, int] = {}
        self._wealth = np.zeros((MOST_TRACKED, len(BETS)))
        self._observations = 0

    def observe(self, texts: Sequence[str], advantages: Sequence[float]) -> None:
        """Settle the bets on one group."""
        centred = np.asarray(advantages) - np.mean(advantages)
        spread = math.sqrt(centred @ centred / len(centred))
        if not 0 < spread < 1e30:
            return
        holders: dict[Phrase, list[float]] = {}
        for text, advantage in zip(texts, (centred / spread).tolist(), strict=True):
            found = words(text)
            for phrase in dict.fromkeys((*zip(found), *pairwise(found))):
                holders.setdefault(phrase, []).append(advantage)
        phrases = [p for p, held in holders.items() if len(held) < len(texts)][: MOST_TRACKED // 2]
        if not phrases:
            return
        self._make_room(len(phrases))
        rows = [self._rows.setdefault(phrase, len(self._rows)) for phrase in phrases]
        counts = [len(holders[phrase]) for phrase in phrases]
        sums = np.array([sum(holders[phrase]) for phrase in phrases])
        payoff = np.exp(sums[:, None] * BETS - _log_fair_price(centred / spread)[counts])

        before, self._observations = self._observations, self._observations + len(phrases)
        unspent = HALF_SPENT / (HALF_SPENT + before) - HALF_SPENT / (
            HALF_SPENT + self._observations
        )
        wealth = (self._wealth[rows] + unspent / len(phrases) / len(BETS)) * payoff
        self._wealth[rows] = np.minimum(wealth, 1e30)
        self.raised.update(phrases[i] for i in np.flatnonzero(wealth.sum(1) >= 1 / FALSE_ALARMS))

    def _make_room(self, needed: int) -> None:
        """Forget the poorest phrases. Giving up a bet can never raise the false-alarm rate."""
        if len(self._rows) + needed > MOST_TRACKED:
            phrases = list(self._rows)
            kept = np.argsort(-self._wealth[: len(phrases)].sum(1))[: MOST_TRACKED // 2]
            self._rows = {phrases[row]: i for i, row in enumerate(kept)}
            self._wealth[: len(kept)] = self._wealth[kept]
            self._wealth[len(kept) :] = 0


def _log_fair_price(advantages: np.ndarray) -> np.ndarray:
    """log E exp(λ Σ A) over the subsets of each size, shape (sizes, bets)."""
    size = len(advantages)
    sums = np.full((size + 1, len(BETS)), -np.inf)
    sums[0] = 0
    for bet in advantages[:, None] * BETS:
        sums[1:] = np.logaddexp(sums[1:], sums[:-1] + bet)
    return sums - np.array([math.log(math.comb(size, k)) for k in range(size + 1)])[:, None]
