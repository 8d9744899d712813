"""The form of a diagnosis's words, and its advice in each trainer's terms."""

from collections.abc import Mapping
from typing import NamedTuple

Advice = Mapping[str, str]


class Told(NamedTuple):
    headline: str
    evidence: str
    remedy: str


# A remedy in words that fit any trainer, and as the options of those that we know.
_REMEDIES: dict[str, dict[str | None, str]] = {
    "reweigh": {None: "the weight of {winner}", "trl": "{winner} in reward_weights"},
    "length_cap": {None: "the limit on a completion's length", "trl": "max_completion_length"},
    "variety": {None: "the group size or the temperature", "trl": "num_generations or temperature"},
    "no_scaling": {None: "do not divide by a group's spread", "trl": 'set scale_rewards="none"'},
    "rewards": {None: "the rewards", "trl": "reward_funcs"},
    "float32": {
        None: "Keep the weights in float32, or raise the learning rate.",
        "trl": "Load the model with dtype=torch.float32 and keep bf16=True, or raise "
        "learning_rate.",
    },
    "unmask": {
        None: "Train on completions that were cut off too, or allow longer ones.",
        "trl": "Set mask_truncated_completions=False, or raise max_completion_length.",
    },
    "by_token": {
        None: "Use a loss that weights every token alike.",
        "trl": 'Set loss_type="dapo" or "dr_grpo", which weight every token alike.',
    },
    "u_KL": {
        None: "Lower the KL penalty if the drift is unwanted.",
        "trl": "Lower beta if the drift is unwanted.",
    },
    "u_entropy": {
        None: "Lower the entropy bonus if the drift is unwanted.",
        "trl": "Lower entropy_coef if the drift is unwanted.",
    },
    "u_clip": {
        None: "Change the clipping range, or reuse each batch less.",
        "trl": "Change epsilon and epsilon_high, or lower num_iterations.",
    },
    "u_stale": {None: "Reuse each batch less.", "trl": "Lower num_iterations."},
    "u_router": {
        None: "Lower the router loss if the drift is unwanted.",
        "trl": "Lower router_aux_loss_coef if the drift is unwanted.",
    },
    "weight of u_KL": {None: "the KL penalty", "trl": "beta"},
    "weight of u_entropy": {None: "the entropy bonus", "trl": "entropy_coef"},
    "weight of u_router": {None: "the router loss", "trl": "router_aux_loss_coef"},
    "mismatch": {
        None: "Check that the sampler has the trainer's weights, number type and temperature. If "
        "it does, correct for the mismatch token by token.",
        "trl": "Check that vLLM has the trainer's weights, dtype and temperature. If it does, set "
        'vllm_importance_sampling_mode="token_truncate", which masks no rollout.',
    },
    "gradient": {None: "Add a small length reward the other way if the drift is unwanted."},
    "probe": {
        None: "Check how the loss weights short and long completions, and any KL or entropy term.",
        "trl": "Record the run with probes.",
    },
    "slower": {None: "the learning rate", "trl": "learning_rate"},
    "anchor": {None: "the KL penalty", "trl": "beta"},
    "explore": {
        None: "raise the temperature or the KL penalty, or add an entropy bonus",
        "trl": "raise temperature or beta",
    },
    "gradient_cap": {None: "the gradient is clipped", "trl": "max_grad_norm is set"},
    "no_rate": {None: "Set a learning rate above 0.", "trl": "Set learning_rate above 0."},
    "no_gradient": {
        None: "Look for a detach(), a no_grad() or a zero factor between the model and the loss."
    },
    "no_advantage": {None: "Check that the rewards can tell one completion from another."},
    "no_step": {None: "Check that the optimiser holds the model's parameters, and that it steps."},
}


def advice_for(trainer: str | None) -> Advice:
    return {name: ways.get(trainer, ways[None]) for name, ways in _REMEDIES.items()}
