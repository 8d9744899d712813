"""The scores of a mixture of experts: its router, and its stacks of a matrix for each expert."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reward_lens.probe.layers import Outer, Outlet, Rule, Score, at_hand, linear
from reward_lens.probe.sketch import SHORTEST_SIDE, Block


def rule_for(module: Any) -> Rule | None:
    if _is_stack(module):
        # Only a unit that depends on no other can be computed alone.
        is_mixed = getattr(module, "has_post_expert_norm", False) or any(
            child.state_dict() for child in module.children()
        )
        return None if is_mixed else Rule(_experts, _routed_inputs)
    # Routers that subclass Linear add noise to their input.
    is_router = type(module).__name__.endswith("Router") and not isinstance(module, nn.Linear)
    return Rule(linear, outlet=_logits) if is_router and "weight" in module._parameters else None


def idle_parameters(model: Any) -> float:
    """How many belong to experts that a token is not sent to."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    return sum(p.numel() * (1 - chosen / len(p)) for p in _stacked(model)) if chosen else 0.0


def listening_work(model: nn.Module, share: float) -> float:
    """Multiplications for each token, on a sketch with this `share` of the coordinates.

    About √share of the rows are sampled. Each of the first matrix's takes three rows of weights,
    and each of the second's takes two.
    """
    stacks = [p for p in _stacked(model) if p.requires_grad]
    sampled = (min(1, max(math.sqrt(share), SHORTEST_SIDE / p.shape[1])) for p in stacks)
    return 8 / 3 * sum(p.numel() * rows for p, rows in zip(stacks, sampled, strict=True))


def _is_stack(module: nn.Module) -> bool:
    """Whether it has the layout that transformers' `use_experts_implementation` describes."""
    return {"has_gate", "has_bias", "is_transposed", "is_concatenated"} <= vars(module).keys()


def _stacked(model: nn.Module) -> list[nn.Parameter]:
    return [p for m in model.modules() if _is_stack(m) for p in m.parameters() if p.ndim == 3]


def _logits(output: Any) -> Outlet | None:
    """A router's first output, if that is its plain product and has not been capped or cut."""
    node = getattr(output[0], "grad_fn", None) if isinstance(output, tuple) else None
    if node and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return output[0] if node and node.name() in ("MmBackward0", "AddmmBackward0") else None


def _routed_inputs(*args: Any, **_: Any) -> tuple[Any, ...]:
    return args if len(args) == 3 else ()


def _experts(
    module: Any, x: Tensor, g: Tensor, chosen: Tensor, shares: Tensor
) -> Iterator[tuple[str, Score]]:
    mixture = _Mixture(module, x, g, chosen, shares)
    for name, is_up in ((mixture.up_name, True), ("down_proj", False)):
        yield name, _Matrices(mixture, is_up)
        if module.has_bias:
            yield f"{name}_bias", _Biases(mixture, is_up)


class _Mixture:
    """y = Σ_k share_k · (D_e gate(U_e x + u_e) + d_e), where e is a token's k-th chosen expert.

    Nothing inside can be hooked, so the sampled hidden units are computed again. They are few, so
    every expert's are computed for every token. Sorting tokens by expert would copy each of them
    k times, and take a sync or a kernel that few devices have.
    """

    def __init__(self, module: Any, x: Tensor, g: Tensor, chosen: Tensor, shares: Tensor) -> None:
        self.module, self.x, self.g = module, x, g
        self.up_name = "gate_up_proj" if module.has_gate else "up_proj"
        up, down = at_hand(getattr(module, self.up_name)), at_hand(module.down_proj)
        # Both as (experts, rows, model's width).
        self._up, self._down = (up.mT, down) if module.is_transposed else (up, down.mT)
        self._count, self._width = self._down.shape[:2]
        # An index past the last expert stands for none.
        self._chosen = chosen.long().clamp(max=self._count - 1)
        self._shares = (shares.float() * (chosen < self._count))[..., None]

    def hidden(self, units: slice) -> Tensor:
        """These units times their expert's share, shape (rollouts, tokens, experts, units)."""
        picked = torch.arange(self._width, device=self.x.device)[units]
        return self._spread(self._gate(self._before_gate(picked)))

    def slopes(self, rows: slice) -> Tensor:
        """The gradient at these rows of U x, shape (rollouts, tokens, experts, rows)."""
        picked = torch.arange(self._up.shape[1], device=self.x.device)[rows]
        is_split = self.module.is_concatenated or not self.module.has_gate
        units = picked % self._width if is_split else picked // 2
        before, after = self._before_gate(units), self._product(self.g, self._down[:, units])
        # A trainer that offloads activations must not take these for its own.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            (slopes,) = torch.autograd.grad(self._gate(before.requires_grad_()), before, after)
        if self.module.has_gate:  # each unit has two rows, of which one was asked for
            first, second = (
                slopes.chunk(2, -1) if is_split else (slopes[..., ::2], slopes[..., 1::2])
            )
            slopes = first.where(picked < self._width if is_split else picked % 2 == 0, second)
        return self._spread(slopes)

    def shares(self) -> Tensor:
        """Shape (rollouts, tokens, experts)."""
        return self._spread(torch.ones_like(self._shares))[..., 0]

    def _before_gate(self, units: Tensor) -> Tensor:
        """The rows of U x + u that feed these units, laid out as the gate expects."""
        rows = units
        if self.module.has_gate and self.module.is_concatenated:
            rows = torch.cat([units, units + self._width])
        elif self.module.has_gate:
            rows = torch.stack([2 * units, 2 * units + 1], 1).flatten()
        product = self._product(self.x, self._up[:, rows])
        if self.module.has_bias:
            product += at_hand(getattr(self.module, f"{self.up_name}_bias"))[:, rows][self._chosen]
        return product

    def _gate(self, values: Tensor) -> Tensor:
        gate = self.module._apply_gate if self.module.has_gate else self.module.act_fn
        return gate(values.flatten(0, 2)).unflatten(0, values.shape[:3])

    def _product(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """With each token's chosen matrices, shape (rollouts, tokens, k, rows)."""
        every = functional.linear(vectors.to(matrices.dtype), matrices.flatten(0, 1))
        return (
            every.unflatten(2, matrices.shape[:2])
            .gather(2, self._places(matrices.shape[1]))
            .float()
        )

    def _spread(self, values: Tensor) -> Tensor:
        """From the k chosen to all experts, times their shares."""
        every = values.new_zeros(*values.shape[:2], self._count, values.shape[3])
        return every.scatter_add_(2, self._places(values.shape[3]), values * self._shares)

    def _places(self, width: int) -> Tensor:
        return self._chosen[..., None].expand(-1, -1, -1, width)


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Matrices(NamedTuple):
    """The score of every expert's U, or of every expert's D."""

    mixture: _Mixture
    is_up: bool

    def sketch(self, block: Block) -> Tensor:
        mixture = self.mixture
        has_units_down = self.is_up != mixture.module.is_transposed
        units, across = (block.rows, block.columns)[:: 1 if has_units_down else -1]
        inner = mixture.slopes(units) if self.is_up else mixture.hidden(units)
        outer = (mixture.x if self.is_up else mixture.g)[..., across].float()
        score = (inner.flatten(2).mT @ outer).unflatten(1, inner.shape[2:])
        return (score if has_units_down else score.mT).flatten(1)


class _Biases(NamedTuple):
    """The score of u or of d, which have a row for each expert."""

    mixture: _Mixture
    is_up: bool

    def sketch(self, block: Block) -> Tensor:
        if self.is_up:
            return self.mixture.slopes(block.columns).sum(1)[:, block.rows].flatten(1)
        return Outer(self.mixture.shares(), self.mixture.g).sketch(block)
