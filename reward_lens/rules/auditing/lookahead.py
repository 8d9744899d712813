"""The Monte-Carlo probe: force each first action, follow the ensemble, and see which did best."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reward_lens.result import Result, bullets
from reward_lens.rules.episodes.task import Episode, Policy, Task
from reward_lens.rules.policy.fused import FusedPolicy

STATES = 200


@dataclass(frozen=True, repr=False)
class Lookahead(Result):
    """Returns are undiscounted, to the episode's end. States where all actions tie are left out.

    Attributes:
        agreement: How often fusion takes one of the best actions.
        chance: What `agreement` would be if fusion's actions were shuffled between states.
        margin: The mean gap from the best action's return to the second best's.
    """

    states: int
    tied: int
    agreement: float
    chance: float
    fusion_actions: tuple[float, ...]
    best_actions: tuple[float, ...]
    conflicts: float
    margin: float

    @property
    def degenerate(self) -> bool:
        return self.tied == self.states

    @property
    def summary(self) -> str:
        opening = f"Each first action was tried in {self.states} states, followed by the ensemble."
        if self.degenerate:
            return f"{opening} They all tie everywhere, so this probe is degenerate."
        return (
            f"{opening} In the {self.states - self.tied} where it matters, fusion takes a best one "
            f"{self.agreement:.0%} of the time, against {self.chance:.0%} by chance."
        )

    def __str__(self) -> str:
        return bullets([self.summary])


def look_ahead(
    task: Task, policy: FusedPolicy, follower: Policy, fresh: Sequence[Episode], count: int = STATES
) -> Lookahead:
    """A state is restored by replaying its episode, since a copy of an environment may lose it."""
    places = [(episode, time) for episode in fresh for time in range(len(episode.actions))]
    chosen = [places[i] for i in np.random.default_rng(0).permutation(len(places))[:count]]
    states = np.array([episode.observations[time] for episode, time in chosen])
    returns = np.empty((len(chosen), task.actions))
    for action in range(task.actions):
        openings = [[*episode.actions[:time].tolist(), action] for episode, time in chosen]
        played = task.play(follower, [episode.seed for episode, _ in chosen], openings)
        returns[:, action] = [episode.rewards.sum() for episode in played]
    decisive = np.ptp(returns, axis=1) > 0
    conflicts = float(np.mean([*map(policy.has_conflict, policy.symbolizer(states).tolist())]))
    if not decisive.any():
        return Lookahead(len(chosen), len(chosen), np.nan, np.nan, (), (), conflicts, 0.0)
    returns, taken = returns[decisive], np.eye(task.actions)[policy.act(states[decisive])]
    best = returns == returns.max(1, keepdims=True)
    return Lookahead(
        len(chosen),
        int(np.sum(~decisive)),
        float(np.sum(taken * best, axis=1).mean()),
        float(taken.mean(0) @ best.mean(0)),
        tuple(taken.mean(0).tolist()),
        tuple((best / best.sum(1, keepdims=True)).mean(0).tolist()),
        conflicts,
        float(np.diff(np.sort(returns)[:, -2:]).mean()),
    )
