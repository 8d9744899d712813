"""Cost: the KL that the updates spent, and the least that their movement needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reward_lens.measure.frame.probes import Probe
from reward_lens.measure.frame.run import NEIGHBOURS, Run
from reward_lens.result import Result, bullets
from reward_lens.stats.estimates import UNKNOWN, Estimate, inverse_covariance, ratio_of_sums
from reward_lens.stats.groups import Groups
from reward_lens.wording import books as wording
from reward_lens.wording.notes import say


@dataclass(frozen=True, repr=False)
class Cost(Result):
    """Means over the spans from one fresh batch to the next, in nats a rollout.

    Attributes:
        kl_step: ½ Var(δ), the KL between the policies at a span's two ends.
        kl_min: ½ Δzᵀ C⁺ Δz, a lower bound on the KL of any step that moves the features this far.
        share: Their ratio, the least share of the step that these features explain.
    """

    kl_step: Estimate
    kl_min: Estimate
    share: Estimate
    spans: int
    absent: str | None = None

    @property
    def summary(self) -> str:
        return wording.cost(self)

    def __str__(self) -> str:
        return bullets([self.summary])


def cost_of(run: Run, probes: Sequence[Probe]) -> Cost:
    spans = [
        probe
        for probe in probes
        if probe.flag is None and run.batch_at(probe.stop) - run.batch_at(probe.start) == 1
    ]
    if not spans:
        return Cost(UNKNOWN, UNKNOWN, UNKNOWN, 0, say("needs_neighbours"))
    spent = np.array([_spent(run, probe) for probe in spans])
    inverses = _inverses(run, run.batch_at([probe.stop for probe in spans]))
    needed = np.sum(inverses * [_squared_move(run, probe) for probe in spans], axis=(1, 2)) / 2
    ones = np.ones(len(spans))
    kl_step = ratio_of_sums(spent, ones)
    if np.isnan(needed).any():
        reason = say("needs_halves")
        return Cost(kl_step, UNKNOWN, UNKNOWN, len(spans), reason)
    return Cost(kl_step, ratio_of_sums(needed, ones), ratio_of_sums(needed, spent), len(spans))


def _spent(run: Run, probe: Probe) -> float:
    """Half the mean squared difference of two rollouts of a group is Var(δ)."""
    groups = Groups(run.groups.index[probe.first_row : probe.first_row + len(probe.log_ratio)])
    weighted = probe.weights * probe.log_ratio
    # A square stands for 1/chance rollouts, and a product of two for both of their weights.
    products = groups.sum(weighted) ** 2 - groups.sum(weighted**2)
    squares = (groups.sizes - 1) * groups.sum(weighted * probe.log_ratio)
    return np.sum((squares - products) / groups.sizes) / np.sum(groups.sizes - 1) / 2


def _squared_move(run: Run, probe: Probe) -> np.ndarray:
    """Δz Δzᵀ from products of separate rollouts, which leave out the noise of a square."""
    weighted = (probe.weights * probe.log_ratio)[:, None]
    moves = run.contributions(probe.first_row, weighted)[:, 0]
    if len(moves) == 1:
        if len(weighted) < 4:
            return np.full((len(run.names),) * 2, np.nan)
        halves = Groups(np.arange(len(weighted)) >= len(weighted) // 2)
        values = run.values[probe.first_row : probe.first_row + len(weighted)]
        moves = halves.sum(weighted * halves.centre(values)) / (halves.sizes[:, None] - 1)
    total, count = moves.sum(0), len(moves)
    return (np.outer(total, total) - moves.T @ moves) / (count * (count - 1))


def _inverses(run: Run, batches: np.ndarray) -> np.ndarray:
    """C⁺ near each of these batches."""
    ends = np.clip([batches - NEIGHBOURS, batches + NEIGHBOURS + 1], 0, len(run.steps))
    first, last = run.by_step.bounds[ends]
    starts, stops = run.groups.bounds[first], run.groups.bounds[last]
    near = (run.centred[start:stop] for start, stop in zip(starts, stops, strict=True))
    dof = stops - starts - (last - first)
    return inverse_covariance(np.array([rows.T @ rows for rows in near]) / dof[:, None, None])
