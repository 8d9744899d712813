"""The scores of a language model's head, whose logits are never held for a whole completion."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from reward_lens.probe import shards
from reward_lens.probe.layers import Outer, Whole
from reward_lens.probe.scores import Tally
from reward_lens.probe.sketch import Block
from reward_lens.probe.weights import Tensors

LOGITS_AT_ONCE = 2**24
_MULTIPLIERS = ("logit_scale", "output_multiplier", "lm_head_multiplier")
_DIVISORS = ("logits_scaling", "logits_mup_width_multiplier")


class Fused(NamedTuple):
    """What a fused head gave, and the slopes that came back to it, by rollout and token."""

    tokens: Tensor
    log_probabilities: Tensor
    slope: Tensor
    candidates: Tensor | None = None  # those that each token was sampled from, padded with −1
    entropies: Tensor | None = None
    entropy_slope: Tensor | None = None


class Head:
    """`dtype` is the one that it multiplies in, if not that of the hidden states."""

    def __init__(self, model: Any, parameters: Tensors, dtype: torch.dtype | None = None) -> None:
        self.module, self.dtype = model.get_output_embeddings(), dtype
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.weight_name, self.bias_name = (
            names.get(id(parameter)) for parameter in (self.module.weight, self.module.bias)
        )
        config = model.config.get_text_config()
        scales = [value for key in _MULTIPLIERS if (value := getattr(config, key, None))]
        power = 1 if config.model_type == "hyperclovax" else -1
        scales += [value**power for key in _DIVISORS if (value := getattr(config, key, None))]
        self._scale: float = scales[0] if scales else 1.0
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)

    @property
    def is_trained(self) -> bool:
        return bool(self.weight_name or self.bias_name)

    def gathered(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias. Under FSDP2 every rank must ask together."""
        bias = self.module.bias
        return shards.whole(self.module.weight), bias if bias is None else shards.whole(bias)

    def shaped(self, raw: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits after the model's own scale and cap, and their slope in `raw`."""
        logits = raw.float() if self._scale == 1 else raw.float() * self._scale
        if not self._cap:
            return logits, self._scale
        squashed = (logits / self._cap).tanh()
        return self._cap * squashed, self._scale * (1 - squashed**2)

    def add(self, tally: Tally, hidden: Tensor, gradient: Tensor) -> None:
        """From the `gradient` at all of the raw logits."""
        if self.weight_name:
            tally.add(self.weight_name, Outer(gradient, hidden))
        if self.bias_name:
            tally.add(self.bias_name, Whole(gradient.sum(1)))

    @torch.no_grad()
    def add_fused(self, tally: Tally, fused: Fused, temperature: float) -> None:
        """A fused head has no output to listen to. The logits of the sketched rows are made again.

        A token's own logit less its log-probability is the normaliser, so no other row is needed.
        """
        if not self.is_trained:
            return
        weight, bias = self.gathered()
        hidden = tally.hidden[:, -fused.tokens.shape[1] - 1 : -1]
        needs_all = self.bias_name or fused.entropy_slope is not None
        names = [name for name in (self.weight_name, self.bias_name) if name]
        rows = [sketch.blocks[names[0]].shape[0] for sketch in tally.matrices]
        widest = len(weight) if needs_all else max([weight.shape[1], *rows])
        for at in positions(hidden, widest):
            part = Fused(*(t if t is None else t[:, at].to(weight.device) for t in fused))  # type: ignore[arg-type]
            states = hidden[:, at].to(weight.device, self.dtype)
            stretch = _Stretch(self, weight, bias, states, part, temperature)
            for name in names:
                tally.add(name, stretch)


def positions(hidden: Tensor, width: int) -> Iterator[slice]:
    """Stretches of positions that are short enough to hold `width` logits for each."""
    length = max(1, LOGITS_AT_ONCE // (len(hidden) * width))
    return (slice(start, start + length) for start in range(0, hidden.shape[1], length))


class _Stretch:
    """The score of the head's weight or bias over some positions."""

    def __init__(
        self,
        head: Head,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        fused: Fused,
        temperature: float,
    ) -> None:
        self.head, self.weight, self.bias, self.hidden = head, weight, bias, hidden
        self.fused, self.temperature = fused, temperature
        # Rounded as the trainer's were: at 16 bits a large logit is off by a good part of a nat.
        own = (hidden.float() * weight[fused.tokens].to(hidden.dtype)).sum(-1, keepdim=True)
        own = own.to(hidden.dtype)
        own = own if bias is None else own + bias[fused.tokens, None].to(own.dtype)
        self.normaliser = head.shaped(own)[0] / temperature - fused.log_probabilities[..., None]

    def sketch(self, block: Block) -> Tensor:
        if len(block.shape) == 1:
            return self._gradient(block.columns).sum(1)
        return (self._gradient(block.rows).mT @ self.hidden[..., block.columns].float()).flatten(1)

    def _logits(self, rows: slice) -> tuple[Tensor, Tensor | float]:
        raw = functional.linear(self.hidden, self.weight[rows].to(self.hidden.dtype))
        return self.head.shaped(raw if self.bias is None else raw + self.bias[rows].to(raw.dtype))

    def _gradient(self, rows: slice) -> Tensor:
        """∂ log p_y / ∂l = onehot(y) − p, and ∂H / ∂l = −p (log p + H)."""
        fused, (logits, chain) = self.fused, self._logits(rows)
        logits, count = logits / self.temperature, logits.shape[-1]
        chances = (logits - self.normaliser).clamp_(max=0).exp_()
        if fused.candidates is not None:
            chances *= _marks(fused.candidates, rows, count)
        gradient = _marks(fused.tokens[..., None], rows, count).sub_(chances)
        gradient *= fused.slope[..., None]
        if fused.entropies is not None and fused.entropy_slope is not None:
            every = self._logits(slice(None))[0] / self.temperature  # candidates or not
            logs = logits - every.logsumexp(-1, keepdim=True)
            pull = logs.exp() * (logs + fused.entropies[..., None])
            gradient -= fused.entropy_slope[..., None] * pull
        return gradient.mul_(chain / self.temperature)


def _marks(ids: Tensor, rows: slice, count: int) -> Tensor:
    """1 at those of the `count` sampled `rows` that are among `ids`."""
    is_sampled = (ids >= 0) & (ids % rows.step == rows.start)
    places = (ids // rows.step).where(is_sampled, count)
    marks = torch.zeros(*ids.shape[:2], count + 1, device=ids.device)
    return marks.scatter_(2, places, 1.0)[..., :count]
