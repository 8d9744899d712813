"""The passes of our own that one update needs: replays of its loss, and scores of its rollouts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from reward_lens.probe import shards
from reward_lens.probe.language import Completion, Sampler, Scorer
from reward_lens.probe.sheet import Sheet
from reward_lens.probe.sketch import Sketch
from reward_lens.tap.trl import hearing
from reward_lens.tap.trl.loss import LossParts


class Needs(NamedTuple):
    """What a rank must do. Under FSDP2 every rank makes as many passes as the busiest."""

    parts: list[set[str]]  # of each micro-batch's loss
    chosen: int  # chunks
    every: int

    @classmethod
    def most(cls, ranks: Sequence[Needs]) -> Needs:
        parts, chosen, every = zip(*ranks, strict=True)
        return cls(
            [set().union(*each) for each in zip(*parts, strict=True)], max(chosen), max(every)
        )


class OwnPasses:
    """Making one runs no pass, so that a rank can fail here and keep no other waiting.

    Args:
        losses: The micro-batches to replay.
        completions: The fresh batch, if it is probed, and `chosen` those of it to score.
    """

    def __init__(
        self,
        scorer: Scorer,
        losses: Sequence[LossParts],
        completions: Sequence[Completion],
        chosen: np.ndarray,
    ) -> None:
        self.scorer, self.completions = scorer, completions
        self._losses = [(loss, loss.parts()) for loss in losses]
        self._chosen = scorer.chunks(completions, chosen)
        self._every = scorer.chunks(completions, np.arange(len(completions)))
        active = [{part.name for part in parts if part.slope.any()} for _, parts in self._losses]
        self.needs = Needs(active, len(self._chosen), len(self._every))

    def gradients(self, sketch: Sketch, sheet: Sheet | None) -> dict[str, Tensor]:
        """Each part's, from passes that no term of a subclass can enter. They also fill `sheet`."""
        found: dict[str, Tensor] = defaultdict(sketch.zeros)
        for (loss, (plain, *others)), active in zip(self._losses, self.needs.parts, strict=True):
            sketches = list(sheet.matrices) if sheet else [sketch]
            tally, factor = hearing.replay_scores(self.scorer, loss, plain, sketches)
            found["plain"] += factor.to(sketch.device) @ tally.matrices[sketch]
            if sheet:
                sheet.put_trained(sheet.rows_of(loss.ids), tally, loss.has_tokens, loss.as_sampled)
            for part in others:
                if part.name in active:
                    tally = hearing.replay(self.scorer, loss, part, [sketch])
                    found[part.name] += tally.matrices[sketch].sum(0)
        return found

    def score_chosen(self, sheet: Sheet, sampler: Sampler, sketches: Sequence[Sketch]) -> None:
        self._score(sheet, self._chosen, self.needs.chosen, sampler, sketches)

    def score_all(self, sampler: Sampler, sketch: Sketch) -> Sheet:
        sheet = Sheet(len(self.completions), [sketch])
        self._score(sheet, self._every, self.needs.every, sampler, [sketch])
        return sheet

    def _score(
        self,
        sheet: Sheet,
        chunks: list[np.ndarray],
        count: int,
        sampler: Sampler,
        sketches: Sequence[Sketch],
    ) -> None:
        for rows in chunks:
            chunk = [self.completions[row] for row in rows]
            sheet.put(rows, self.scorer.score(chunk, sampler, sketches))
        if shards.are_sharded(self.scorer.parameters):
            for _ in range(count - len(chunks)):
                self.scorer.score(self.completions[:1], sampler, [])
