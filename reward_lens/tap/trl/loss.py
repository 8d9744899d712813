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
from reward_lens.record.schema import SAMPLER_COLUMNS
from reward_lens.tap.patches import Method, Overlay
from reward_lens.tap.trl.settings import has_absolute_positions, is_rloo, kl_coefficient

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
    """Rollouts as the loss weighted them, in one micro-batch or in a whole update.

    Only TRL's own loss is known well enough to give more than the first four.
    """

    staleness: int | None
    clip_fraction: float | None
    entropy: float | None
    kl: float | None
    entropy_coef: float | None = None
    ids: Sequence[int] = ()
    weights: Sequence[float] = ()
    advantages: Sequence[float] = ()
    # If another engine sampled: its log-probabilities, the trainer's, and the weights applied.
    sampler: Sequence[list[float]] = ()

    @classmethod
    def joined(cls, uses: Sequence[Use], ranks: int) -> Use:
        """The ranks' gradients are averaged, and each one's micro-batches are summed."""
        whole = cls(
            staleness=max((u.staleness for u in uses if u.staleness is not None), default=None),
            clip_fraction=_mean(use.clip_fraction for use in uses),
            entropy=_mean(use.entropy for use in uses),
            kl=_mean(use.kl for use in uses),
        )
        if not (uses and all(use.ids for use in uses)):
            return whole
        return whole._replace(
            entropy_coef=uses[-1].entropy_coef,
            ids=[row for use in uses for row in use.ids],
            weights=[weight / ranks for use in uses for weight in use.weights],
            advantages=[advantage for use in uses for advantage in use.advantages],
            sampler=[list(chain(*each)) for each in zip(*(u.sampler for u in uses), strict=True)],
        )

    def columns(self) -> dict[str, Any]:
        """Of the updates table."""
        return {
            "clip_fraction": self.clip_fraction,
            "entropy_coef": self.entropy_coef,
            "staleness": self.staleness,
            "rollout_ids": self.ids or None,
            "loss_weights": self.weights or None,
            **dict(zip(SAMPLER_COLUMNS, self.sampler, strict=False)),
        }


class Logged:
    """What the next loss gives TRL's log. It is already on the host, and a mean over all ranks."""

    def __init__(self, trainer: Any) -> None:
        self._metrics, self._has_kl = trainer._metrics["train"], bool(kl_coefficient(trainer))
        self._before = {name: len(values) for name, values in self._metrics.items()}

    def use(self, staleness: int | None, sampled_kl: float | None = None) -> Use:
        """`sampled_kl` is RLOO's, which it measures as it samples and not in its loss."""
        entropy, kl = self._mean("entropy"), self._mean("kl") if self._has_kl else sampled_kl
        if entropy == 0:  # TRL's mean over no tokens, when every completion is masked
            entropy = kl = None
        clipped = self._mean("clip_ratio/region_mean", "cispo_clip_ratio")
        return Use(staleness, clipped, entropy, kl)

    def _mean(self, *names: str) -> float | None:
        return _mean(
            value
            for name in names
            for value in self._metrics.get(name, [])[self._before.get(name, 0) :]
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

    def __init__(self, trainer: Any, loss: Method, inputs: dict[str, Any]) -> None:
        self._loss, self.inputs, self.temperature = loss, inputs, trainer.temperature
        self._is_sampled_apart = trainer.use_vllm and "sampling_per_token_logps" in inputs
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

    def weighted(self, use: Use) -> Use:
        return use._replace(
            entropy_coef=self.entropy_coef,
            ids=self.ids,
            weights=self._rollout_weights().tolist(),
            advantages=self.inputs["advantages"].tolist(),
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

    @property
    def _ones(self) -> Tensor:
        """An advantage of 1 for each rollout, even where a subclass gives each token its own."""
        return self.inputs["advantages"].new_ones(len(self.mask))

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
        ones = self._ones
        if not self._is_sampled_apart:
            return ones[:, None]
        applied, without = (
            self._unclipped({"advantages": ones}, use_vllm=flag).sum(1) for flag in (True, False)
        )
        return (applied / without).where(without != 0, 1)[:, None]

    def _rollout_weights(self) -> Tensor:
        """w, where the loss's gradient with every ratio at 1 is −Σ_b w_b A_b s_b."""
        by_token = self._plain(self._ones)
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
