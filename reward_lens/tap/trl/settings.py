"""What a trainer must have to be tapped, and the settings that its record keeps."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig
from trl import GRPOTrainer, RLOOTrainer

from reward_lens.errors import InputError
from reward_lens.probe import optimizer, shards, weights
from reward_lens.probe.passes import is_reentrant
from reward_lens.record.schema import KL_PENALTY
from reward_lens.wording.notes import Coded, coded

_SEAMS = (
    "_generate",
    "_calculate_rewards",
    "_generate_and_score_completions",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
    "_save_checkpoint",
    "_run_epoch",
)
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


def require_tappable(trainer: Any) -> None:
    name = type(trainer).__name__
    if not isinstance(trainer, GRPOTrainer | RLOOTrainer):
        raise InputError(
            f"AuditCallback cannot record {name}: it samples and scores no groups that the audit "
            "can see. Use TRL's GRPOTrainer or RLOOTrainer, or remove the callback."
        )
    if missing := [seam for seam in _SEAMS if not hasattr(trainer, seam)]:
        raise InputError(
            f"AuditCallback cannot record this version of {name}: it has no {missing[0]}. "
            "Install the versions of trl and transformers in constraints.txt."
        )
    layouts = (
        trainer.accelerator.parallelism_config,
        getattr(trainer.model.config, "distributed_config", None),
    )
    if any(
        (getattr(x, f"{k}_size", 1) or 1) > 1
        for x in layouts
        for k in ("tp", "cp", "sp", "pp", "ep")
    ):
        raise InputError(
            "AuditCallback cannot record tensor, context, pipeline or expert parallelism. "
            "Use DDP or FSDP2, or remove the callback."
        )


def is_rloo(trainer: Any) -> bool:
    return isinstance(trainer, RLOOTrainer)


def why_opaque(trainer: Any) -> Coded | None:
    """Engines that keep the weights, or step them, where the audit cannot look."""
    is_fsdp1 = trainer.is_fsdp_enabled and not shards.are_sharded(weights.trainable(trainer.model))
    if trainer.is_deepspeed_enabled or is_fsdp1:
        return coded("opaque_engine")
    return None


def reward_names(trainer: Any) -> list[str]:
    """The trainer's names for its reward functions, made distinct."""
    names: list[str] = []
    penalty = [KL_PENALTY] if is_rloo(trainer) and trainer.beta else []
    for name in (*trainer.reward_func_names, *penalty):
        distinct, number = name, 1
        while distinct in names:
            number += 1
            distinct = f"{name}_{number}"
        names.append(distinct)
    return names


def sampling(trainer: Any) -> dict[str, Any]:
    """The generation settings in force, with the defaults that the model's own config fills in."""
    if hasattr(trainer, "generation_config"):
        config, _ = trainer.model._prepare_generation_config(trainer.generation_config)
    else:  # vLLM samples
        given = {key: getattr(trainer.args, key) for key in _SAMPLING}
        given |= {k: v for k, v in (trainer.args.generation_kwargs or {}).items() if k in given}
        config = GenerationConfig(**given | {"top_k": max(given["top_k"] or 0, 0)}, do_sample=True)
    settings = config.to_diff_dict()
    return {k: v for k, v in settings.items() if k[0] != "_" and k != "transformers_version"}


def why_no_probes(trainer: Any, settings: dict[str, Any]) -> Coded | None:
    if not settings.get("do_sample") or settings.get("num_beams", 1) > 1:
        return coded("no_sampling")
    if type(trainer.model).__name__.startswith("Peft") and (
        trainer.model.active_peft_config.is_prompt_learning
    ):
        return coded("prompt_tuning")
    is_sharded = shards.are_sharded(weights.trainable(trainer.model))
    if is_sharded and not hasattr(shards.root(trainer.model), "reset_iter_state"):
        return coded("old_fsdp")
    return why_opaque(trainer)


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
    return getattr(trainer.optimizer, "optimizer", trainer.optimizer)


def describe(trainer: Any, parameters: weights.Tensors) -> dict[str, Any]:
    """The settings that analyses read. Paths, hosts and times would alter the head."""
    model = trainer.model
    return {
        "host": "trl",
        **{key: getattr(trainer.args, key) for key in _ARGUMENTS if hasattr(trainer.args, key)},
        "scale_rewards": getattr(trainer, "scale_rewards", "leave_one_out"),
        "optimizer": optimizer.describe(inner_optimizer(trainer)),
        "autocast": trainer.accelerator.mixed_precision,
        "weight_types": sorted({str(p.dtype).removeprefix("torch.") for p in parameters.values()}),
        "dropout": has_dropout(model),
        "parameters": list(parameters),
    }


def _drops(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
    return isinstance(rate, float) and rate > 0
