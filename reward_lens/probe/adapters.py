"""The scores of PEFT's parameters that belong to no linear layer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reward_lens.probe.layers import Lookup, Outer, Rule, Score, Whole, at_hand
from reward_lens.probe.sketch import Block


def rule_for(module: Any) -> Rule | None:
    if type(module).__name__ == "DoraLinearLayer":
        return Rule(_magnitude, _dora_inputs)
    if is_embedding(module) and not module.lora_variant:
        return Rule(_embedding)
    return None


def is_embedding(module: nn.Module) -> bool:
    """Whether this is an embedding table with a LoRA adapter."""
    return bool(module._modules.get("lora_embedding_A"))


class _Transposed(NamedTuple):
    score: Score

    def sketch(self, block: Block) -> Tensor:
        turned = block._replace(index_of=block.index_of[::-1], shape=block.shape[::-1])
        return self.score.sketch(turned).unflatten(1, turned.shape).mT.flatten(1)


def _embedding(module: Any, x: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    """The adapter adds scaling · B A[:, token]."""
    ids, table = x.flatten(1).long(), module.get_base_layer()
    padding = -1 if table.padding_idx is None else table.padding_idx
    for name in module.lora_embedding_A.keys() & module.active_adapters:
        a, b = at_hand(module.lora_embedding_A[name]), at_hand(module.lora_embedding_B[name])
        scaled = g.float() * module.scaling[name] * getattr(table, "embed_scale", 1)
        yield f"lora_embedding_A.{name}", _Transposed(Lookup(ids, scaled @ b.float(), padding))
        yield f"lora_embedding_B.{name}", Outer(scaled, a.T[ids])


def _dora_inputs(x: Any = None, *_: Any, **given: Any) -> tuple[Any, ...]:
    return x, *map(given.get, ("base_result", "base_layer", "lora_A", "lora_B", "scaling"))


def _magnitude(
    module: Any,
    x: Tensor,
    g: Tensor,
    base_result: Tensor | None,
    base: nn.Linear,
    lora_a: nn.Linear,
    lora_b: nn.Linear,
    scaling: float,
) -> Iterator[tuple[str, Score]]:
    """DoRA gives m · V x / ‖V‖, where V = W + scaling · B A and the norm is of each row."""
    from peft.utils.integrations import dequantize_module_weight

    a, b, _ = (at_hand(layer.weight) for layer in (lora_a, lora_b, base))
    a, b = a.float(), scaling * b.float()
    weight: Tensor = dequantize_module_weight(base)
    weight = weight.T if module.fan_in_fan_out else weight
    if base_result is None:  # dropout has changed x since the base layer saw it
        base_result = functional.linear(x.to(weight.dtype), weight)
    elif base.bias is not None:
        base_result = base_result - base.bias
    unscaled = (x.float() @ a.T @ b.T).add_(base_result)
    yield "weight", Whole(unscaled.mul_(g).sum(1) / torch.addmm(weight.float(), b, a).norm(dim=1))
