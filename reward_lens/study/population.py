"""What one task's observed actors give: the fixed-grid protocol, and default fusion beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reward_lens.rules.auditing.agreement import FreshStates, opportunity
from reward_lens.rules.auditing.audit import audit
from reward_lens.rules.auditing.coding import code_trace
from reward_lens.rules.auditing.lookahead import look_ahead
from reward_lens.rules.episodes.actors import Actor, ensemble
from reward_lens.rules.episodes.evaluation import evaluate
from reward_lens.rules.episodes.task import Policy, Task
from reward_lens.rules.episodes.traces import read_trace
from reward_lens.rules.fusion import protocol
from reward_lens.rules.policy.banks import Labels
from reward_lens.rules.policy.fused import FusedPolicy
from reward_lens.rules.policy.symbolizers import Grid
from reward_lens.study.arms import RECORD, load_actor

STRICT_CONFIDENCE = 0.9
STRATA = {"CartPole-v1": 2}  # the pole's angle


def run_protocol(
    _: Path, name: str, folders: Mapping[int, Path], grid: Grid, labels: Labels
) -> dict[str, Any]:
    task = Task(name)
    actors = [load_actor(folder, task, seed) for seed, folder in folders.items()]
    traces = [read_trace(folder / RECORD, task) for folder in folders.values()]
    best = actors[int(np.argmax([*map(protocol.training_return, traces)]))]
    policy, strict = (
        protocol.confidence_fusion(task, grid, actors, traces, labels, *least)
        for least in ((), (STRICT_CONFIDENCE,))
    )
    policies = {
        "confidence": policy,
        "confidence, sampled deployment": _sampling(policy, ensemble(actors), task.actions),
        "confidence, threshold 0.90": strict,
        **dict(protocol.ablations(task, policy, actors[0], best)),
    }
    fresh = FreshStates(task, actors)
    episodes = [episode for played in fresh.episodes for episode in played]
    return {
        "returns": {label: evaluate(task, each) for label, each in policies.items()},
        "rules": len(policy.rules),
        "strict_rules": len(strict.rules),
        "best_in_training": best.name,
        "fidelity": fresh.fidelity(policy.banks, grid),
        "gains": fresh.gain_over_floor(policy.banks, grid),
        "pairs": fresh.pairs(policy.banks, grid),
        "strata": fresh.strata(0, 1, STRATA[name]) if name in STRATA else {},
        "opportunity": opportunity(policy.banks, grid),
        "lookahead": look_ahead(task, policy, ensemble(actors), episodes),
        "codings": [code_trace(trace, grid) for trace in traces] if labels == "sampled" else [],
    }


def run_default(_: Path, name: str, folders: Mapping[int, Path], backups: int) -> dict[str, Any]:
    task = Task(name)
    actors = [load_actor(folder, task, seed) for seed, folder in folders.items()]
    result = audit(actors, name, [folder / RECORD for folder in folders.values()], backups=backups)
    return result.to_dict() | {
        "rules": len(result.policy.rules),
        "sampled_actors": {actor.name: evaluate(task, actor.sampling()) for actor in actors},
    }


def _sampling(policy: FusedPolicy, fallback: Actor, actions: int) -> Policy:
    """The winning rule acts with its confidence as the chance. Else another action is drawn."""
    rng = np.random.default_rng(0)
    drawing = protocol.variant(policy, fallback=fallback.sampling())
    chances = {c: max(vote.rule.confidence for vote in votes) for c, votes in policy.votes.items()}

    def act(observations: np.ndarray) -> np.ndarray:
        cells = policy.symbolizer(observations).tolist()
        strays = rng.random(len(cells)) > [chances.get(cell, 1) for cell in cells]
        return (drawing.act(observations) + strays * rng.integers(1, actions, len(cells))) % actions

    return act
