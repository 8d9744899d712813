"""Measure, on a fresh batch, how a language model has moved since the last probe."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reward_lens.probe import shards, weights
from reward_lens.probe.layers import scoreable
from reward_lens.probe.scores import Chunk, score
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.span import KERNEL_ROWS, Span


class FreshBatch(NamedTuple):
    """This rank's share of the rollouts that were just sampled, and that no update has used."""

    ids: Sequence[int]
    as_sampled: Sequence[Chunk]
    as_trained: Sequence[Chunk] | None  # when the loss scores another distribution, as with top-k


class Scored(NamedTuple):
    """What one rank found. Each tensor has a row for each of `ids`."""

    ids: Sequence[int]
    delta: Tensor
    log_ratio: Tensor
    closing: Tensor | None  # the scores on the sketch of the span that ends here
    opening: Tensor | None  # and of the span that begins here
    distance: float
    uncovered: float


class Prober:
    """Holds the weights of the last probe, and the span whose budget is being gathered."""

    def __init__(self, model: nn.Module, parameters: weights.Tensors) -> None:
        self.model, self.parameters = model, parameters
        self.span: Span | None = None
        self._closing: Span | None = None
        self._step = 0
        self._before: weights.Tensors = {}
        self._now: weights.Tensors = {}
        self._change: weights.Tensors = {}

    def turn(self, step: int, rollouts: int, open_span: bool) -> None:
        """Begin an update that samples a fresh batch. The open span ends at that batch."""
        self._closing, self.span = self.span, None
        if open_span:
            self.span = Span(Sketch(scoreable(self.parameters), rollouts, step))

    def drop_spans(self) -> None:
        self.span = self._closing = None
        self._now = self._change = {}

    def score(self, batch: FreshBatch) -> Scored:
        model, parameters = self.model, self.parameters
        shards.reshard(model)
        self._now = weights.snapshot(parameters)
        change = self._change = {name: self._now[name] - old for name, old in self._before.items()}
        direction = shards.Whole(change, parameters) if change else None
        spans = [span for span in (self._closing, None if batch.as_trained else self.span) if span]
        scores = own = at_start = score(
            model, parameters, batch.as_sampled, direction, [span.sketch for span in spans]
        )
        if self.span and batch.as_trained:
            own = score(model, parameters, batch.as_trained, None, [self.span.sketch])
        if change:
            with weights.swapped(parameters, self._before, self._now):
                at_start = score(model, parameters, batch.as_sampled, direction)
        return Scored(
            batch.ids,
            scores.along,
            # The trapezoid rule along the update. Subtracting log-probabilities is too noisy.
            (scores.along + at_start.along) / 2,
            scores.sketched[0] if self._closing else None,
            own.sketched[-1] if self.span else None,
            weights.norm(change.values()),
            weights.norm(change[name] for name in change if name not in scores.covered),
        )

    def accept(self, step: int, group_size: int, pieces: Sequence[Any]) -> dict[str, Any] | None:
        """Move on to these weights. Given every rank's `Scored`, also make the probe's row."""
        start, closing, change = self._step, self._closing, self._change
        self._step, self._before, self._closing, self._change = step, self._now, None, {}
        if not pieces:
            return None
        ids, order = torch.tensor([i for piece in pieces for i in piece.ids]).sort()

        def joined(name: str) -> Tensor:
            tensors = [getattr(piece, name) for piece in pieces]
            return tensors[0] if len(pieces) == 1 else torch.cat(tensors)[order]

        if self.span:
            self.span.first_column, self.span.columns = int(ids[0]), joined("opening")
        if not change:
            return None
        holders = pieces if shards.are_sharded(self.parameters) else pieces[:1]
        distance = math.hypot(*(piece.distance for piece in holders))
        uncovered = math.hypot(*(piece.uncovered for piece in holders))
        row = {
            "start": start,
            "step": step,
            "first_row": int(ids[0]),
            "distance": distance,
            "uncovered_share": (uncovered / distance) ** 2 if distance else 0.0,
            "log_ratio": joined("log_ratio").float().numpy(),
            "delta": joined("delta").float().numpy(),
        }
        if closing:
            rows = max(1, KERNEL_ROWS // group_size) * group_size
            row |= closing.project(joined("closing")[:rows], change)
        return row
