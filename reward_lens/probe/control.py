"""Measure, on a fresh rollout buffer, how a control policy has moved since the last probe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reward_lens.probe import passes, weights
from reward_lens.probe.sketch import Sketch, sketch_size
from reward_lens.probe.span import KERNEL_ROWS, Span

Scorer = Callable[[slice], Tensor]  # log π(a|s) for some of the buffer's decisions

MOST_ROWS = 8192
ROWS_AT_ONCE = 2048
GRADIENT_VALUES = 2**19  # held at once


class ControlProber:
    """Control policies are small and run in float32, so plain autograd and subtraction serve."""

    def __init__(self, parameters: weights.Tensors) -> None:
        self.parameters = parameters
        self.span: Span | None = None
        self.step = 0
        self._snapshot: weights.Tensors | None = None

    def probe(
        self, step: int, first_row: int, size: int, scorer: Scorer, open_span: bool
    ) -> dict[str, Any] | None:
        """Close the open span on this buffer. Returns a row, except at the first probe."""
        closing, self.span = self.span, None
        before, now = self._snapshot, weights.snapshot(self.parameters)
        row = None
        if before is not None:
            change = {name: now[name] - before[name] for name in now}
            with weights.swapped(self.parameters, before):
                at_start = _log_probabilities(scorer, min(size, MOST_ROWS))
            row = {
                "start": self.step,
                "step": step,
                "first_row": first_row,
                "distance": weights.norm(change.values()),
                "uncovered_share": 0.0,
                "log_ratio": (_log_probabilities(scorer, len(at_start)) - at_start).numpy(),
            }
            if closing:
                scores, delta = self._scores(scorer, min(size, KERNEL_ROWS), closing.sketch, change)
                found = closing.project(scores, closing.sketch.take(change))
                row |= {"first_column": int(closing.ids[0]), "columns": len(closing.ids)}
                row |= {name: values.flatten().numpy() for name, values in found.items()}
                row["delta"] = delta.numpy()
        if open_span:
            count = sum(parameter.numel() for parameter in self.parameters.values())
            sketch = Sketch(self.parameters, sketch_size(count, size), step)
            ids = torch.arange(first_row, first_row + size)
            self.span = Span(sketch, ids, self._scores(scorer, size, sketch)[0])
        self.step, self._snapshot = step, now
        return row

    def add_loss(self, name: str, loss: Tensor) -> None:
        if self.span:
            self.span.add_gradient(
                name, self.span.sketch.take(passes.gradients(loss, self.parameters))
            )

    def _scores(
        self, scorer: Scorer, count: int, sketch: Sketch, direction: weights.Tensors | None = None
    ) -> tuple[Tensor, Tensor]:
        """The first `count` decisions' sketched scores, and their products with `direction`."""
        scores, along = sketch.zeros(count), torch.zeros(count)
        stride = max(1, GRADIENT_VALUES // sum(p.numel() for p in self.parameters.values()))
        for start in range(0, count, stride):
            rows = slice(start, min(start + stride, count))
            with torch.enable_grad():
                outputs = scorer(rows)
            each = torch.eye(len(outputs), device=outputs.device)
            batch = passes.gradients(outputs, self.parameters, each, is_grads_batched=True)
            for name, score in batch.items():
                block = sketch.blocks[name]
                scores[rows, block.place] = score[:, *block.index_of].flatten(1)
                if direction is not None:
                    along[rows] += score.flatten(1).cpu() @ direction[name].flatten()
        return scores, along


@torch.no_grad()
def _log_probabilities(scorer: Scorer, count: int) -> Tensor:
    starts = range(0, count, ROWS_AT_ONCE)
    return torch.cat([scorer(slice(s, min(s + ROWS_AT_ONCE, count))) for s in starts]).cpu()
