"""Narrow a long run's phrases to those worth counting in every rollout.

Counts of every phrase in every rollout would outgrow the text. So a sample picks a short list to
count, and the same pass adds up each phrase's evidence, block by block. Only if a phrase stands out
there and is not on the list is the text read again, for a better list.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.measure.discovery import phrases
from reward_lens.measure.discovery.phrases import Counts
from reward_lens.measure.discovery.scan import FEWEST_GROUPS, Controls, Moments, moments_of
from reward_lens.measure.frame.blocks import TextBlock
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.record.settings import Settings

# Single words are weighed in every block, and longer phrases in this much text, spread evenly.
THOROUGH_BYTES = 128 * 2**20
LISTED = 100  # of the strongest phrases, and as many again that share no word
MOST_LISTED_A_ROLLOUT = 24
WEAKEST_LISTED = 0.01
STRIKING = 1e-9  # a p-value in one block that keeps a phrase, however rare it is in the others
MARGIN = 5  # screening only approximates the final test
MOST_PENDING = 1_000_000


class Screen(NamedTuple):
    """What a worker does with a block: count the listed phrases, and weigh all of them."""

    settings: Mapping[int, Settings]
    listed: tuple[str, ...] = ()
    stride: int | None = 1  # None only counts

    def __call__(self, block: TextBlock) -> tuple[sparse.csr_array, pa.Table | None]:
        text = phrases.words_of(block.cut)
        counted = phrases.listed(text, self.listed)
        if self.stride is None:
            return counted, None
        run = Run(Frame(block.numbers({}), self.settings))
        counts = phrases.frequent(text, 1 if block.turn % self.stride else phrases.LONGEST, 1)
        residual = Controls(run).remove_from(run.advantage)
        moments = moments_of(counts.matrix, residual, run.groups)
        columns = {
            "phrase": counts.phrases,
            "holders": np.diff(counts.matrix.indptr).astype(np.int64),
            "rollouts": np.full(len(counts.phrases), block.rows.num_rows),
            "striking": 1.0 * (moments.p_value() < STRIKING),
        }
        return counted, pa.table(columns | moments._asdict()).filter(moments.groups > 0)


class Tally:
    """The evidence on the commonest phrases, added up over blocks."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []

    def add(self, evidence: pa.Table) -> None:
        self._tables.append(evidence)
        if sum(map(len, self._tables)) > MOST_PENDING:
            self._merged()

    @property
    def tested(self) -> int:
        return int(np.sum(self._merged()["groups"].to_numpy() >= FEWEST_GROUPS))

    def nominees(self, rate: float) -> tuple[list[str], set[str]]:
        """The phrases to count, and those of them that must be, as they may be findings."""
        table = self._merged()
        moments = Moments(*(table[name].to_numpy() for name in Moments._fields))
        is_striking = table["striking"].to_numpy() > 0
        p_value = np.minimum(moments.p_value(), np.where(is_striking, STRIKING, 1))
        order = np.lexsort((-moments.z(), p_value))[: np.sum(p_value < WEAKEST_LISTED)]
        density = table["holders"].to_numpy() / table["rollouts"].to_numpy().max(initial=1)
        limit, room = MARGIN * rate / max(self.tested, 1), float(MOST_LISTED_A_ROLLOUT)
        chosen: list[str] = []
        needed, taken, fresh = set(), set[str](), 0
        for rank, (row, phrase) in enumerate(
            zip(order.tolist(), table["phrase"].take(order).to_pylist(), strict=True)
        ):
            is_fresh = fresh < LISTED and taken.isdisjoint(phrase.split(" "))
            if (is_fresh or rank < LISTED) and density[row] <= room:
                chosen.append(phrase)
                room, fresh = room - density[row], fresh + is_fresh
                taken.update(phrase.split(" ") if is_fresh else ())
                needed.update([phrase] if is_fresh and p_value[row] < limit else ())
        return sorted(chosen, key=lambda phrase: (phrase.count(" "), phrase)), needed

    def _merged(self) -> pa.Table:
        if len(self._tables) > 1:
            joined = pa.concat_tables(self._tables)
            sums = [(name, "sum") for name in joined.column_names[1:]]
            table = joined.group_by("phrase", use_threads=False).aggregate(sums)
            table = table.rename_columns(joined.column_names)
            merit = np.where(
                table["striking"].to_numpy() > 0, math.inf, table["holders"].to_numpy()
            )
            kept = np.argsort(-merit, kind="stable")[: phrases.MOST_PHRASES]
            self._tables = [table.take(kept)]
        return self._tables[0]


class Survey:
    """The listed phrases' counts and the tally, over the first `entries` entries of a branch."""

    def __init__(self, sample: pa.Table, settings: Mapping[int, Settings], text_bytes: int) -> None:
        self.entries, self.tally = 0, Tally()
        first = Tally()
        first.add(Screen(settings)(TextBlock(sample))[1])
        self.listed = tuple(first.nominees(0)[0])
        self._stride = math.ceil(text_bytes / THOROUGH_BYTES)
        self._counted: list[sparse.csr_array] = []

    def screen(self, settings: Mapping[int, Settings]) -> Screen:
        return Screen(settings, self.listed, self._stride)

    def add(self, counted: sparse.csr_array, evidence: pa.Table | None) -> None:
        self._counted.append(counted)
        if evidence is not None:
            self.tally.add(evidence)

    def recount(self, rate: float) -> Screen | None:
        """If the list lacks a phrase that stands out, a pass that counts a new list."""
        nominees, needed = self.tally.nominees(rate)
        if needed <= set(self.listed):
            return None
        self.listed, self._counted = tuple(nominees), []
        return Screen({}, self.listed, stride=None)

    @property
    def counts(self) -> Counts:
        self._counted = [sparse.vstack(self._counted, format="csr")]
        return Counts(pa.array(self.listed, pa.string()), self._counted[0].tocsc())
