"""Each kind of layer's per-rollout score, from its input x and the gradient g at its output."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from reward_lens.probe.sketch import Block


class Score(Protocol):
    def sketch(self, block: Block) -> Tensor:
        """Its sampled coordinates, shape (rollouts, coordinates)."""


class Outer(NamedTuple):
    """The score Σ_t left_t right_tᵀ, never formed in full. Shapes are (rollouts, tokens, n)."""

    left: Tensor
    right: Tensor

    def sketch(self, block: Block) -> Tensor:
        left, right = self.left[..., block.rows], self.right[..., block.columns]
        return (left.contiguous().float().mT @ right.contiguous().float()).flatten(1)


class Lookup(NamedTuple):
    """The score of an embedding table: g_t added to the row of each token."""

    ids: Tensor
    gradient: Tensor
    padding: int

    def sketch(self, block: Block) -> Tensor:
        rows, gradient = block.rows, self.gradient[..., block.columns].float()
        # Training sends no gradient to the padding row.
        is_taken = (self.ids % rows.step == rows.start) & (self.ids != self.padding)
        places = (self.ids // rows.step * is_taken)[..., None].expand_as(gradient)
        score = gradient.new_zeros(len(gradient), *block.shape)
        return score.scatter_add_(1, places, gradient * is_taken[..., None]).flatten(1)


class Whole(NamedTuple):
    """A score small enough to hold, shape (rollouts, n)."""

    score: Tensor

    def sketch(self, block: Block) -> Tensor:
        return self.score


class Outlet(Protocol):
    def register_hook(self, hook: Callable[[Tensor | None], None], /) -> Any:
        """Have `hook` called with g."""


def _first(*args: Any, **_: Any) -> tuple[Any, ...]:
    return args[:1]


def _plain(output: Any) -> Outlet | None:
    return output if isinstance(output, Tensor) and output.requires_grad else None


class Rule(NamedTuple):
    """How to score one kind of layer.

    Attributes:
        scores: Takes the module, x, g and any further inputs, and gives each parameter's score.
            The tensors have shape (rollouts, tokens, n).
        inputs: Picks x and those further inputs from the arguments of the layer's call.
        outlet: Finds where g will arrive, from what the call returned.
    """

    scores: Callable[..., Iterator[tuple[str, Score]]]
    inputs: Callable[..., tuple[Any, ...]] = _first
    outlet: Callable[[Any], Outlet | None] = _plain


class ShardedError(Exception):
    """A rule needs a weight that is spread over ranks. Gathering it could leave others waiting."""


def at_hand(weight: Tensor) -> Tensor:
    """FSDP2 gathers a block's weights for its backward pass, unless they are wrapped apart."""
    if hasattr(weight, "to_local"):
        raise ShardedError
    return weight


def rule_for(module: nn.Module) -> Rule | None:
    kind = type(module)
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter):
        return None
    if kind.forward is nn.Linear.forward:
        return Rule(linear)
    if kind.__name__ == "Conv1D":  # GPT-2's transposed linear layer
        return Rule(_transposed)
    if kind.forward is nn.Embedding.forward or "ScaledWordEmbedding" in kind.__name__:
        return Rule(_embedding)
    if kind.__name__.endswith(("LayerNorm", "RMSNorm")) and weight.ndim == 1:
        return Rule(_norm)
    return None


def linear(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    yield "weight", Outer(g, x)
    yield from _bias(module, g)


def _transposed(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    yield "weight", Outer(x, g)
    yield from _bias(module, g)


def _embedding(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    assert isinstance(module, nn.Embedding)
    g = g * getattr(module, "embed_scale", 1)
    padding = -1 if module.padding_idx is None else module.padding_idx
    yield "weight", Lookup(x.flatten(1).long(), g, padding)


def _norm(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    # Every norm is affine in its weight, whether it multiplies by w or by 1 + w.
    # A bare copy runs none of the module's hooks, such as those that gather its shards.
    bare = object.__new__(type(module))
    vars(bare).update(vars(module))

    def normed(values: Tensor, weight: float) -> Tensor:
        vars(bare)["_parameters"] = {
            name: p
            if p is None
            else torch.full(p.shape, weight * (name == "weight"), device=x.device)
            for name, p in module._parameters.items()
        }
        return type(module).forward(bare, values)

    ramp = torch.arange(1.0, x.shape[-1] + 1, device=x.device)[None, None]
    offset = (normed(ramp, 0.0) / normed(ramp, 1.0))[0, 0, -1]  # 0 or ½
    yield "weight", Whole(normed(x.float(), 1.0).mul_(g).sum(1) * (1 - offset))
    yield from _bias(module, g)


def _bias(module: nn.Module, g: Tensor) -> Iterator[tuple[str, Score]]:
    if getattr(module, "bias", None) is not None:
        yield "bias", Whole(g.sum(1, dtype=torch.float32))
