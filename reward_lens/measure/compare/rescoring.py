"""Call a user's reward functions on recorded rollouts, as TRL calls them or one at a time."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.progress import progress
from reward_lens.record import Record
from reward_lens.record.rollout import each_row, evaluate
from reward_lens.stats.groups import Groups

Reward = Callable[..., Any]
Rewards = Mapping[str, Reward] | list[Reward] | tuple[Reward, ...] | Reward | None

_OF_A_BATCH = {"prompts", "completions", "completion_ids"}


def named(rewards: Rewards) -> dict[str, Reward]:
    """Functions that come without names go by their own, as in TRL."""
    if isinstance(rewards, Mapping):
        by_name = dict(rewards)
    else:
        listed = rewards if isinstance(rewards, list | tuple) else [rewards] if rewards else []
        by_name = {_name_of(reward): reward for reward in listed}
        if len(by_name) < len(listed):
            raise InputError('Two rewards have one name. Give each its own: {"judge": judge}.')
    for name, reward in by_name.items():
        if not (isinstance(name, str) and callable(reward)) or hasattr(reward, "state_dict"):
            raise InputError(
                'rewards takes functions, as in {"judge": judge}. To use a reward model, call it '
                "from a function of `completions`."
            )
    return by_name


def rescore(record: Record, rewards: Mapping[str, Reward]) -> dict[str, np.ndarray]:
    """In order and on the caller's thread, since graders keep state and set alarms."""
    scores: dict[str, list[float]] = {name: [] for name in rewards}
    pieces = [piece for piece in record.pieces("rollouts") if piece.wanted_rows and rewards]
    last = record.entries_of("rollouts")[-1].core["step"]
    # One loop serves every call, as a client may be bound to it. A notebook's own is busy.
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        try:
            for piece in progress(pieces, "Scoring", len(pieces)):
                rows = piece.read()
                batches = Groups(rows["batch"].to_numpy())
                for batch in (rows[batches.rows(i)] for i in range(len(batches))):
                    for name, reward in rewards.items():
                        if _takes_a_batch(reward):
                            given = _arguments(batch, last + 1)
                            scores[name] += _called(name, reward, given, thread, runner)
                        else:
                            scores[name] += (evaluate(name, reward, r) for r in each_row(batch))
        finally:
            thread.submit(runner.close)
    return {name: np.array(values) for name, values in scores.items()}


def _name_of(reward: Any) -> str:
    inner = getattr(reward, "func", reward)  # of a partial
    return getattr(inner, "__name__", type(inner).__name__)


def _takes_a_batch(reward: Reward) -> bool:
    parameters = inspect.signature(reward).parameters.values()
    return any(p.name in _OF_A_BATCH for p in parameters) or all(
        p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters
    )


def _arguments(batch: pa.Table, steps: int) -> dict[str, Any]:
    def words(chats: str, texts: str) -> list[Any]:
        pairs = zip(batch[chats].to_pylist(), batch[texts].to_pylist(), strict=True)
        return [json.loads(chat) if chat else text for chat, text in pairs]

    data = [json.loads(row or "{}") for row in batch["data"].to_pylist()]
    columns = {name: [row.get(name) for row in data] for name in {n for row in data for n in row}}
    return columns | {
        "prompts": words("prompt_messages", "prompt"),
        "completions": words("messages", "text"),
        "completion_ids": batch["token_ids"].to_pylist(),
        "trainer_state": SimpleNamespace(global_step=batch["step"][0].as_py(), max_steps=steps),
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }


def _called(
    name: str,
    reward: Reward,
    given: dict[str, Any],
    thread: ThreadPoolExecutor,
    runner: asyncio.Runner,
) -> list[float]:
    step, count = given["trainer_state"].global_step, len(given["prompts"])
    parameters = inspect.signature(reward).parameters
    has_room = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    try:
        result = reward(**{key: given[key] for key in given if has_room or key in parameters})
        if inspect.isawaitable(result):
            result = thread.submit(runner.run, result).result()
        if isinstance(result, Mapping):
            raise TypeError("it returned a dict")
        scores = [math.nan if score is None else float(score) for score in result]
    except Exception as error:
        raise InputError(
            f"Reward {name!r} failed on the batch of step {step} with {type(error).__name__}: "
            f"{error}. It is given {', '.join(sorted(given))}, and must return a number or None "
            "for each completion."
        ) from error
    if len(scores) != count or any(map(math.isinf, scores)):
        raise InputError(
            f"Reward {name!r} must return a finite number or None for each of the {count} "
            f"completions of step {step}, and returned {len(scores)} values up to "
            f"{max(map(abs, scores), default=0):g}."
        )
    return scores
