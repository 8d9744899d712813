"""Narrow a long run's phrases to those worth counting in every rollout.

Counts of every phrase in every rollout would outgrow the text. So a sample picks a short list to
count, and the same pass adds up each phrase's evidence, block by block. Only if a phrase stands out
there and is not on the list is the text read again, for a better list.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.measure.discovery import phrases
from reward_lens.measure.discovery.phrases import Counts
from reward_lens.measure.discovery.scan import FEWEST_GROUPS, Controls, Moments, damped
from reward_lens.measure.frame import blocks
from reward_lens.measure.frame.blocks import TextBlock
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.measure.frame.text import Tokens
from reward_lens.record.settings import Settings
from reward_lens.stats.arithmetic import divide
from reward_lens.stats.groups import Groups

# Single words are weighed in every block, and longer phrases in this much text, spread evenly.
THOROUGH_BYTES = 128 * 2**20
LISTED = 100  # of the strongest phrases, and as many again that share no word
MOST_LISTED_A_ROLLOUT = 24
WEAKEST_LISTED = 0.01
STRIKING = 1e-9  # a p-value in one block that keeps a phrase, however rare it is in the others
MARGIN = 5  # screening only approximates the final test
MOST_PENDING = 1_000_000
MOST_TALLIES = 10


class Seen(NamedTuple):
    """One block's counts of the listed phrases, and its evidence under each set of rewards."""

    counted: sparse.csr_array
    evidence: Sequence[tuple[Hashable, pa.Table]] = ()
    short: pa.Table | None = None  # its rows, if they are too few to show which phrases recur


@dataclass(frozen=True)
class Screen:
    """What a worker does with a block: count the listed phrases, and weigh all of them."""

    settings: Mapping[int, Settings]
    listed: tuple[str, ...] = ()
    stride: int | None = 1  # None only counts

    def __call__(self, block: TextBlock) -> Seen:
        text = phrases.words_of(block.cut)
        counted = phrases.listed(text, self.listed)
        if self.stride is None:
            return Seen(counted)
        if block.cut.texts.nbytes < blocks.BLOCK_BYTES // 4:
            return Seen(counted, short=block.rows)
        longest = 1 if block.turn % self.stride else phrases.LONGEST
        return Seen(counted, list(_weigh(block, text, self.settings, longest)))


def _weigh(
    block: TextBlock, text: Tokens, settings: Mapping[int, Settings], longest: int
) -> Iterator[tuple[Hashable, pa.Table]]:
    run, counts = Run(Frame(block.numbers({}), settings)), phrases.frequent(text, longest, 1)
    for stretch, own in run.by_stretch:
        matrix = counts.within(stretch.rows).matrix
        moments = _rough_moments(matrix, Controls(own).remove_from(own.advantage), own.groups)
        columns = {
            "phrase": counts.phrases,
            "holders": np.diff(matrix.indptr).astype(np.int64),
            "rollouts": np.full(len(counts.phrases), matrix.shape[0]),
            "striking": 1.0 * (moments.p_value() < STRIKING),
        }
        weights = zip(own.rewards, own.weights[0].tolist(), strict=True)
        key = stretch.settings.scaling, frozenset(p for p in weights if not math.isnan(p[1]))
        yield key, pa.table(columns | moments._asdict()).filter(moments.groups > 0)


def _rough_moments(counts: sparse.csc_array, residual: np.ndarray, groups: Groups) -> Moments:
    """As `moments_of`, but about the block's mean use and not each group's, which is far quicker.

    For a word that goes with the prompt this overstates the variance.
    """
    spread = divide(groups.sum(residual**2), groups.sizes - 1)[groups.index]
    weights = np.column_stack([residual, spread, residual**2, spread > 0])

    def sums(values: np.ndarray) -> np.ndarray:
        return (
            sparse.csr_array((values, counts.indices, counts.indptr), counts.shape[::-1]) @ weights
        )

    uses = damped(counts)
    first, second = sums(uses), sums(uses**2)
    mean = divide(first[:, 3:], weights[:, 3].sum())
    _, shuffled, scatter, squares = (second - 2 * mean * first + mean**2 * weights.sum(0)).T
    holders = np.minimum(np.diff(counts.indptr), len(groups)) * (squares > 1e-9)
    return Moments(first[:, 0], shuffled, scatter, squares, holders.astype(np.float64))


class Tally:
    """The evidence on the commonest phrases, added up over blocks."""

    def __init__(self, tables: Sequence[pa.Table] = ()) -> None:
        self._tables = list(tables)

    def copy(self) -> Tally:
        return Tally([self._merged()])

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
        needed, taken, fresh = set[str](), set[str](), 0
        for rank, (row, phrase) in enumerate(
            zip(order.tolist(), table["phrase"].take(order).to_pylist(), strict=True)
        ):
            is_fresh = fresh < LISTED and taken.isdisjoint(phrase.split(" "))
            if (is_fresh or rank < LISTED) and density[row] <= room:
                chosen.append(phrase)
                room, fresh = room - density[row], fresh + is_fresh
                taken.update(phrase.split(" ") if is_fresh else ())
                needed.update([phrase] if is_fresh and p_value[row] < limit else ())
        return chosen, needed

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
    """The listed phrases' counts and the tallies, over the first `entries` entries of a branch.

    Each set of rewards has a tally of its own, or a brief one's hack would drown in the others.
    """

    def __init__(self, sample: pa.Table, settings: Mapping[int, Settings], text_bytes: int) -> None:
        self.entries = self.tested = 0
        self.screen = Screen(settings, stride=math.ceil(text_bytes / THOROUGH_BYTES))
        self._tallies: dict[Hashable, Tally] = {}
        self._short: list[pa.Table] = []
        self._counted: list[sparse.csr_array] = []
        self._list(Tally([table]).nominees(0)[0] for _, table in self._evidence([sample]))

    def add(self, seen: Seen) -> None:
        self._counted.append(seen.counted)
        _enter(self._tallies, seen.evidence)
        if seen.short:
            self._short.append(seen.short)
        if sum(rows["text"].nbytes for rows in self._short) > blocks.BLOCK_BYTES:
            _enter(self._tallies, self._evidence(self._short))
            self._short = []

    def recount(self, rate: float) -> Screen | None:
        """If the list lacks a phrase that stands out, a pass that counts a new list."""
        tallies = {key: tally.copy() for key, tally in self._tallies.items()}
        _enter(tallies, self._evidence(self._short) if self._short else ())
        self.tested = max(tally.tested for tally in tallies.values())
        nominees, needed = zip(*(tally.nominees(rate) for tally in tallies.values()), strict=True)
        if set().union(*needed) <= set(self.screen.listed):
            return None
        self._list(nominees)
        self._counted = []
        return replace(self.screen, stride=None)

    @property
    def counts(self) -> Counts:
        self._counted = [sparse.vstack(self._counted, format="csr")]
        return Counts(pa.array(self.screen.listed, pa.string()), self._counted[0].tocsc())

    def _list(self, nominees: Iterable[list[str]]) -> None:
        listed = sorted(set().union(*nominees), key=lambda phrase: (phrase.count(" "), phrase))
        self.screen = replace(self.screen, listed=tuple(listed))

    def _evidence(self, rows: list[pa.Table]) -> Iterator[tuple[Hashable, pa.Table]]:
        block = TextBlock(pa.concat_tables(rows, promote_options="permissive"))
        return _weigh(block, phrases.words_of(block.cut), self.screen.settings, phrases.LONGEST)


def _enter(tallies: dict[Hashable, Tally], evidence: Iterable[tuple[Hashable, pa.Table]]) -> None:
    for key, table in evidence:
        has_room = key in tallies or len(tallies) < MOST_TALLIES
        tallies.setdefault(key if has_room else None, Tally()).add(table)
