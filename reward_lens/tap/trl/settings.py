"""How a trainer is set up, and the settings that its record keeps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from reward_lens.probe import optimizer, weights, zero
from reward_lens.probe.passes import is_reentrant
from reward_lens.record.schema import KL_PENALTY
from reward_lens.tap.trl import deepspeed

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ARGUMENTS = (
    "loss_type",
    "multi_objective_aggregation",
    "normalize_advantages",
    "num_generations",
    "num_iterations",
    "steps_per_generation",
    "gradient_accumulation_steps",
    "max_completion_length",
    "mask_truncated_completions",
    "top_entropy_quantile",
    "off_policy_mask_threshold",
    "max_grad_norm",
    "weight_decay",
    "use_vllm",
    "seed",
)


def is_rloo(trainer: Any) -> bool:
    return hasattr(trainer.args, "normalize_advantages")


def is_async(trainer: Any) -> bool:
    """Whether a loop in another process samples and scores, as in AsyncGRPO."""
    return hasattr(getattr(trainer, "loop_cls", None), "compute_advantages")


def kl_coefficient(trainer: Any) -> float:
    """In the loss. RLOO takes its penalty off the reward."""
    return 0.0 if is_rloo(trainer) else getattr(trainer, "beta", 0.0)


def reward_names(trainer: Any) -> list[str]:
    penalty = [KL_PENALTY] if is_rloo(trainer) and trainer.beta else []
    return distinct([*trainer.reward_func_names, *penalty])


def distinct(names: Iterable[str]) -> list[str]:
    """With a number after each name that is repeated."""
    numbered: list[str] = []
    for name in names:
        free, number = name, 1
        while free in numbered:
            number += 1
            free = f"{name}_{number}"
        numbered.append(free)
    return numbered


def sampling(trainer: Any) -> dict[str, Any]:
    """The generation settings in force, with the defaults that the model's own config fills in."""
    if hasattr(trainer, "generation_config"):
        config, _ = trainer.model._prepare_generation_config(trainer.generation_config)
    else:  # vLLM samples
        given = {key: getattr(trainer.args, key, None) for key in _SAMPLING}
        more = getattr(trainer.args, "generation_kwargs", None) or {}
        given |= {key: value for key, value in more.items() if key in given}
        config = GenerationConfig(**given | {"top_k": max(given["top_k"] or 0, 0)}, do_sample=True)
    settings = config.to_diff_dict()
    return {k: v for k, v in settings.items() if k[0] != "_" and k != "transformers_version"}


def has_candidates(trainer: Any) -> bool:
    """Whether vLLM says which tokens each was sampled from. The loss then scores just those."""
    return bool(
        trainer.use_vllm and getattr(trainer.vllm_generation, "return_sampling_mask", False)
    )


def has_entropy_bonus(trainer: Any) -> bool:
    return bool(getattr(trainer, "_entropy_bonus_enabled", False))


def has_router_loss(trainer: Any) -> bool:
    return bool(getattr(trainer, "aux_loss_enabled", False))


def weights_tokens(trainer: Any) -> bool:
    """Whether the loss weights a fresh rollout's tokens unequally, by design."""
    corrects = trainer.use_vllm and getattr(trainer, "vllm_importance_sampling_correction", False)
    by_token = corrects and trainer.vllm_importance_sampling_mode.startswith("token")
    return bool(by_token or getattr(trainer, "top_entropy_quantile", 1) < 1)


def is_audible(trainer: Any) -> bool:
    """Whether hooks can read rollouts' scores off the trainer's own pass, and leave it as it is."""
    modules = [*trainer.model_wrapped.modules(), *trainer.model.modules()]
    return not (
        has_entropy_bonus(trainer)
        or weights_tokens(trainer)
        or trainer.args.torch_compile
        # Listening would reorder ZeRO-3's gathers, so a fault on one rank would leave it astray.
        or zero.are_cut(trainer.model.parameters())
        or any(is_reentrant(module) or _is_compiled(module) for module in modules)
    )


def _is_compiled(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl) or hasattr(module.forward, "_torchdynamo_orig_callable")


def head_type(trainer: Any) -> torch.dtype | None:
    """The type in which the head multiplies, if not that of the hidden states."""
    if getattr(trainer.args, "cast_lm_head_to_fp32", False):
        return torch.float32
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision)


def has_absolute_positions(model: Any) -> bool:
    """Only rotary positions are known not to mind a shift."""
    keys = vars(model.config.get_text_config())
    return not any("rope" in key or "rotary" in key for key in keys)


def has_dropout(model: nn.Module) -> bool:
    return any(map(_drops, model.modules()))


def inner_optimizer(trainer: Any) -> Any:
    outer = engine.optimizer if (engine := deepspeed.engine(trainer)) else trainer.optimizer
    return getattr(outer, "optimizer", outer)


def describe(trainer: Any, parameters: weights.Tensors) -> dict[str, Any]:
    """The settings that analyses read. Paths, hosts and times would alter the head."""
    model, engine = trainer.model, deepspeed.engine(trainer)
    types = {deepspeed.stepped_type(engine)} if engine else {p.dtype for p in parameters.values()}
    return {
        "host": "trl",
        **{key: getattr(trainer.args, key) for key in _ARGUMENTS if hasattr(trainer.args, key)},
        **_advantages(trainer),
        "optimizer": optimizer.describe(inner_optimizer(trainer)),
        "autocast": trainer.accelerator.mixed_precision,
        "weight_types": sorted(str(kind).removeprefix("torch.") for kind in types),
        "dropout": has_dropout(model),
        "parameters": list(parameters),
    }


def _advantages(trainer: Any) -> dict[str, Any]:
    if is_async(trainer):
        facts = {"source": "async_grpo", "use_vllm": True}  # its options are not GRPOTrainer's
        is_trls = trainer.loop_cls.compute_advantages.__module__.startswith("trl.")
        return facts | ({"scaling": "group_population", "scaling_epsilon": 1e-8} if is_trls else {})
    scaling = "leave_one_out" if is_rloo(trainer) else None
    return {"scale_rewards": getattr(trainer, "scale_rewards", scaling)}


def _drops(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
    return isinstance(rate, float) and rate > 0
