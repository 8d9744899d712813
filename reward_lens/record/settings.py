"""A trainer's settings in our own terms. No other module reads a trainer's option names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from reward_lens.stats.advantage import EPSILON, Scaling
from reward_lens.wording.notes import recalled


class Optimizer(NamedTuple):
    name: str
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What held from one start of a run to the next. None means unknown.

    Attributes:
        trainer: Whose options advice may name.
        masks_tokens: Whether the loss leaves out some tokens, such as those of low entropy.
        sampled_apart: Whether another engine sampled, so that its probabilities may differ.
        always_clips: Whether the loss can clip a ratio of 1.
        short_weights: The trained weights' type, if it has 16 bits.
        short_arithmetic: Whether gradients were computed in 16 bits.
        standardises: Whether a control run standardises each buffer's advantages.
        no_probes, no_budget, no_selection: Why the record lacks these, if it does.
    """

    trainer: str | None = None
    scaling: Scaling | None = None
    length_cap: int | None = None
    masks_truncated: bool | None = None
    masks_tokens: bool = False
    sampled_apart: bool = False
    always_clips: bool = False
    truncated_sampling: bool = False
    dropout: bool = False
    optimizer: Optimizer | None = None
    short_weights: str | None = None
    short_arithmetic: bool = False
    standardises: bool = False
    no_probes: str | None = None
    no_budget: str | None = None
    no_selection: str | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Settings:
        """From the `config` of a ledger's `start` entry."""
        short = min({"bfloat16", "float16"} & set(config.get("weight_types", ())), default=None)
        masks = config.get("top_entropy_quantile", 1), config.get("off_policy_mask_threshold")
        reasons = ("no_probes", "no_budget", "no_selection")
        no_probes, no_budget, no_selection = (
            recalled(config[name]) if config.get(name) else None for name in reasons
        )
        return cls(
            trainer=config.get("source") or config.get("host"),
            scaling=_scaling(config),
            length_cap=config.get("max_completion_length"),
            masks_truncated=config.get("mask_truncated_completions"),
            masks_tokens=masks != (1, None),
            sampled_apart=bool(config.get("use_vllm")),
            always_clips=config.get("loss_type") == "cispo",
            truncated_sampling=bool(config.get("truncated_sampling")),
            dropout=bool(config.get("dropout")),
            optimizer=Optimizer(**config["optimizer"]) if "optimizer" in config else None,
            short_weights=short,
            short_arithmetic=bool(short) or config.get("autocast") in ("bf16", "fp16"),
            standardises=bool(config.get("normalize_advantage")),
            no_probes=no_probes,
            no_budget=no_budget,
            no_selection=no_selection,
        )


def _scaling(config: Mapping[str, Any]) -> Scaling | None:
    if config.get("multi_objective_aggregation") == "normalize_then_sum":
        return Scaling("each_reward")
    by = config.get("scaling") or config.get("scale_rewards")
    if by == "leave_one_out" and config.get("normalize_advantages"):
        return Scaling("leave_one_out_by_batch")
    return Scaling(by, epsilon=config.get("scaling_epsilon", EPSILON)) if by else None
