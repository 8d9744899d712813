"""The updates between two consecutive fresh batches, split into the forces behind them."""

from collections import defaultdict

import torch
from torch import Tensor

from reward_lens.probe.optimizer import Step
from reward_lens.probe.sketch import Sketch

KERNEL_ROWS = 128


class Span:
    """Accumulates directions on one sketch, then projects them on the next fresh batch.

    The span's own batch gives the kernel's columns. The plain policy gradient, Σ_b w_b A_b s_b,
    needs no direction of its own, because the kernel gives its response for any advantage.
    With several ranks, each holds its own rollouts' columns and its own part of each direction.

    Args:
        ids: The rollouts whose sketched scores are the `columns`, in order.
        stands_for: How many rollouts each column stands for, where only some were scored.
        has_budget: Whether it is given the gradient of each part of the loss.
    """

    def __init__(
        self,
        sketch: Sketch,
        ids: Tensor,
        columns: Tensor,
        stands_for: Tensor | float = 1.0,
        has_budget: bool = True,
        ranks: int = 1,
    ) -> None:
        self.sketch, self.ids, self.columns = sketch, ids, columns
        self.has_budget = has_budget
        self._stands_for, self._share = stands_for, 1 / ranks
        self._gradients: dict[str, Tensor] = defaultdict(sketch.zeros)
        self._directions: dict[str, Tensor] = defaultdict(sketch.zeros)
        self._rates: list[float] = []
        self._weights: list[Tensor] = []
        self._preconditioners: list[Tensor] = []

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        """Add one micro-batch's sketched gradient of one part of the loss."""
        self._gradients[name] += gradient

    def add_update(
        self, step: Step, lr: float, clip: float, ids: Tensor, weights: Tensor, advantages: Tensor
    ) -> None:
        """Account for an update that trained on the rollouts `ids` with these loss weights."""
        count, own = len(self.ids), torch.isin(ids, self.ids)
        column = torch.searchsorted(self.ids, ids[own])
        if self.has_budget:
            pull = torch.zeros(count).index_add_(0, column, (weights * advantages)[own])
            self._add_directions(step, lr, clip, pull, bool(own.all()) and not self._rates)
        self._rates.append(lr * clip)
        self._weights.append(torch.zeros(count).index_add_(0, column, weights[own]))
        self._preconditioners.append(step.preconditioner.clone())

    def project(self, scores: Tensor, change: Tensor) -> dict[str, Tensor]:
        """The probe's stored columns, from the sketched `scores` of the next fresh batch."""
        if self.has_budget:
            self._directions["update"] += self._share * change
        # Each column's P is the mean over the updates that used it, weighted as they used it.
        shares = torch.tensor(self._rates)[:, None].double() * torch.stack(self._weights)
        shares[:, shares.sum(0) == 0] = 1.0
        shares, weight = (shares / shares.sum(0)).float().to(scores.device), self.sketch.weight
        metric = shares.T @ (torch.stack(self._preconditioners) * weight)
        found = {f"along_{name}": scores @ (d * weight) for name, d in self._directions.items()}
        kernel = (scores @ metric.mul_(self.columns).T).cpu() * self._stands_for
        return {name: values.cpu() for name, values in found.items()} | {"kernel": kernel}

    def _add_directions(
        self, step: Step, lr: float, clip: float, pull: Tensor, at_sampling: bool
    ) -> None:
        # The plain gradient, less the same gradient from the columns' scores. At the sampling
        # weights they differ by rounding and dropout. Later the scores have gone stale.
        mismatch = self._gradients.pop("plain", 0) + pull.to(self.columns.device) @ self.columns
        self._gradients["pass_noise" if at_sampling else "stale"] += mismatch
        for name, gradient in self._gradients.items():
            self._directions[name] -= lr * clip * step.preconditioner * gradient
        beyond = step.change + lr * step.preconditioner * step.gradient
        self._directions["momentum"] += self._share * beyond
        self._gradients.clear()
