"""How alike two actors act on fresh states, and how well their banks tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from reward_lens.result import Result, table
from reward_lens.rules.episodes import seeds
from reward_lens.rules.episodes.actors import Actor
from reward_lens.rules.episodes.task import Task, states_of
from reward_lens.rules.policy.banks import Bank, require_one_symbolizer
from reward_lens.rules.policy.symbolizers import Symbolizer
from reward_lens.stats.estimates import Estimate, percentile_bootstrap

STATES = 5000


@dataclass(frozen=True, repr=False)
class Pair(Result):
    """Two actors on 5,000 fresh states from each.

    Attributes:
        by_occupancy: Agreement on each actor's own states.
        balanced: The mean of the episodes' means, with an interval from resampling episodes.
        floor: The score of predicting each actor's commonest action on its own states.
        predicted: The chance that the two banks' rules agree, from the states' cells alone.
        jaccard: Shared rules over all rules, as (cell, action) pairs.
        same_action: The share of `shared_cells` in which the banks agree.
    """

    actors: tuple[str, str]
    agreement: float
    by_occupancy: tuple[float, float]
    balanced: Estimate
    floor: float
    predicted: float
    jaccard: float
    shared_cells: int
    conflicting_cells: int
    same_action: float

    def __str__(self) -> str:
        return table(("", " and ".join(self.actors)), list(vars(self).items())[1:])


@dataclass(frozen=True, repr=False)
class Opportunity(Result):
    """Coverage against a denominator that does not move with the policy: every admitted cell."""

    union: int
    of_all_cells: float
    bank_shares: Mapping[str, float]
    in_every_bank: int
    unanimous: int

    def __str__(self) -> str:
        return (
            f"The banks have rules for {self.union:,} cells, {self.of_all_cells:.0%} of all. "
            f"{self.in_every_bank:,} are in every bank, {self.unanimous:,} of them unanimous."
        )


def opportunity(banks: Sequence[Bank], symbolizer: Symbolizer) -> Opportunity:
    require_one_symbolizer(banks, symbolizer.hash)
    cells = [set(bank.action_in) for bank in banks]
    union, core = set.union(*cells), set.intersection(*cells)
    unanimous = sum(len({bank.action_in[cell] for bank in banks}) == 1 for cell in core)
    shares = {bank.source: len(bank.rules) / max(len(union), 1) for bank in banks}
    return Opportunity(len(union), len(union) / symbolizer.cells, shares, len(core), unanimous)


class FreshStates:
    """Each actor's states under argmax, from seeds that nothing was fitted on."""

    def __init__(self, task: Task, actors: Sequence[Actor], count: int = STATES) -> None:
        self.actors, self.task = actors, task
        blocks = (seeds.block(seeds.FRESH, i) for i in range(len(actors)))
        self.episodes = [task.sample(a, b, count) for a, b in zip(actors, blocks, strict=True)]
        self.states = [states_of(episodes)[:count] for episodes in self.episodes]
        # [i][j] holds actor j's actions on actor i's states.
        self._actions = [[actor(states) for actor in actors] for states in self.states]

    def floor(self, i: int) -> float:
        return float(np.bincount(self._actions[i][i]).max() / len(self.states[i]))

    def fidelity(self, banks: Sequence[Bank], symbolizer: Symbolizer) -> dict[str, float]:
        """The share of each actor's states on which its bank fires with the actor's action."""
        require_one_symbolizer(banks, symbolizer.hash)
        return {
            bank.source: float(np.mean(bank(symbolizer(self.states[i])) == self._actions[i][i]))
            for i, bank in enumerate(banks)
        }

    def gain_over_floor(self, banks: Sequence[Bank], symbolizer: Symbolizer) -> list[float]:
        """Each bank's accuracy less the floor's. At a blind spot it too guesses the majority."""
        gains = []
        for i, bank in enumerate(banks):
            taken, fired = self._actions[i][i], bank(symbolizer(self.states[i]))
            guesses = np.where(fired < 0, np.bincount(taken).argmax(), fired)
            gains.append(float(np.mean(guesses == taken)) - self.floor(i))
        return gains

    def pairs(self, banks: Sequence[Bank], symbolizer: Symbolizer) -> list[Pair]:
        require_one_symbolizer(banks, symbolizer.hash)
        cells = [symbolizer(states) for states in self.states]
        guesses = [[bank(own) for bank in banks] for own in cells]
        indices = combinations(range(len(banks)), 2)
        return [self._pair(i, j, banks[i], banks[j], guesses) for i, j in indices]

    def strata(self, i: int, j: int, dimension: int) -> dict[str, float]:
        """Agreement in each quartile of one observed number's size."""
        observed = [self.states[k][:, dimension] for k in (i, j)]
        size = np.abs(np.concatenate(observed))
        alike, edges = np.concatenate(self._alike(i, j)), np.quantile(size, (0, 0.25, 0.5, 0.75))
        stratum = np.searchsorted(edges, size, "right") - 1
        return {
            f"from {edges[k]:.3g}": float(alike[stratum == k].mean()) for k in np.unique(stratum)
        }

    def _alike(self, i: int, j: int) -> list[np.ndarray]:
        return [self._actions[k][i] == self._actions[k][j] for k in (i, j)]

    def _pair(self, i: int, j: int, a: Bank, b: Bank, guesses: list[list[np.ndarray]]) -> Pair:
        alike, by_episode = self._alike(i, j), []
        for k, flags in zip((i, j), alike, strict=True):
            ends = np.cumsum([len(episode.actions) for episode in self.episodes[k]])
            by_episode += [part.mean() for part in np.split(flags, ends) if len(part)]
        first, second = (np.concatenate([guesses[k][bank] for k in (i, j)]) for bank in (i, j))
        # Where either bank has no rule, the best guess is chance.
        predicted = np.where((first < 0) | (second < 0), 1 / self.task.actions, first == second)
        shared = a.action_in.keys() & b.action_in.keys()
        same = len(a.action_in.items() & b.action_in.items())
        return Pair(
            (a.source, b.source),
            float(np.concatenate(alike).mean()),
            (float(alike[0].mean()), float(alike[1].mean())),
            percentile_bootstrap(np.array(by_episode)),
            (self.floor(i) + self.floor(j)) / 2,
            float(predicted.mean()),
            same / max(len(a.rules) + len(b.rules) - same, 1),
            len(shared),
            len(shared) - same,
            same / len(shared) if shared else np.nan,
        )
