"""The fixed-grid protocol: quartile cells, banks from training traces, and every ablation of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reward_lens.rules.episodes.actors import Actor, ensemble
from reward_lens.rules.episodes.task import Task, random_policy, states_of
from reward_lens.rules.episodes.traces import Trace
from reward_lens.rules.policy.banks import LEAST_CONFIDENCE, Labels
from reward_lens.rules.policy.fused import FusedPolicy
from reward_lens.rules.policy.symbolizers import Grid

RANDOM_EPISODES = 24
REPLICATES = 5
LATEST_EPISODES = 50


def quartile_grid(task: Task, blocks: Sequence[range]) -> Grid:
    """Cut at the quartiles of uniform-random episodes, so it can be frozen before any training."""
    played = [task.play(random_policy(task.actions, b[0]), b[:RANDOM_EPISODES]) for b in blocks]
    return Grid.of_quartiles(np.concatenate([*map(states_of, played)]))


def training_return(trace: Trace) -> float:
    returns = trace.episode_returns()[-LATEST_EPISODES:]
    return float(returns.mean()) if len(returns) else -np.inf


def confidence_fusion(
    task: Task,
    grid: Grid,
    actors: Sequence[Actor],
    traces: Sequence[Trace],
    labels: Labels = "sampled",
    least_confidence: float = LEAST_CONFIDENCE,
) -> FusedPolicy:
    """The most confident rule decides, and the ensemble does at a blind spot."""
    pairs = zip(actors, traces, strict=True)
    banks = [trace.bank(actor, grid, labels, least_confidence) for actor, trace in pairs]
    return FusedPolicy(grid, banks, task.names, "confidence", fallback=ensemble(actors))


def variant(policy: FusedPolicy, **changes: Any) -> FusedPolicy:
    settings = {name: getattr(policy, name) for name in ("arbiter", "weights", "fallback")}
    return FusedPolicy(policy.symbolizer, policy.banks, policy.names, **settings | changes)


def ablations(
    task: Task, policy: FusedPolicy, first: Actor, best_in_training: Actor
) -> Iterator[tuple[str, Any]]:
    yield "mean reward first", variant(policy, arbiter="reward")
    yield "support first", variant(policy, arbiter="support")
    yield "conflicts deferred to the ensemble", variant(policy, arbiter="defer")
    yield "unanimous rules only", variant(policy, arbiter="unanimous")
    yield "fallback to the first actor", variant(policy, fallback=first)
    yield "fallback to the best in training", variant(policy, fallback=best_in_training)
    yield "random rule", variant(policy, arbiter="random")
    for stream in range(1, REPLICATES + 1):
        yield f"random rule, replicate {stream}", variant(policy, arbiter="random", seed=stream)
    for stream in range(1, REPLICATES + 1):
        yield f"random actions, replicate {stream}", random_policy(task.actions, stream)
