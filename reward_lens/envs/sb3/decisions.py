"""Log a few decisions with their probabilities, so that a checkpoint can be held to them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor

from reward_lens.envs.sb3 import settings
from reward_lens.probe import passes, weights
from reward_lens.record.spaces import MOST_VALUES, describe

MOST_A_BATCH, ONE_IN = 8, 256


def sampled(model: Any, step: int) -> Iterator[dict[str, Any]]:
    """Some of the rollout buffer's decisions, as the policy made them. Images are too large."""
    buffer = model.rollout_buffer
    if settings.is_known(model) and len(_flat(model._last_obs, 0)) <= MOST_VALUES:
        for time in range(0, buffer.buffer_size, ONE_IN)[:MOST_A_BATCH]:
            seen = _flat(buffer.observations, (time, 0))
            yield _row(step, seen, buffer.actions[time, 0], buffer.log_probs[time, 0])


def rescored(model: Any, step: int) -> Iterator[dict[str, Any]]:
    """The final weights made no decision, so they score one on each latest observation."""
    if settings.is_known(model):
        count = min(model.n_envs, MOST_A_BATCH)
        inputs = np.array([_flat(model._last_obs, i) for i in range(count)])
        actions = model.rollout_buffer.actions.reshape(model.n_steps * model.n_envs, -1)[:count]
        for row in zip(inputs, actions, log_probabilities(model, inputs, actions), strict=True):
            yield _row(step, *row)


def log_probabilities(model: Any, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    parts, policy = describe(model.observation_space), model.policy
    columns = np.split(inputs, np.cumsum([math.prod(part["shape"]) for part in parts])[:-1], 1)
    seen = {
        part["key"]: values.reshape(-1, *part["shape"]).copy()
        for part, values in zip(parts, columns, strict=True)
    }
    taken = (
        torch.tensor(actions, device=policy.device).float().reshape(-1, *model.action_space.shape)
    )
    with passes.borrowed(policy, weights.trainable(policy)), torch.no_grad():
        policy.set_training_mode(False)
        tensors = obs_as_tensor(seen.get(None, seen), policy.device)
        return policy.get_distribution(tensors).log_prob(taken).cpu().numpy()


def _flat(observations: Any, index: Any) -> np.ndarray:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    return np.concatenate([np.ravel(part[index]) for part in parts], dtype=np.float32)


def _row(step: int, seen: np.ndarray, action: np.ndarray, log_probability: Any) -> dict[str, Any]:
    action = action.astype(np.float32)
    return {"step": step, "input": seen, "action": action, "log_probability": log_probability}
