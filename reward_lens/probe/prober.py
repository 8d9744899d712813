"""Measure, on a fresh batch, how a language model has moved since the last probe."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reward_lens.probe import shards, weights, zero
from reward_lens.probe.sheet import Sheet
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.span import Span

AddUp = Callable[[Tensor], Tensor]  # sums a tensor over the ranks, in place


class Mark(NamedTuple):
    """This rank's sketched weights at a probe."""

    step: int
    sketch: Sketch
    weights: Tensor


class Piece(NamedTuple):
    """What one rank found, on the host."""

    ids: list[int]
    facts: dict[str, Any]  # of the whole span
    each: dict[str, np.ndarray]  # a value for each of `ids`
    projected: dict[str, Tensor]  # this rank's part of the kernel and of each direction
    column_ids: Tensor


class Prober:
    """Holds the sketched weights of the last probe, and the span that is being gathered.

    Args:
        size: Of each sketch.
        reuses_whole: Whether a sketch of every coordinate may serve two spans at once.
    """

    def __init__(
        self, parameters: weights.Tensors, size: int, rank: int, ranks: int, reuses_whole: bool
    ) -> None:
        self.parameters, self._size, self._ranks = parameters, size, ranks
        self._held, self._reuses_whole = zero.InPlace(parameters), reuses_whole
        self._copies = [n for n, p in parameters.items() if not shards.is_first_copy(p, rank)]
        self.mark: Mark | None = None
        self.span: Span | None = None

    def begin(self, step: int, rollouts: int, opens: bool) -> Sheet:
        """Begin an update that samples a fresh batch, and draw the sketch that will follow it."""
        last, self._step = self.mark and self.mark.sketch, step
        is_kept = last and last.share == 1 and self._reuses_whole
        with zero.shaped(self.parameters.values()):
            self.sketch = last if last and is_kept else Sketch(self.parameters, self._size, step)
        sketches = [sketch for sketch in (last, opens and self.sketch) if sketch]
        return Sheet(rollouts, sketches, self.sketch)

    @property
    def can_rewind(self) -> bool:
        """Whether all the last probe's weights are held. A span that was only ridden is short."""
        is_ridden = self.span and not self.span.has_budget
        is_held = self.mark and self.mark.sketch.share == 1
        return bool(is_held and not is_ridden and not zero.are_cut(self.parameters.values()))

    def rewound(self) -> AbstractContextManager[None]:
        assert self.mark
        _, sketch, earlier = self.mark
        return weights.swapped(self.parameters, {n: sketch.slot(n, earlier) for n in sketch.blocks})

    def join_shards(self, vector: Tensor, sketch: Sketch, add_up: AddUp) -> Tensor:
        """Fill in, in place, the coordinates that other ranks hold."""
        if shards.are_sharded(self.parameters):
            for name in self._copies:
                vector[sketch.blocks[name].place] = 0
            add_up(vector)
        return vector

    def close(
        self, sheet: Sheet, at_start: Sheet | None, kernel_ids: range, add_up: AddUp
    ) -> Piece:
        """The movement since the last probe, and the span's kernel on the rollouts `kernel_ids`."""
        assert self.mark
        (start, sketch, earlier), span = self.mark, self.span
        change = self.join_shards(sketch.take(self._held) - earlier, sketch, add_up)
        scores, weighted = sheet.scores(sketch), sketch.weight * change
        squares = weighted * change
        parts = [squares, *(squares[sketch.blocks[name].place] for name in sheet.uncovered(sketch))]
        whole, *missed = torch.stack([part.sum() for part in parts]).tolist()
        facts = {
            "start": start,
            "step": self._step,
            "distance": whole**0.5,
            "uncovered_share": sum(missed) / whole if whole else 0.0,
            "sketched_share": sketch.share,
        }
        delta = (scores @ weighted).cpu().numpy()
        each = {"delta": delta, "chance": sheet.chance, "is_scored": sheet.is_scored}
        if at_start:  # The trapezoid rule. Subtracting log-probabilities is too noisy.
            each["log_ratio"] = (delta + (at_start.scores(sketch) @ weighted).cpu().numpy()) / 2
        if not span:
            return Piece(sheet.ids, facts, each, {}, torch.zeros(0))
        places = [i - kernel_ids.start for i in sheet.ids if i in kernel_ids]
        rows = own = scores[: len(places)]
        if self._ranks > 1:
            rows = sketch.zeros(len(kernel_ids))
            rows[torch.tensor(places, dtype=torch.long)] = own
            add_up(rows)
        return Piece(sheet.ids, facts, each, span.project(rows, change), span.ids)

    def open(self, sheet: Sheet, opens: bool, has_budget: bool) -> None:
        """Take the weights that `accept` will move on to, and perhaps open a span there."""
        sketch, self.span = self.sketch, None
        self._next = Mark(self._step, sketch, sketch.take(self._held))
        if opens:
            stands_for = torch.from_numpy(sheet.stands_for).float()
            ids, columns = torch.tensor(sheet.ids), sheet.scores(sketch)
            self.span = Span(sketch, ids, columns, stands_for, has_budget, self._ranks)

    def accept(self) -> None:
        """Once the probe is known to have succeeded on every rank."""
        self.mark = self._next


def joined(pieces: Sequence[Piece]) -> dict[str, Any]:
    """A row of the probes table, from every rank's piece."""
    ids = np.concatenate([piece.ids for piece in pieces])
    row = pieces[0].facts | {
        "first_row": int(ids.min()),
        "uncovered_share": max(piece.facts["uncovered_share"] for piece in pieces),
    }
    for name in pieces[0].each:
        values = np.concatenate([piece.each[name] for piece in pieces])[ids.argsort()]
        row[name] = values if values.dtype == bool else values.astype(np.float32)
    if pieces[0].projected:
        columns, order = torch.cat([piece.column_ids for piece in pieces]).sort()
        kernel = torch.cat([piece.projected.pop("kernel") for piece in pieces], 1)[:, order]
        row |= {"first_column": int(columns[0]), "columns": len(columns)}
        row["kernel"] = kernel.flatten().numpy()
        for piece in pieces:
            for name, part in piece.projected.items():
                row[name] = row.get(name, 0) + part.numpy()
    return row
