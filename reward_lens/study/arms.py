"""One actor of one arm: train it, check its record, and measure what its own bank does to it."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

from reward_lens.envs.replay import replay
from reward_lens.probe import weights
from reward_lens.record import open_record
from reward_lens.rules.episodes.actors import Actor
from reward_lens.rules.episodes.evaluation import evaluate
from reward_lens.rules.episodes.seeds import EVALUATION
from reward_lens.rules.episodes.task import Task, states_of
from reward_lens.rules.episodes.traces import Trace, read_trace
from reward_lens.rules.fusion.protocol import training_return
from reward_lens.rules.policy.fused import FusedPolicy
from reward_lens.rules.policy.symbolizers import Grid
from reward_lens.study import reinforce
from reward_lens.study.reinforce import Agent, Arm, Observer

RECORD, WEIGHTS = "record", "weights.npz"


def run_arm(
    folder: Path, name: str, arm: Arm, seed: int, episodes: int, grid: Grid
) -> dict[str, Any]:
    agent, observer = reinforce.train(name, seed, episodes, folder / RECORD, arm, grid)
    arrays: dict[str, Any] = {key: value.numpy() for key, value in agent.state_dict().items()}
    np.savez(folder / WEIGHTS, **arrays)
    task, record, actor = Task(name), open_record(folder / RECORD), agent.actor(f"seed {seed}")
    trace = read_trace(record, task)
    return {
        "seed": seed,
        "weights": weights.digest(agent.state_dict()),
        "head": record.head,
        "verifies": record.verify().ok,
        "replays": replay(record, checkpoint=agent).ok,
        "transitions": len(trace.actions),
        "training_return": training_return(trace),
        "episode_returns": trace.episode_returns(),
        "network_return": evaluate(task, actor).mean.value,
        **(_bank_diagnostics(task, actor, trace, observer) if observer else {}),
    }


def load_actor(folder: Path, task: Task, seed: int) -> Actor:
    agent = Agent(task.width, task.actions)
    with np.load(folder / WEIGHTS) as arrays:
        agent.load_state_dict({key: torch.tensor(arrays[key]) for key in arrays})
    return agent.actor(f"seed {seed}")


def _bank_diagnostics(task: Task, actor: Actor, trace: Trace, observer: Observer) -> dict[str, Any]:
    grid, bank = observer.grid, trace.bank(actor, observer.grid)
    hybrid = FusedPolicy(grid, [bank], task.names, "confidence", fallback=actor)
    played = task.play(hybrid.act, EVALUATION)
    steered, own = states_of(played), states_of(task.play(actor, EVALUATION))
    fired = bank(grid(own))
    cells, actions, _, masked = observer.columns()
    generations = [{rule.cell: rule.action for rule in rules} for rules in observer.generations]
    changes = [(a, new.get(c)) for old, new in pairwise(generations) for c, a in old.items()]
    return {
        "hybrid_return": np.mean([episode.rewards.sum() for episode in played]),
        "override_share": np.mean(hybrid.act(steered) != actor(steered)),
        "coverage": np.mean(fired >= 0),
        "agreement": _share((fired == actor(own))[fired >= 0]),
        "training_cells": _effective_count(cells),
        "evaluation_cells": _effective_count(grid(steered)),
        "masked_share": masked.mean(),
        "mask_made_evidence": _share(masked[bank(cells) == actions]),
        "retractions": sum(after is None for _, after in changes),
        "action_changes": sum(after not in (None, before) for before, after in changes),
    }


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else np.nan


def _effective_count(cells: np.ndarray) -> float:
    return float(2 ** stats.entropy(np.unique(cells, return_counts=True)[1], base=2))
