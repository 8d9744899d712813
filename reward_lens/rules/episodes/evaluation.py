"""Returns on the evaluation seeds, and paired differences between policies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reward_lens.result import Result
from reward_lens.rules.episodes.seeds import EVALUATION
from reward_lens.rules.episodes.task import Policy, Task, states_of
from reward_lens.rules.policy.fused import UNDECIDED, FusedPolicy
from reward_lens.stats.estimates import Estimate, percentile_bootstrap


@dataclass(frozen=True, repr=False)
class Returns(Result):
    """The intervals cover these episodes' luck, and say nothing of other training seeds.

    Attributes:
        by_rules: For a fused policy, the share of its decisions that rules made.
        conflicts: The share made in cells where the banks conflict.
    """

    mean: Estimate
    median: float
    deviation: float
    episodes: tuple[float, ...]
    by_rules: float | None = None
    conflicts: float | None = None

    @classmethod
    def of(cls, returns: np.ndarray, *shares: float) -> Returns:
        middle, deviation = float(np.median(returns)), float(returns.std(ddof=1))
        return cls(percentile_bootstrap(returns), middle, deviation, (*returns.tolist(),), *shares)

    def minus(self, other: Returns) -> Estimate:
        return percentile_bootstrap(np.subtract(self.episodes, other.episodes))

    def __str__(self) -> str:
        return f"mean {self.mean}, median {self.median:g}, deviation {self.deviation:.3g}"


def evaluate(
    task: Task, policy: Policy | FusedPolicy, seeds: Sequence[int] = EVALUATION
) -> Returns:
    episodes = task.play(policy.act if isinstance(policy, FusedPolicy) else policy, seeds)
    returns = np.array([episode.rewards.sum() for episode in episodes])
    if not isinstance(policy, FusedPolicy):
        return Returns.of(returns)
    cells, visits = np.unique(policy.symbolizer(states_of(episodes)), return_counts=True)
    decided = [policy.decisions.get(cell, UNDECIDED) != UNDECIDED for cell in cells.tolist()]
    flags = decided, [*map(policy.has_conflict, cells.tolist())]
    return Returns.of(returns, *(float(np.average(flag, weights=visits)) for flag in flags))
