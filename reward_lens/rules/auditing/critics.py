"""FQE-GPI: fit each actor's action values on logged transitions, then act on the best of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from reward_lens.progress import progress
from reward_lens.result import Result, bullets
from reward_lens.rules.auditing.agreement import FreshStates
from reward_lens.rules.episodes.actors import Actor, ensemble
from reward_lens.rules.episodes.evaluation import Returns, evaluate
from reward_lens.rules.episodes.task import Task
from reward_lens.rules.episodes.traces import Trace

DISCOUNT = 0.99
BACKUPS = 500  # γ⁵⁰⁰ is 0.7%
RESERVOIR = 25_000
HELD_OUT = 0.05
HIDDEN, BATCH, STEPS_A_BACKUP, LEARNING_RATE = 128, 256, 24, 2e-3


class Transitions(NamedTuple):
    """A time limit is not a termination, so the value is bootstrapped there."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray


@dataclass(frozen=True, repr=False)
class CriticReport(Result):
    """Diagnostics on fresh states, except `bellman_error`, which is on held-out transitions.

    Attributes:
        calibration_error: The mean gap between an actor's critic and its real discounted return
            from the start of an episode, over the mean size of that return.
        critics_agree: How often two critics' greedy actions are the same, over all pairs.
    """

    returns: Returns
    calibration_error: float
    predicted: tuple[float, ...]
    realised: tuple[float, ...]
    q_mean: float
    q_deviation: float
    critics_agree: float
    ensemble_agrees: float
    actions: tuple[float, ...]
    bellman_error: float

    def __str__(self) -> str:
        return bullets(
            [
                f"The critics miss the actors' discounted returns by {self.calibration_error:.0%}. "
                f"Q is {self.q_mean:.3g} ± {self.q_deviation:.2g}, and the held-out Bellman error "
                f"is {self.bellman_error:.2g}. Acting on them gives {self.returns}."
            ]
        )


def pooled(traces: Sequence[Trace], reservoir: int = RESERVOIR) -> Transitions:
    rng = np.random.default_rng(0)
    kept = [rng.permutation(len(trace.actions))[:reservoir] for trace in traces]
    columns = (
        np.concatenate(
            [getattr(trace, name)[rows] for trace, rows in zip(traces, kept, strict=True)]
        )
        for name in Transitions._fields
    )
    order = rng.permutation(sum(map(len, kept)))
    return Transitions(*(column[order] for column in columns))


class Critics:
    """One network with an output for each actor and action, regressed on r + γ·Q_i(s′, π_i(s′)).

    Each backup freezes the network for its targets, and carries the values one step further.
    """

    def __init__(
        self, task: Task, actors: Sequence[Actor], data: Transitions, backups: int = BACKUPS
    ) -> None:
        self.task, self.actors = task, actors
        self._centre, self._spread = data.observations.mean(0), data.observations.std(0) + 1e-6
        sizes = np.abs(data.rewards)  # the network's outputs are at most about 10 in this unit
        self._unit = float(max(10 * sizes.mean(), sizes.max())) or 1.0
        with torch.random.fork_rng():
            torch.manual_seed(0)
            entry = (
                nn.Embedding(int(task.observation_space.n), HIDDEN)
                if task.is_discrete
                else nn.Linear(task.width, HIDDEN)
            )
            head = nn.Linear(HIDDEN, len(actors) * task.actions)
            self._network = nn.Sequential(
                entry, nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), head
            )
        self.bellman_error = self._fit(data, backups)

    @torch.no_grad()
    def values(self, observations: np.ndarray) -> np.ndarray:
        """Shape (observations, actors, actions)."""
        return self._q(self._inputs(observations)).numpy() * self._unit

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.values(observations).max(1).argmax(1)

    def report(self, fresh: FreshStates) -> CriticReport:
        states = np.concatenate(fresh.states)
        q, taken = self.values(states), self(states)
        greedy = q.argmax(2).T
        predicted, realised = np.array([*map(self._calibration, enumerate(fresh.episodes))]).T
        return CriticReport(
            evaluate(self.task, self),
            float(np.abs(predicted - realised).mean() / max(np.abs(realised).mean(), 1e-12)),
            tuple(predicted.tolist()),
            tuple(realised.tolist()),
            float(q.mean()),
            float(q.std()),
            float(np.mean([np.mean(a == b) for a, b in combinations(greedy, 2)] or np.nan)),
            float(np.mean(taken == ensemble(self.actors)(states))),
            tuple((np.bincount(taken, minlength=self.task.actions) / len(taken)).tolist()),
            self.bellman_error,
        )

    def _calibration(self, own: tuple[int, Sequence]) -> tuple[float, float]:
        i, episodes = own
        ends = np.concatenate([episode.observations[[0, -1]] for episode in episodes])
        value = self.values(ends)[np.arange(len(ends)), i, self.actors[i](ends)].reshape(-1, 2)
        # Past a time limit the return is unknown, so the critic's own value there is taken off.
        rest = [DISCOUNT ** len(e.actions) * (not e.terminated) for e in episodes] * value[:, 1]
        earned = [e.rewards @ DISCOUNT ** np.arange(len(e.rewards)) for e in episodes]
        return np.mean(value[:, 0] - rest), np.mean(earned)

    def _inputs(self, observations: np.ndarray) -> torch.Tensor:
        if self.task.is_discrete:
            return torch.tensor(observations[:, 0] - self.task.observation_space.start).long()
        return torch.tensor((observations - self._centre) / self._spread, dtype=torch.float32)

    def _q(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._network(inputs).view(len(inputs), len(self.actors), -1)

    def _fit(self, data: Transitions, backups: int) -> float:
        now, then = self._inputs(data.observations), self._inputs(data.next_observations)
        follow = torch.tensor(np.column_stack([a(data.next_observations) for a in self.actors]))
        actions, rewards = (
            torch.tensor(data.actions),
            torch.tensor(data.rewards / self._unit).float(),
        )
        carry = torch.tensor(DISCOUNT * ~data.terminated).float()
        # No return lies outside these. Unbounded, errors off the actor's path feed on themselves.
        lowest, highest = rewards.min().clamp(max=0), rewards.max().clamp(min=0)
        lowest, highest = lowest / (1 - DISCOUNT), highest / (1 - DISCOUNT)

        @torch.no_grad()
        def targets(rows: torch.Tensor) -> torch.Tensor:
            ahead = self._q(then[rows]).gather(2, follow[rows, :, None])[..., 0]
            return rewards[rows, None] + carry[rows, None] * ahead.clamp(lowest, highest)

        def errors(rows: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
            return self._q(now[rows])[torch.arange(len(rows)), :, actions[rows]] - wanted

        held = max(1, int(HELD_OUT * len(now)))
        optimizer = torch.optim.Adam(self._network.parameters(), LEARNING_RATE, fused=True)
        rng = torch.Generator().manual_seed(0)
        for backup in progress(range(backups), "Fitting the critics"):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - backup / backups))
            drawn = torch.randint(held, len(now), (STEPS_A_BACKUP * BATCH,), generator=rng)
            for rows, wanted in zip(drawn.split(BATCH), targets(drawn).split(BATCH), strict=True):
                optimizer.zero_grad()
                errors(rows, wanted).square().mean().backward()
                optimizer.step()
        rows = torch.arange(held)
        return errors(rows, targets(rows)).abs().mean().item() * self._unit
