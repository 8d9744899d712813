"""The updates between two consecutive fresh batches, split into the forces behind them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from reward_lens.probe.optimizer import Step
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.weights import Tensors

KERNEL_ROWS = 128


class Span:
    """Accumulates directions on one sketch, then projects them on the next fresh batch.

    The span's own batch gives the kernel's columns. The plain policy gradient, Σ_b w_b A_b s_b,
    needs no direction of its own, because the kernel gives its response for any advantage.
    """

    def __init__(self, sketch: Sketch) -> None:
        self.sketch = sketch
        self.first_column = 0
        self.columns: Tensor | None = None
        self._gradients: dict[str, Tensor] = defaultdict(lambda: torch.zeros(sketch.size))
        self._directions: dict[str, Tensor] = defaultdict(lambda: torch.zeros(sketch.size))
        self._rates: list[float] = []
        self._weights: list[Tensor] = []
        self._preconditioners: list[Tensor] = []

    def add_gradient(self, name: str, gradient: Tensors) -> None:
        """Add one micro-batch's gradient of one part of the loss."""
        self.sketch.add(self._gradients[name], gradient)

    def add_sketched(self, name: str, gradient: Tensor) -> None:
        self._gradients[name] += gradient

    def take_gradients(self) -> dict[str, Tensor]:
        taken = dict(self._gradients)
        self._gradients.clear()
        return taken

    def give_gradients(self, ranks: Iterable[Any]) -> None:
        """Add up what each rank's `take_gradients` gave."""
        for gradients in ranks:
            for name, gradient in gradients.items():
                self.add_sketched(name, gradient)

    def add_update(
        self, step: Step, lr: float, clip: float, ids: Tensor, weights: Tensor, advantages: Tensor
    ) -> None:
        """Account for an update that trained on the rollouts `ids` with these loss weights."""
        assert self.columns is not None
        count = len(self.columns)
        column = ids - self.first_column
        own = (column >= 0) & (column < count)
        by_column = torch.zeros(count).index_add_(0, column[own], weights[own])
        pull = torch.zeros(count).index_add_(0, column[own], (weights * advantages)[own])

        # The trainer's plain gradient, less the same gradient from the columns' scores. At the
        # sampling weights they differ by rounding and dropout. Later the scores have gone stale.
        mismatch = self._gradients.pop("plain", 0) + pull @ self.columns
        at_sampling = bool(own.all()) and not self._rates
        self._gradients["pass_noise" if at_sampling else "stale"] += mismatch

        for name, gradient in self._gradients.items():
            self._directions[name] -= lr * clip * step.preconditioner * gradient
        self._directions["momentum"] += step.change + lr * step.preconditioner * step.gradient
        self._gradients.clear()
        self._rates.append(lr * clip)
        self._weights.append(by_column)
        self._preconditioners.append(step.preconditioner)

    def project(self, scores: Tensor, change: Tensors) -> dict[str, Any]:
        """The probe's stored columns, from the sketched `scores` of the next fresh batch."""
        assert self.columns is not None
        scores = scores * self.sketch.weight
        self.sketch.add(self._directions["update"], change)
        # Each column's P is the mean over the updates that used it, weighted as they used it.
        shares = torch.tensor(self._rates)[:, None].double() * torch.stack(self._weights)
        shares[:, shares.sum(0) == 0] = 1.0
        metric = (shares / shares.sum(0)).float().T @ torch.stack(self._preconditioners)
        return {
            "first_column": self.first_column,
            "columns": len(self.columns),
            "kernel": (scores @ metric.mul_(self.columns).T).flatten().numpy(),
            **{f"along_{name}": (scores @ d).numpy() for name, d in self._directions.items()},
        }
