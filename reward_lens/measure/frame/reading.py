"""Read each part of a record once for its numbers, and again for what needs its text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from reward_lens.measure.frame.blocks import Block, TextBlock
from reward_lens.record import Feature, Record
from reward_lens.record.parallel import over_parts
from reward_lens.record.rollout import View
from reward_lens.record.tables import Piece
from reward_lens.record.transition import transition_view

Also = Callable[[Any], Any]  # from a block to something small


class Reading:
    """The numbers of the first `entries` entries of a record's branch."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.features = features
        self.entries = 0
        self._tables: list[pa.Table] = []

    @property
    def numbers(self) -> pa.Table:
        return pa.concat_tables(self._tables, promote_options="permissive")

    def extend(self, record: Record, also: Also | None = None) -> Iterator[Any]:
        """Read what is new. Yields what `also` makes of every block.

        Blocks that were read before are read again for `also` alone.
        """
        view = transition_view(record.config) if record.is_control else None
        pieces = record.pieces("transitions" if view else "rollouts")
        old, new = set(record.lineage[: self.entries]), set(record.lineage[self.entries :])
        jobs: list[tuple[Any, ...]] = []
        for places, features in ((old if also else set(), None), (new, self.features)):
            chosen = (piece.wanting(places) for piece in pieces)
            # The first pass also checks the parts of abandoned branches.
            is_first = features is not None and not self.entries
            jobs += [(p, view, features, also) for p in chosen if p.wanted_rows or is_first]
        tables = []
        for results in over_parts(_read, jobs, "Reading"):
            for numbers, extra in results:
                tables += [] if numbers is None else [numbers]
                yield extra
        self._tables += tables
        self.entries = len(record.lineage)


def _read(
    piece: Piece, view: View | None, features: Mapping[str, Feature] | None, also: Also | None
) -> list[tuple[pa.Table | None, Any]]:
    if not (rows := piece.read()).num_rows:
        return []
    blocks = [Block(rows, view)] if view else TextBlock.each_of(rows)
    return [
        (None if features is None else block.numbers(features), also and also(block))
        for block in blocks
    ]
