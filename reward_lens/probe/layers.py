"""Each kind of layer's per-rollout score, from its input x and the gradient g at its output."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reward_lens.probe.sketch import Block
from reward_lens.probe.weights import Tensors


class Outer(NamedTuple):
    """The score Σ_t left_t right_tᵀ, never formed in full. Shapes are (rollouts, tokens, n)."""

    left: Tensor
    right: Tensor

    def along(self, direction: Tensor) -> Tensor:
        # bfloat16 has the range for a tiny step. float16 does not.
        low = torch.bfloat16 in (self.left.dtype, self.right.dtype)
        dtype = torch.bfloat16 if low else torch.float32
        moved = self.left.to(dtype) @ direction.to(dtype)
        return (moved.float() * self.right).sum((1, 2))

    def sketch(self, block: Block) -> Tensor:
        left, right = self.left[..., block.rows].float(), self.right[..., block.columns].float()
        return (right.mT @ left).flatten(1)


class Lookup(NamedTuple):
    """The score of an embedding table: g_t added to the row of each token."""

    ids: Tensor
    gradient: Tensor
    height: int
    padding: int | None

    def along(self, direction: Tensor) -> Tensor:
        return (direction[self.ids].float() * self.gradient).sum((1, 2))

    def sketch(self, block: Block) -> Tensor:
        gradient = self.gradient[..., block.columns].float().mT
        score = gradient.new_zeros(*gradient.shape[:2], self.height)
        score.scatter_add_(2, self.ids[:, None].expand_as(gradient), gradient)
        # Training sends no gradient to the padding row. A tied head can still move that row and
        # so the policy, which is why `along` keeps it.
        if self.padding is not None:
            score[..., self.padding] = 0
        return score[..., block.rows].flatten(1)


class Whole(NamedTuple):
    """A score small enough to hold, shape (rollouts, n)."""

    score: Tensor

    def along(self, direction: Tensor) -> Tensor:
        return self.score @ direction.float().flatten()

    def sketch(self, block: Block) -> Tensor:
        return self.score


Score = Outer | Lookup | Whole
# Gives the scores of a layer's weight and bias. x and g have shape (rollouts, tokens, n).
Rule = Callable[[nn.Module, Tensor, Tensor], Iterator[tuple[str, Score]]]


def scoreable(parameters: Tensors) -> Tensors:
    """No rule scores a parameter with more than two dimensions."""
    return {name: p for name, p in parameters.items() if p.ndim <= 2}


def rule_for(module: nn.Module) -> Rule | None:
    kind = type(module)
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter):
        return None
    if kind.forward is nn.Linear.forward:
        return _linear
    if kind.__name__ == "Conv1D":  # GPT-2's transposed linear layer
        return _transposed
    if kind.forward is nn.Embedding.forward or "ScaledWordEmbedding" in kind.__name__:
        return _embedding
    if kind.__name__.endswith(("LayerNorm", "RMSNorm")) and weight.ndim == 1:
        return _norm
    return None


def _linear(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    yield "weight", Outer(g, x)
    yield from _bias(module, g)


def _transposed(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    yield "weight", Outer(x, g)
    yield from _bias(module, g)


def _embedding(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    assert isinstance(module, nn.Embedding)
    g = g * getattr(module, "embed_scale", 1)
    yield "weight", Lookup(x.flatten(1).long(), g, module.num_embeddings, module.padding_idx)


def _norm(module: nn.Module, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    # Every norm is affine in its weight, whether it multiplies by w or by 1 + w.
    # A bare copy runs none of the module's hooks, such as those that gather its shards.
    bare, outputs = object.__new__(type(module)), []
    vars(bare).update(vars(module))
    for weight in (0.0, 1.0):
        vars(bare)["_parameters"] = {
            name: p
            if p is None
            else torch.full(p.shape, weight * (name == "weight"), device=x.device)
            for name, p in module._parameters.items()
        }
        outputs.append(type(module).forward(bare, x.float()))
    yield "weight", Whole(((outputs[1] - outputs[0]) * g).sum(1))
    yield from _bias(module, g)


def _bias(module: nn.Module, g: Tensor) -> Iterator[tuple[str, Score]]:
    if getattr(module, "bias", None) is not None:
        yield "bias", Whole(g.sum(1, dtype=torch.float32))
