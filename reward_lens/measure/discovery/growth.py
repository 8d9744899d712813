"""Grow one paid cue into the set that is paid for as one thing, such as its paraphrases."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reward_lens.measure.discovery.fit import Fit, Line
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.groups import Groups

MOST_MEMBERS = 60
LOWEST_PRICE = 2.0
# Several wordings are a surprise. Once there are, one more is less of one, as log odds.
SURCHARGE, DISCOUNT = 8.0, 3.0
TRIED = 4  # of the likeliest additions, since their gain is only estimated
ADDS_UP = 8.0  # the log likelihood ratio at which cues are paid on top of others


class Union(NamedTuple):
    """`merit` is the log likelihood that it gains, less the price of each of its `members`."""

    members: Mapping[int, float]
    holds: np.ndarray
    line: Line
    merit: float


class Growth:
    """Greedy search for the columns of which "any" best explains the reward.

    Args:
        holders: Shape (rollouts, candidates).
        prices: For each candidate, the log of how many others it was chosen from.
        sign: Whether the cues are to be paid for or penalised.
    """

    def __init__(
        self, fit: Fit, holders: sparse.csr_array, prices: np.ndarray, sign: float
    ) -> None:
        self.fit, self.prices, self.sign = fit, prices, sign
        self._columns = holders.T.tocsr().astype(np.float64)
        self._sizes = np.diff(self._columns.indptr)
        self.squares = fit.own_squares(holders)
        self.totals = sign * (self._columns @ fit.residual)

    def column(self, candidate: int) -> np.ndarray:
        holds = np.zeros(len(self.fit.residual), bool)
        holds[self._columns.indices[slice(*self._columns.indptr[candidate : candidate + 2])]] = True
        return holds

    def best(self, seed: int) -> Union:
        """A cue that innocent text has too can explain the most alone, and yet spoil the set.

        So a second search starts from the cue that is most surely paid in full.
        """
        error = np.sqrt(divide(np.full(1, self.fit.variance), self.squares, np.inf))
        purest = int(np.argmax(divide(self.totals, self.squares) - 3 * error))
        first, second = self._grown(seed, 0), self._grown(purest, 0.8)
        is_same_thing = 2 * first.line.own @ second.line.own > math.prod(
            np.linalg.norm(each.line.own) for each in (first, second)
        )
        union = second if is_same_thing and second.merit > first.merit else first
        alone = self._union({seed: self.prices[seed]})
        if len(union.members) == 1:
            return union
        is_one = union.merit < alone.merit + SURCHARGE * self._luck(alone)
        return alone if is_one or self._stands_apart(alone, union) else union

    def _stands_apart(self, alone: Union, union: Union) -> bool:
        """Whether the seed is a whole behaviour, which the union only mixes with another."""
        rest = Growth(self.fit.holding(alone.line), self._columns.T.tocsr(), self.prices, self.sign)
        other = rest._grown(int(divide(rest.totals, np.sqrt(rest.squares + 1)).argmax()), 0)
        return alone.merit + other.merit > union.merit + ADDS_UP and _meet_by_chance(alone, other)

    def _grown(self, seed: int, thrift: float) -> Union:
        union = self._union({seed: self.prices[seed]})
        while len(union.members) < MOST_MEMBERS and (wider := self._widened(union, thrift)):
            union = wider
        for member in union.members:
            rest = {other: price for other, price in union.members.items() if other != member}
            if rest and (narrower := self._union(rest)).merit >= union.merit:
                union = narrower
        while part := self._parted(union):
            union = part
        return union

    def _parted(self, union: Union) -> Union | None:
        """The weightier half, if the members are two things: they meet by chance and add up.

        Two wordings of one thing exclude each other, come together, or are paid only once.
        """
        if len(union.members) < 2:
            return None
        fit, (own, slope, gain), members = self.fit, union.line, np.array([*union.members])
        columns, sizes = self._columns[members], self._sizes[members]
        on_top = (columns * ((fit.residual - slope * own) / slope) @ columns.T).toarray()
        excess = on_top - np.outer(sizes, sizes) / len(own) / 2
        np.fill_diagonal(excess, 0)
        side = np.linalg.eigh(excess / np.sqrt(np.outer(sizes, sizes)))[1][:, 0] > 0
        if side.all() or not side.any():
            return None
        halves = [
            self._union({m: union.members[m] for m in members[each].tolist()})
            for each in (side, ~side)
        ]
        owns = np.column_stack([half.line.own for half in halves])
        apart = np.sum((owns @ np.linalg.lstsq(owns, fit.residual)[0]) ** 2)
        adds_up = self._likelihood(apart) - self._likelihood(gain) > ADDS_UP
        is_two = adds_up and _meet_by_chance(*halves)
        return max(halves, key=lambda half: half.line.gain) if is_two else None

    def _union(self, members: Mapping[int, float], holds: np.ndarray | None = None) -> Union:
        if holds is None:
            holds = np.any([self.column(member) for member in members], 0)
        line = self.fit.line(holds)
        gain = line.gain if line.slope * self.sign > 0 else 0
        price = sum(members.values())
        return Union(members, holds, line, self._likelihood(gain) - price)

    def _luck(self, union: Union) -> float:
        """How much noisier those without it are, as they are where a trick always passes."""
        errors, lacks = (self.fit.residual - union.line.slope * union.line.own) ** 2, ~union.holds
        return max(1, float(divide(errors @ lacks, errors.mean() * lacks.sum())))

    def _likelihood(self, gain: np.ndarray | float) -> np.ndarray:
        return -self.fit.dof / 2 * np.log(np.maximum(1 - gain / self.fit.squares, 1e-6))

    def _widened(self, union: Union, thrift: float) -> Union | None:
        """With one more member. `thrift` favours those that gain much from few rollouts."""
        fit, (own, slope, gain), lacks = self.fit, union.line, ~union.holds
        vectors = (
            lacks,
            lacks * fit.residual * self.sign,
            lacks * own,
            surprise(fit.groups, union.holds),
        )
        new, total, shared, exclusion = (self._columns @ np.column_stack(vectors)).T
        squares = own @ own + 2 * shared + self.squares * divide(new, self._sizes)
        gains = divide(np.maximum(abs(slope) * own @ own + total, 0) ** 2, squares)
        # A cue that never meets the others is the likelier to be a wording of the same thing.
        prices = np.maximum(self.prices - DISCOUNT - exclusion * (new == self._sizes), LOWEST_PRICE)
        prices *= self._luck(union)
        rise = self._likelihood(gains) - self._likelihood(gain) - prices
        order = np.where(new > 0, rise + 1, 0) / np.maximum(new, 1) ** thrift
        for candidate in np.argsort(-order)[:TRIED].tolist():
            if order[candidate] > 0:
                holds = union.holds | self.column(candidate)
                wider = self._union({**union.members, candidate: prices[candidate]}, holds)
                if wider.merit > union.merit:
                    return wider
        return None


def surprise(groups: Groups, holds: np.ndarray) -> np.ndarray:
    """For each rollout, −log of the chance that it lacks this, going by the rest of its group."""
    others = groups.sum(holds)[groups.index] - holds
    return -np.log1p(-(others + holds.mean()) / (groups.sizes[groups.index] + 0.1))


def _meet_by_chance(first: Union, second: Union) -> bool:
    expected = first.holds.mean() * second.holds.mean()
    return bool(expected / 2 < np.mean(first.holds & second.holds) < 1.5 * expected)


def best_cut(fit: Fit, uses: np.ndarray, found: int) -> int:
    """The count from which a cue holds. Where every use is paid, and most have none, it is 1."""
    is_used = uses > 0
    counts, shares = uses[is_used], np.linspace(0, 1, 16)
    levels = np.quantile(counts, shares, method="lower").tolist()
    cut = max(sorted({1, found, *levels}), key=lambda cut: fit.line(uses >= cut).gain)
    if cut == 1 or is_used.mean() > 0.7:
        return cut
    owns = np.column_stack([fit.own(uses >= cut), fit.own(is_used & (uses < cut))])
    many, few = np.linalg.lstsq(owns, fit.residual)[0]
    return 1 if few / many > 1 / 3 else cut


def cover(holders: sparse.csr_array, wanted: np.ndarray, prices: np.ndarray) -> list[int]:
    """Columns that between them mark the wanted rows, each more of them than chance would give."""
    chosen: list[int] = []
    left, rarity = wanted.copy(), -np.log(max(wanted.mean(), 1e-9))
    while holders.shape[1] and len(chosen) < MOST_MEMBERS:
        merit = (left @ holders) * rarity - prices + min(len(chosen), DISCOUNT)
        if merit.max() <= 0:
            break
        chosen.append(int(merit.argmax()))
        left &= holders[:, chosen[-1:]].toarray()[:, 0] == 0
    return chosen
