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
    spent, needed = np.array([_span_cost(run, probe) for probe in spans]).T
    ones = np.ones(len(spans))
    kl_step = ratio_of_sums(spent, ones)
    if np.isnan(needed).any():
        reason = say("needs_halves")
        return Cost(kl_step, UNKNOWN, UNKNOWN, len(spans), reason)
    return Cost(kl_step, ratio_of_sums(needed, ones), ratio_of_sums(needed, spent), len(spans))


def _span_cost(run: Run, probe: Probe) -> tuple[float, float]:
    rows = slice(probe.first_row, probe.first_row + len(probe.log_ratio))
    labels = run.groups.index[rows]
    groups = Groups(labels)
    spent = np.sum(groups.centre(probe.log_ratio) ** 2) / (len(labels) - len(groups)) / 2

    # Products of estimates from separate rollouts leave out the noise that a square would add.
    moves = run.contributions(probe.first_row, probe.log_ratio[:, None])[:, 0]
    if len(moves) == 1:
        halves = Groups(np.arange(len(labels)) >= len(labels) // 2)
        if len(labels) < 4:
            return spent, np.nan
        moves = halves.sum(probe.log_ratio[:, None] * halves.centre(run.values[rows]))
        moves /= halves.sizes[:, None] - 1
    total, count = moves.sum(0), len(moves)
    square = (np.outer(total, total) - moves.T @ moves) / (count * (count - 1))

    batch = run.batch_at(probe.stop)
    ends = np.clip((batch - NEIGHBOURS, batch + NEIGHBOURS + 1), 0, len(run.steps))
    first, last = run.by_step.bounds[ends]
    near = run.centred[run.groups.bounds[first] : run.groups.bounds[last]]
    covariance = near.T @ near / (len(near) - (last - first))
    return spent, np.sum(inverse_covariance(covariance) * square) / 2
