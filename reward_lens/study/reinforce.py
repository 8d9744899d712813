"""REINFORCE with a learned baseline, recorded through `AuditWrapper`, in the study's three arms."""

from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from scipy import signal
from torch import nn

from reward_lens.rules.episodes.actors import Actor
from reward_lens.rules.fusion.protocol import RANDOM_EPISODES
from reward_lens.rules.policy.banks import Rule, admit
from reward_lens.rules.policy.symbolizers import Grid
from reward_lens.tap.wrapper import AuditWrapper

Arm = Literal["baseline", "audit-only", "constrained"]

DISCOUNT, LEARNING_RATE, LARGEST_NORM, HIDDEN = 0.99, 3e-3, 1.0, 64
RETURN_SCALE = 100
# Standardising Acrobot's advantages within an episode collapses most actors to one action.
STANDARDISED = {"CartPole-v1"}
EPISODES_A_GENERATION = 50


def reset_seeds(seed: int, episodes: int) -> range:
    return range(10_000 * seed, 10_000 * seed + episodes)


def grid_seeds(seed: int) -> range:
    return range(10_000 * seed + 100_000, 10_000 * seed + 100_000 + RANDOM_EPISODES)


class Agent(nn.Module):
    def __init__(self, width: int, actions: int) -> None:
        super().__init__()
        self.policy, self.value = (
            nn.Sequential(
                nn.Linear(width, HIDDEN),
                nn.Tanh(),
                nn.Linear(HIDDEN, HIDDEN),
                nn.Tanh(),
                nn.Linear(HIDDEN, outputs),
            )
            for outputs in (actions, 1)
        )

    def actor(self, name: str) -> Actor:
        """Acts in NumPy, which is quicker on one observation. It shares the weights."""
        w1, b1, w2, b2, w3, b3 = (p.detach().numpy().T for p in self.policy.parameters())
        return Actor(name, lambda s: np.tanh(np.tanh(s @ w1 + b1) @ w2 + b2) @ w3 + b3, self)


class Observer:
    """Counts what the actor does in each cell. The constrained arm turns the counts into a mask."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.generations: list[tuple[Rule, ...]] = []
        self._episodes: list[tuple[np.ndarray, ...]] = []

    def add(self, states: np.ndarray, *actions_rewards_masked: np.ndarray) -> None:
        self._episodes.append((self.grid(states), *actions_rewards_masked))
        if len(self._episodes) % EPISODES_A_GENERATION == 0:
            cells, actions, rewards, _ = self.columns()
            self.generations.append(admit("", cells, actions, rewards))

    def columns(self) -> list[np.ndarray]:
        """Every step's cell, action, reward, and whether the mask chose it."""
        return [np.concatenate(column) for column in zip(*self._episodes, strict=True)]


def train(
    name: str, seed: int, episodes: int, path: Path, arm: Arm = "baseline", grid: Grid | None = None
) -> tuple[Agent, Observer | None]:
    observer = Observer(grid) if grid and arm != "baseline" else None
    with AuditWrapper(gymnasium.make(name, disable_env_checker=True), path) as env:
        spaces: Any = env.observation_space, env.action_space
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            agent = Agent(spaces[0].shape[0], int(spaces[1].n))
        optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE)
        env.watch(optimizer, agent)
        actor, rng = agent.actor(""), np.random.default_rng(seed)
        for reset_seed in reset_seeds(seed, episodes):
            rules = observer.generations[-1:] if observer and arm == "constrained" else []
            mask = {rule.cell: rule.action for bank in rules for rule in bank}
            steps = _play(env, reset_seed, actor, rng, grid, mask)
            if observer:
                observer.add(*steps)
            states, actions, rewards, masked = steps
            returns = signal.lfilter([1 / RETURN_SCALE], [1, -DISCOUNT], rewards[::-1])[::-1]
            error = torch.tensor(returns.copy()).float() - agent.value(torch.tensor(states))[:, 0]
            advantages = error.detach()
            if name in STANDARDISED:
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            env.add_advantages(advantages)
            chances = agent.policy(torch.tensor(states)).log_softmax(1)
            # A masked step's action has probability 1, so it gives no policy gradient.
            chosen = chances[range(len(actions)), actions] * torch.tensor(~masked)
            optimizer.zero_grad()
            (error.square().mean() - (advantages * chosen).mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), LARGEST_NORM)
            optimizer.step()
    return agent, observer


def _play(
    env: Any, seed: int, actor: Actor, rng: np.random.Generator, grid: Any, mask: dict[int, int]
) -> list[np.ndarray]:
    """States, actions, rewards, and whether the mask chose each action."""
    state, steps, done = env.reset(seed=seed)[0], [], False
    while not done:
        forced = mask.get(grid(state[None]).item()) if mask else None
        scores = actor.scores(state)
        action = int((scores + rng.gumbel(size=len(scores))).argmax()) if forced is None else forced
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((state, action, reward, forced is not None))
        state, done = following, terminated or truncated
    return [np.array(column) for column in zip(*steps, strict=True)]
