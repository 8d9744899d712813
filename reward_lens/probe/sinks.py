"""The score of attention sinks, as in GPT-OSS: a learnt logit that each head's softmax includes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from reward_lens.probe.layers import Outlet, Rule, Score, Whole

# What eager attention does to its logits between joining the sinks to them and returning them.
_SOFTMAX = ("ToCopy", "NativeDropout", "Mul", "Slice", "Softmax", "Sub")


def rule_for(module: nn.Module) -> Rule | None:
    return Rule(_scores, _inputs, _outlet) if "sinks" in module._parameters else None


class _LastColumn(NamedTuple):
    """Of logits with shape (rollouts, heads, queries, keys + 1)."""

    node: Node

    def register_hook(self, hook: Callable[[Tensor | None], None]) -> Any:
        return self.node.register_prehook(
            lambda slopes: hook(None if slopes[0] is None else slopes[0][..., -1].mT)
        )


def _inputs(hidden_states: Any = None, *_: Any, **__: Any) -> tuple[Any, ...]:
    return (hidden_states,)


def _outlet(output: Any) -> Outlet | None:
    """A fused kernel gives no attention weights, and then the sinks go unscored."""
    node = getattr(output[-1], "grad_fn", None)
    while node and node.name().partition("Backward")[0] in _SOFTMAX:
        node = node.next_functions[0][0]
    return _LastColumn(node) if node and node.name() == "CatBackward0" else None


def _scores(_: nn.Module, __: Tensor, g: Tensor) -> Iterator[tuple[str, Score]]:
    yield "sinks", Whole(g.sum(1, dtype=torch.float32))
