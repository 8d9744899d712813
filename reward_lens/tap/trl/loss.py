"""Split a micro-batch's loss by running TRL's own loss again with parts of it switched off."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from reward_lens.probe.passes import RandomState
from reward_lens.probe.weights import Tensors
from reward_lens.tap.patches import Overlay
from reward_lens.tap.trl.settings import has_absolute_positions, is_rloo

# Added to the trainer's batch, this tensor follows its rows through shuffling and splitting.
ROW_IDS = "audit_row_ids"
_NO_REGULARISERS = {"beta": 0.0, "_entropy_bonus_enabled": False, "aux_loss_enabled": False}
LOG_PROBABILITY, ENTROPY, ROUTER = range(3)  # the model's outputs, as the loss receives them
_NO_CLIPPING = {
    "epsilon_low": math.inf,
    "epsilon_high": math.inf,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
}


class Use(NamedTuple):
    """Rollouts as the loss weighted them, in one micro-batch or in a whole update."""

    ids: list[int]
    weights: list[float]
    advantages: list[float]
    staleness: int
    entropy_coef: float
    clip_fraction: float | None
    entropy: float | None
    kl: float | None
    # If another engine sampled: its log-probabilities, the trainer's, and the weights applied.
    sampler: list[list[float]]

    @classmethod
    def joined(cls, uses: Sequence[Use], ranks: int) -> Use:
        """The ranks' gradients are averaged, and each one's micro-batches are summed."""
        return cls(
            [row for use in uses for row in use.ids],
            [weight / ranks for use in uses for weight in use.weights],
            [advantage for use in uses for advantage in use.advantages],
            max(use.staleness for use in uses),
            uses[-1].entropy_coef,
            clip_fraction=_mean(use.clip_fraction for use in uses),
            entropy=_mean(use.entropy for use in uses),
            kl=_mean(use.kl for use in uses),
            sampler=[list(chain(*each)) for each in zip(*(u.sampler for u in uses), strict=True)],
        )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


class Part(NamedTuple):
    """A part of the loss, as its slope in one of the model's outputs."""

    name: str
    output: int
    slope: Tensor


def _difference(first: Tensor, second: Tensor) -> Tensor:
    """Less their rounding, which would cost a pass for nothing."""
    return (first - second).masked_fill(torch.isclose(first, second, rtol=1e-6, atol=0), 0)


def _same(value: Any, **_: Any) -> Any:
    return value


class LossParts:
    """Made just before the trainer computes a loss, as that may move its entropy coefficient.

    It runs the loss of TRL's class, never a subclass's. A term that a subclass adds is therefore
    left unexplained, and the closure test reports it.
    """

    def __init__(self, trainer: Any, inputs: dict[str, Any]) -> None:
        self.inputs, self.temperature = inputs, trainer.temperature
        self._is_sampled_apart = trainer.use_vllm and "sampling_per_token_logps" in inputs
        self._loss = next(
            vars(kind)["_compute_loss"]
            for kind in type(trainer).__mro__
            if kind.__module__.startswith("trl.") and "_compute_loss" in vars(kind)
        )
        self._metrics = trainer._metrics["train"]
        self._logged_before = {name: len(values) for name, values in self._metrics.items()}
        # GRPO's loss allows for accumulation itself. RLOO's is divided after it is returned.
        self._divisor = trainer.current_gradient_accumulation_steps if is_rloo(trainer) else 1
        adaptive = getattr(trainer, "use_adaptive_entropy", False)  # RLOO has no entropy bonus
        resting = adaptive and trainer._last_world_entropy > trainer.args.entropy_target
        self.entropy_coef: float = 0.0 if resting else getattr(trainer, "entropy_coef", 0.0)
        self._trainer = Overlay(
            trainer,
            entropy_coef=self.entropy_coef,
            use_adaptive_entropy=False,
            accelerator=Overlay(
                trainer.accelerator, gather=_same, gather_for_metrics=_same, reduce=_same
            ),
            _metrics=defaultdict(lambda: defaultdict(list)),
        )
        self.entropy_mask: Tensor | None = None  # the trainer's own, which took a collective
        self.outputs: tuple[Any, ...] = ()  # the trainer's own

    def before_forward(self, forward: partial[Any], parameters: Tensors, at_once: int) -> None:
        """Keep what it takes to repeat, `at_once` rollouts at a time, the trainer's next pass."""
        self._forward, self._random = forward, RandomState(parameters)
        self.chunks = [slice(row, row + at_once) for row in range(0, len(self.mask), at_once)]

    def forward_again(self, rows: slice) -> tuple[Tensor, ...]:
        self._random.restore()
        given = self._forward.args, self._forward.keywords
        args, keywords = tree_map_only(Tensor, lambda batch: batch[rows], given)
        return self._forward.func(*args, **keywords)

    def use(self, staleness: int, sampled_kl: float | None) -> Use:
        """`sampled_kl` is RLOO's, which it measures as it samples and not in its loss."""
        weights, advantages = self._rollout_weights().tolist(), self.inputs["advantages"].tolist()
        entropy, kl = self._logged("entropy"), self._logged("kl")
        if entropy == 0:  # TRL's mean over no tokens, when every completion is masked
            entropy = kl = sampled_kl = None
        return Use(
            self.ids,
            weights,
            advantages,
            staleness,
            self.entropy_coef,
            clip_fraction=self._logged("clip_ratio/region_mean", "cispo_clip_ratio"),
            entropy=entropy,
            kl=sampled_kl if kl is None else kl,
            sampler=self._sampler_columns(),
        )

    @cached_property
    def ids(self) -> list[int]:
        return self.inputs[ROW_IDS].tolist()

    @cached_property
    def has_tokens(self) -> np.ndarray:
        return self.mask.any(1).cpu().numpy()

    @cached_property
    def as_sampled(self) -> np.ndarray | bool:
        """TRL's loss counts a prompt's padding in its positions, and generation does not."""
        if not has_absolute_positions(self._trainer.model):
            return True
        return self.inputs["prompt_mask"][:, 0].bool().cpu().numpy()

    @cached_property
    def scale(self) -> float:
        """The trainer's, without which float16 gradients would underflow."""
        scaler = self._trainer.accelerator.scaler
        return scaler.get_scale() if scaler else 1.0

    @cached_property
    def mask(self) -> Tensor:
        """The tokens that the loss may weight."""
        return self.inputs["completion_mask"] * self.inputs.get("tool_mask", 1)

    def _sampler_columns(self) -> list[list[float]]:
        if not self._is_sampled_apart:
            return []
        sampled = self.inputs["sampling_per_token_logps"]
        trained = self.inputs.get("old_per_token_logps", self.outputs[0].detach())
        known = self.mask.bool() & ~sampled.isnan()
        totals = [each.where(known, 0).sum(1).float() for each in (sampled, trained)]
        return torch.stack([*totals, self._correction[:, 0]]).tolist()

    @cached_property
    def _correction(self) -> Tensor:
        """The weight that the loss gave each rollout for its mismatch, averaged over tokens."""
        ones = torch.ones_like(self.inputs["advantages"])
        if not self._is_sampled_apart:
            return ones[:, None]
        applied, without = (
            self._unclipped({"advantages": ones}, use_vllm=flag).sum(1) for flag in (True, False)
        )
        return (applied / without).where(without != 0, 1)[:, None]

    def _logged(self, *names: str) -> float | None:
        """What this loss gave TRL's log. It is already on the host, and a mean over all ranks."""
        return _mean(
            value
            for name in names
            for value in self._metrics.get(name, [])[self._logged_before.get(name, 0) :]
        )

    def _rollout_weights(self) -> Tensor:
        """w, where the loss's gradient with every ratio at 1 is −Σ_b w_b A_b s_b."""
        by_token = self._plain(torch.ones_like(self.inputs["advantages"]))
        return -by_token.sum(1) / by_token.count_nonzero(1).clamp(min=1)

    def parts(self) -> list[Part]:
        """The plain policy gradient comes first. Any may be zero in this micro-batch."""
        advantages = self.inputs["advantages"]
        plain = self._plain(advantages)
        unclipped = self._unclipped({})
        policy, *_ = self._slopes({}, **_NO_REGULARISERS)
        kl, entropy, *router = self._slopes({"advantages": torch.zeros_like(advantages)})
        return [
            Part("plain", LOG_PROBABILITY, plain),
            Part("stale", LOG_PROBABILITY, _difference(unclipped, plain)),
            Part("clip", LOG_PROBABILITY, _difference(policy, unclipped)),
            Part("kl", LOG_PROBABILITY, kl),
            Part("entropy", ENTROPY, entropy),
            *(Part("router", ROUTER, slope) for slope in router),
        ]

    def _plain(self, advantages: Tensor) -> Tensor:
        inputs: dict[str, Any] = {"advantages": advantages, "old_per_token_logps": None}
        if "old_logps" in self.inputs:  # RLOO's ratio is of whole completions
            inputs["old_logps"] = (self.outputs[0].detach() * self.inputs["completion_mask"]).sum(1)
        return self._unclipped(inputs, use_vllm=False) * self._correction

    def _unclipped(self, inputs: dict[str, Any], **changes: Any) -> Tensor:
        args = Overlay(self._trainer.args, delta=None)
        return self._slopes(inputs, args=args, **_NO_REGULARISERS, **_NO_CLIPPING, **changes)[0]

    def _slopes(self, inputs: dict[str, Any], **changes: Any) -> tuple[Tensor, ...]:
        outputs = [out if out is None else out.detach().requires_grad_() for out in self.outputs]
        leaves = [output for output in outputs if output is not None]
        trainer = Overlay(
            self._trainer,
            _get_per_token_logps_and_entropies=lambda *_, **__: outputs,
            get_high_entropy_mask=lambda *_: self.entropy_mask,
            **changes,
        )
        loss = self._loss(trainer, None, self.inputs | inputs)
        return torch.autograd.grad(loss / self._divisor, leaves, materialize_grads=True)
