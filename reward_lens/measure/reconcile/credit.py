"""Which force moved each feature over the whole run, with momentum credited to what fed it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reward_lens.measure.movement.paired import Sampled
from reward_lens.measure.reconcile import momentum
from reward_lens.measure.reconcile.closure import FEWEST_SPANS
from reward_lens.measure.reconcile.forces import Forces
from reward_lens.measure.reconcile.terms import Terms
from reward_lens.measure.selection.differential import main_source
from reward_lens.result import Result, table
from reward_lens.stats.arithmetic import running_total
from reward_lens.stats.estimates import UNKNOWN, ZERO, Estimate, satterthwaite
from reward_lens.wording import books as wording

REWARDS = "rewards"
# Until then Adam's scale rests on one gradient or two, and is huge wherever forces cancel in them.
TAME_AGE = 2
MOSTLY = 0.5  # of the movement, which a force must be able to account for to be named


@dataclass(frozen=True, repr=False)
class Credit(Result):
    """How far each force moved one feature, over the whole run and in the feature's own units.

    Weight decay and the rounding of the weights are credited to none of them.

    Attributes:
        rewards: The plain policy gradient's part, which `by_reward` splits.
        by_term: Each other term that the loss had, such as `u_KL` or `u_entropy`.
    """

    rewards: Estimate
    by_reward: Mapping[str, Estimate]
    by_term: Mapping[str, Estimate]

    @property
    def by_force(self) -> dict[str, Estimate]:
        return {REWARDS: self.rewards, **self.by_term}

    @property
    def source(self) -> str | None:
        """The reward function that did most of the rewards' part, if one did."""
        name = main_source(self.by_reward, self.rewards.value)
        is_most = name and abs(self.by_reward[name].value) > MOSTLY * abs(self.rewards.value)
        return name if is_most else None

    def mover(self, moved: Estimate, rate: float = 0.05) -> str | None:
        """The force that is clearly behind this movement: "rewards", a term, or None."""
        sign, forces = np.sign(moved.value), self.by_force
        name = max(forces, key=lambda name: np.nan_to_num(sign * forces[name].value))
        push = forces[name]
        most, least = max(sign * push.low, sign * push.high), min(abs(moved.low), abs(moved.high))
        is_clear = moved.excludes_zero() and push.excludes_zero(rate) and sign * push.value > 0
        return name if is_clear and most > MOSTLY * least else None

    def __str__(self) -> str:
        rows = [("the rewards", self.rewards)]
        rows += [(f"  {name}", part) for name, part in self.by_reward.items()]
        rows += [(wording.FORCES[name], part) for name, part in self.by_term.items()]
        return table(("force", "moved it by [95% interval]"), rows)


class Force:
    """One force's response in some spans, each of which stands for the updates nearest to it.

    Attributes:
        rates: The response per unit of learning rate, shape (spans, features).
        nearest: For each update, its span among those.
    """

    def __init__(self, forces: Forces, spans: np.ndarray, responses: Sampled) -> None:
        self.run, updates = forces.run, forces.run.updates
        taken = running_total(updates.learning_rate * updates.had_gradient)
        ends: np.ndarray = forces.updates[spans]
        lengths: np.ndarray = taken[ends[:, 1]] - taken[ends[:, 0]]
        used = lengths > 0
        if np.count_nonzero(used & (is_tame := forces.age[spans] >= TAME_AGE)) >= FEWEST_SPANS:
            used &= is_tame
        self.rates = responses.value[used] / lengths[used, None]
        self._dof = responses.dof[used]
        self._errors = np.sqrt(responses.variance[used]) / lengths[used, None]
        # An adaptive optimiser's first steps are unlike the rest, and stand only for themselves.
        self._first = int(forces.settled[spans[used]].argmax()) if used.any() else 0
        self.nearest, self._is_probed = _nearest(
            forces.updates[spans[used]], self._first, len(updates)
        )

    def steps(self) -> np.ndarray:
        """Its part in each update's movement, shape (updates, features)."""
        gradients = self.rates[self.nearest] * self.run.updates.had_gradient[:, None]
        return momentum.stepped(self.run, gradients)

    def total(self, mix: np.ndarray) -> Estimate:
        """Its part in the run's movement of a weighted sum of the features."""
        return self._sum(self._reach[:, None] * mix)

    def unprobed(self, weights: np.ndarray) -> Estimate:
        """The part of Σ weights · steps that comes from updates which were not probed."""
        rate = self.run.updates.learning_rate * ~self._is_probed
        return self._sum(self._by_span(weights * rate[:, None]))

    @cached_property
    def _reach(self) -> np.ndarray:
        updates = self.run.updates
        reach = momentum.reach(self.run, updates.steps <= self.run.steps[-1])
        return self._by_span(reach * updates.had_gradient)

    def _by_span(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.rates), *values.shape[1:]))
        np.add.at(sums, self.nearest, values)
        return sums

    def _sum(self, weights: np.ndarray) -> Estimate:
        """Σ weights · rates. Its error comes from the differences of neighbouring spans.

        Those hold the luck of the batches too, so a random walk does not pass for a steady force.
        """
        value = np.vdot(weights, self.rates)
        if not len(jumps := np.diff(self.rates, axis=0)):
            return UNKNOWN
        sides = np.vstack([jumps[:1], jumps]), np.vstack([jumps, jumps[-1:]])
        sides[0][self._first] = sides[1][self._first]
        variances = np.mean([np.vecdot(weights, side) ** 2 for side in sides], 0) / 2
        between = Estimate.of(value, variances.sum(), min(satterthwaite(variances, 1), len(jumps)))
        # A few neighbours may agree by chance, more closely than each one's groups do.
        variances = np.vecdot(np.abs(weights), self._errors) ** 2
        within = Estimate.of(value, variances.sum(), satterthwaite(variances, self._dof))
        return max(between, within, key=lambda estimate: estimate.high)


class Credits:
    """Every force: the rewards from each probe with a kernel, and the rest from the budgets."""

    def __init__(self, forces: Forces, terms: Terms | None) -> None:
        self.run, self.forces, self.terms = forces.run, forces, terms
        spans = np.arange(len(forces.probes))
        value, variance, dof = forces.pushes
        self._rewards = [
            Force(forces, spans, Sampled(value[:, part], variance[:, part], dof))
            for part in range(value.shape[1])
        ]
        self._by_term = {
            name: Force(forces, np.array(terms.spans), terms.series[name])
            for name in (terms.stored if terms else ())
            if terms and name != "u_momentum" and terms.values[name].any()
        }

    @property
    def loss_terms(self) -> list[Force]:
        return [
            f for name, f in self._by_term.items() if name in wording.LOSS_TERMS and len(f.rates)
        ]

    def of(self, mix: np.ndarray) -> Credit:
        """For a weighted sum of the features."""

        def total(force: Force) -> Estimate:
            if len(force.rates):
                return force.total(mix)
            return UNKNOWN if self.run.updates.rate.any() else ZERO

        whole, *parts = map(total, self._rewards)
        by_term = {name: total(force) for name, force in self._by_term.items()}
        if self.run.spread @ np.abs(mix):  # it varied, although in none of a term's few spans
            by_term = {name: part if part.stderr else UNKNOWN for name, part in by_term.items()}
        return Credit(whole, dict(zip(self.run.parts, parts, strict=True)), by_term)

    def by_feature(self) -> dict[str, Credit]:
        return dict(zip(self.run.names, map(self.of, np.eye(len(self.run.names))), strict=True))


def _nearest(ends: np.ndarray, first: int, updates: int) -> tuple[np.ndarray, np.ndarray]:
    """Each update's own span, or else the nearest from `first` on, and whether it has its own."""
    index = np.arange(updates if len(ends) else 0)
    middles = ends[first:].mean(1) - 0.5
    nearest = first + np.searchsorted((middles[1:] + middles[:-1]) / 2, index)
    own = np.maximum(np.searchsorted(ends[:, 0], index, "right") - 1, 0)
    is_inside = (ends[own, 0] <= index) & (index < ends[own, 1])
    return np.where(is_inside, own, nearest), is_inside
