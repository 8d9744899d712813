"""What can be measured of a trainer, judged by what it does and not by its class."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from reward_lens.errors import InputError
from reward_lens.probe import optimizer, shards, weights, zero
from reward_lens.tap.trl import settings
from reward_lens.wording.notes import Coded, coded, recalled, say

_BATCH_METHODS = ("_generate_and_score_completions", "_prepare_training_batch")
_LOOP_METHODS = ("_save_checkpoint", "_run_epoch", "_get_grad_norm")
_LOSS_METHODS = {"compute_loss", "_compute_loss"}


def require_rollouts(trainer: Any) -> None:
    name = type(trainer).__name__
    has_batches = batch_method(trainer) and hasattr(trainer, "_calculate_rewards")
    if not (has_batches or settings.is_async(trainer)):
        raise InputError(
            f"AuditCallback cannot record {name}: it samples and scores no groups that the audit "
            "can see. Use TRL's GRPOTrainer, RLOOTrainer or, from TRL 1.21, AsyncGRPOTrainer. "
            "For any other loop, use LanguageRecorder."
        )
    if missing := [method for method in _LOOP_METHODS if not hasattr(trainer, method)]:
        raise InputError(
            f"AuditCallback cannot record this version of {name}: it has no {missing[0]}. "
            "Install transformers 5.10 or later."
        )


def batch_method(trainer: Any) -> str | None:
    """The one that samples a batch, scores it, and returns it with its advantages."""
    return next((method for method in _BATCH_METHODS if hasattr(trainer, method)), None)


def trl_loss(trainer: Any) -> Any:
    """TRL's `_compute_loss`, if each override of the loss goes on to call the one beneath it."""
    for kind in type(trainer).__mro__:
        if _is_trls(kind) and "_compute_loss" in vars(kind):
            return vars(kind)["_compute_loss"]
        for method in _LOSS_METHODS & vars(kind).keys():
            code = getattr(inspect.unwrap(vars(kind)[method]), "__code__", None)
            if not (code and _LOSS_METHODS.intersection(code.co_names)):
                return None
    return None


def splits_model(trainer: Any) -> bool:
    """Whether ranks share out the work of one pass, as under tensor parallelism."""
    layouts = (
        trainer.accelerator.parallelism_config,
        getattr(trainer.model.config, "distributed_config", None),
    )
    kinds = ("tp", "cp", "sp", "pp", "ep")
    sizes = [getattr(layout, f"{kind}_size", 1) or 1 for layout in layouts for kind in kinds]
    return max(trainer.get_tp_size(), *sizes) > 1


def hides_weights(trainer: Any) -> bool:
    return any(map(zero.is_out_of_reach, trainer.model.parameters()))


def why_no_digests(trainer: Any) -> Coded | None:
    """Of updates. Engines may keep the weights, or step them, where the audit cannot look."""
    if splits_model(trainer):
        return coded("split_model")
    if trainer.is_fsdp_enabled and not shards.are_sharded(weights.trainable(trainer.model)):
        return coded("opaque_engine")
    return coded("hidden_weights") if hides_weights(trainer) else None


def why_no_probes(trainer: Any, sampling: Mapping[str, Any]) -> Coded | None:
    model = trainer.model
    if reason := why_no_digests(trainer):
        return reason
    if settings.is_async(trainer):
        return coded("asynchronous")
    # Unsloth also patches the classes of transformers, and so a model that any trainer holds.
    if "unsloth" in sys.modules or not _samples_as_trl(trainer):
        return coded("copied_trainer")
    if {"image", "images"} & set(getattr(trainer.train_dataset, "column_names", None) or ()):
        return coded("images")
    if not sampling.get("do_sample") or sampling.get("num_beams", 1) > 1:
        return coded("no_sampling")
    if type(model).__name__.startswith("Peft") and model.active_peft_config.is_prompt_learning:
        return coded("prompt_tuning")
    is_fsdp2 = any(hasattr(parameter, "to_local") for parameter in model.parameters())
    if is_fsdp2 and not hasattr(shards.root(model), "reset_iter_state"):
        return coded("old_fsdp")
    return None


def why_no_budget(trainer: Any) -> Coded | None:
    """In a run that is probed."""
    if not trl_loss(trainer):
        return coded("own_loss")
    if trainer.is_deepspeed_enabled:
        return coded("deepspeed_step")
    return optimizer.why_unknown(settings.inner_optimizer(trainer))


def notice(trainer: Any, config: Mapping[str, Any]) -> str | None:
    """What a run will and will not give, unless it gives all that was asked for."""
    no_digests = why_no_digests(trainer)
    reason = no_digests or config["no_budget"]
    if not reason or reason["code"] == "probes_off":
        return None
    code = "gives_rollouts" if no_digests else "gives_digests"
    return say(code if config["no_probes"] else "gives_movement", reason=recalled(reason))


def _samples_as_trl(trainer: Any) -> bool:
    return any(_is_trls(kind) and "_generate" in vars(kind) for kind in type(trainer).__mro__)


def _is_trls(kind: type) -> bool:
    return kind.__module__.startswith("trl.")
