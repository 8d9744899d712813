"""Measure, on a fresh batch, how the policy has moved since the last probe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from reward_lens.probe import weights
from reward_lens.probe.layers import scoreable
from reward_lens.probe.scores import Chunk, score
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.span import KERNEL_ROWS, Span


class FreshBatch(NamedTuple):
    """Rollouts that were just sampled and that no update has used yet."""

    step: int
    first_row: int
    group_size: int
    as_sampled: Sequence[Chunk]
    as_trained: Sequence[Chunk] | None  # when the loss scores another distribution, as with top-k


class Prober:
    """Holds the weights of the last probe, and the span whose budget is being gathered."""

    def __init__(self, model: nn.Module, parameters: weights.Tensors) -> None:
        self.model, self.parameters = model, parameters
        self.span: Span | None = None
        self._closing: Span | None = None
        self._step = 0
        self._snapshot: weights.Tensors | None = None

    @property
    def closing(self) -> bool:
        return self._closing is not None

    def turn(self, step: int, rollouts: int, open_span: bool) -> None:
        """Begin an update that samples a fresh batch. The open span ends at that batch."""
        self._closing = self.span
        self.span = Span(Sketch(scoreable(self.parameters), rollouts, step)) if open_span else None

    def drop_spans(self) -> None:
        self.span = self._closing = None

    def probe(self, batch: FreshBatch) -> dict[str, Any] | None:
        """Score the batch. Returns a row of the probes table, except at the first probe."""
        closing, self._closing = self._closing, None
        before, now = self._snapshot, weights.snapshot(self.parameters)
        change = None if before is None else {name: now[name] - before[name] for name in now}
        spans = [span for span in (closing, None if batch.as_trained else self.span) if span]
        scores = score(
            self.model, self.parameters, batch.as_sampled, change, [s.sketch for s in spans]
        )
        if self.span:
            own = scores
            if batch.as_trained:
                own = score(self.model, self.parameters, batch.as_trained, None, [self.span.sketch])
            self.span.first_column, self.span.columns = batch.first_row, own.sketched[-1]
        row = None
        if before is not None and change is not None:
            with weights.swapped(self.parameters, before, now):
                at_start = score(self.model, self.parameters, batch.as_sampled, change)
            distance = weights.norm(change.values())
            uncovered = weights.norm(change[name] for name in change if name not in scores.covered)
            row = {
                "start": self._step,
                "step": batch.step,
                "first_row": batch.first_row,
                "distance": distance,
                "uncovered_share": (uncovered / distance) ** 2 if distance else 0.0,
                # The trapezoid rule along the update. Subtracting log-probabilities is too noisy.
                "log_ratio": ((scores.along + at_start.along) / 2).float().numpy(),
                "delta": scores.along.float().numpy(),
            }
            if closing:
                rows = max(1, KERNEL_ROWS // batch.group_size) * batch.group_size
                row |= closing.project(scores.sketched[0][:rows], change)
        self._step, self._snapshot = batch.step, now
        return row
