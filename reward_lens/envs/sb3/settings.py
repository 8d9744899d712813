"""An SB3 model's parameters and optimisers, and the settings that its record keeps."""

from operator import attrgetter
from typing import Any

import stable_baselines3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch.optim import Optimizer

from reward_lens.probe import optimizer, weights
from reward_lens.wording.notes import coded

ALGORITHMS = {
    name: getattr(stable_baselines3, name) for name in ["A2C", "DDPG", "DQN", "PPO", "SAC", "TD3"]
}
_SETTINGS = ("gamma", "gae_lambda", "n_steps", "n_epochs", "batch_size", "normalize_advantage")


def named_parameters(model: Any) -> weights.Tensors:
    named = dict(model.policy.named_parameters())
    if getattr(model, "log_ent_coef", None) is not None:  # SAC's temperature
        named["log_ent_coef"] = model.log_ent_coef
    return named


def optimizers(model: Any) -> dict[str, Optimizer]:
    saved = {name: attrgetter(name)(model) for name in model._get_torch_save_params()[0]}
    return {name: value for name, value in saved.items() if isinstance(value, Optimizer)}


def algorithm(model: Any) -> str:
    """The name of the nearest class that SB3 itself ships."""
    known = (kind for kind in type(model).__mro__ if kind in ALGORITHMS.values())
    return next(known, type(model)).__name__


def is_known(model: Any) -> bool:
    return algorithm(model) in ALGORITHMS


def describe(model: Any) -> dict[str, Any]:
    name = algorithm(model)
    config = {
        "host": "sb3",
        "algorithm": name,
        "seed": model.seed,
        "normalised_observations": bool(getattr(model.get_vec_normalize_env(), "norm_obs", False)),
        **{key: getattr(model, key) for key in _SETTINGS if hasattr(model, key)},
    }
    if isinstance(model, OnPolicyAlgorithm):
        return config | {"optimizer": optimizer.describe(model.policy.optimizer)}
    return config | {"no_selection": coded("off_policy", name=name)}
