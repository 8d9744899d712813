"""A trained SB3 model's score for each discrete action."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.policies import ActorCriticPolicy

from reward_lens.errors import InputError


def action_scores(name: str, model: Any, normaliser: Any) -> Callable[[np.ndarray], np.ndarray]:
    """The function takes raw observations: a VecNormalize is part of the policy."""
    policy = model.policy
    if not isinstance(model, DQN) and not isinstance(policy, ActorCriticPolicy):
        raise InputError(f"{name} is a {type(model).__name__}. Rules take PPO, A2C and DQN.")

    @torch.no_grad()
    def scores(observations: np.ndarray) -> np.ndarray:
        policy.set_training_mode(False)
        seen, _ = policy.obs_to_tensor(
            normaliser.normalize_obs(observations) if normaliser else observations
        )
        if isinstance(model, DQN):
            return policy.q_net(seen).cpu().numpy()
        return policy.get_distribution(seen).distribution.logits.cpu().numpy()

    return scores


def own_normaliser(name: str, model: Any) -> Any:
    """The VecNormalize that a model is attached to, if any."""
    normaliser = model.get_vec_normalize_env()
    # A saved PPO or A2C keeps a raw observation only if it had one. A saved DQN does not tell.
    if normaliser is None and not isinstance(model, DQN) and model._last_original_obs is not None:
        raise InputError(
            f"{name} was trained under VecNormalize, which is part of its policy. Pass "
            "(model, VecNormalize.load(...)), or give the command --normalizer. If it normalised "
            "only rewards, pass (model, None) or --normalizer none."
        )
    return normaliser
