"""A page of the rollouts that were asked for, from as much of the record as has been read."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.browse.listing import joined
from reward_lens.browse.query import SAME_PROMPT, UnknownColumnError, chosen, names_in
from reward_lens.measure import Estimate, FeatureSelection
from reward_lens.measure.frame.blocks import floats
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.measure.frame.series import Series
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import move
from reward_lens.measure.selection.differential import select
from reward_lens.record.rollout import reward_names
from reward_lens.record.schema import DATA, FEATURE, REWARD
from reward_lens.report import charts
from reward_lens.view.asked import Asked
from reward_lens.view.source import Source

PAGE_ROWS = 50
FIRST_MATCHES = 0.5  # seconds to wait for them
MOST_SOURCES = 30


class Measured(NamedTuple):
    """Of having what was searched for."""

    selection: FeatureSelection
    moved: Estimate
    start: float
    chart: str | None


class Results:
    """`share` is how much of the record has been read and searched."""

    def __init__(self, source: Source, asked: Asked) -> None:
        self._source, self._asked, shelf = source, asked, source.shelf
        self._hits: pa.Table | None = None
        self.share = 0.0 if asked.is_waiting else 1.0
        if not (asked.search.is_empty or asked.is_waiting):
            scan = shelf.searching(asked.search)
            scan.wait(FIRST_MATCHES, lambda: sum(map(len, scan.tables)) >= asked.page * PAGE_ROWS)
            self.share = scan.share
            blank = pa.schema({"id": pa.int64(), "quote": pa.string()}).empty_table()
            self._hits = joined([blank, *scan.tables])
        shelf.listing.wait(0.05)
        self.share = min(self.share, shelf.listing.share)
        self.listing = _with_features(shelf.listed(), asked)
        self.is_busy = self.share < 1
        try:
            self._allowed = chosen(self.listing, asked.conditions, asked.sort)
        except UnknownColumnError:
            awaits_features = FEATURE in asked.sort and not asked.found
            if not (self.is_busy or awaits_features):
                raise
            self._allowed, self.is_busy = np.arange(0), True
        self._is_hit = np.full(self.listing.num_rows, not asked.is_waiting)
        if self._hits is not None:
            self._is_hit = np.isin(self.listing["id"].to_numpy(), self._hits["id"].to_numpy())
        self._places = self._allowed[self._is_hit[self._allowed]]
        self.count, self.total = len(self._places), self.listing.num_rows
        self.pages = max(1, -(-self.count // PAGE_ROWS))
        self.rewards = reward_names(self.listing.schema)
        self.names = names_in(self.listing)

    @property
    def rows(self) -> list[dict[str, Any]]:
        places = self._places[(self._asked.page - 1) * PAGE_ROWS :][:PAGE_ROWS]
        # Taking from a table of many chunks would first join them all.
        rows = [self.listing.slice(place, 1).to_pylist()[0] for place in places.tolist()]
        quotes: dict[int, str | None] = {}
        if self._hits is not None:
            own = self._hits.filter(
                pc.is_in(self._hits["id"], pa.array([r["id"] for r in rows], pa.int64()))
            )
            quotes = dict(zip(*own.to_pydict().values(), strict=True))
        return [row | {"opening": quotes.get(row["id"]) or row["opening"]} for row in rows]

    @property
    def sources(self) -> list[str]:
        """A condition for each value of the dataset columns that have few."""
        columns = (name for name in self.listing.column_names if name.startswith(DATA))
        distinct = {name: self.listing[name].unique().drop_null() for name in columns}
        return [
            f"{name}={value}"
            for name, values in distinct.items()
            if 1 < len(values) <= MOST_SOURCES and name.isprintable()
            for value in sorted(values.to_pylist())
        ]

    @cached_property
    def prompt_chart(self) -> str | None:
        """Each reward through training, where one prompt is followed."""
        step = self.listing["step"].to_numpy()[self._places]
        is_followed = any(condition.name == SAME_PROMPT for condition in self._asked.conditions)
        if not (is_followed and self.count and np.ptp(step)):
            return None
        scores = (floats(self.listing[REWARD + name])[self._places] for name in self.rewards)
        return charts.series_chart([Series(step, each).finite().by_step() for each in scores])

    def measured(self) -> Measured:
        """Among the rollouts that the conditions allow."""
        values = np.full(self.total, np.nan)
        values[self._allowed] = self._is_hit[self._allowed]
        record = self._source.record
        frame = Frame(self.listing, record.settings, record.updates, record.probes, record.gaps)
        run = Run(frame).with_features({"it": values})
        moved = move(run, BatchMeans(run), run.probes)["it"]
        has_curve = bool(moved.curve.steps)
        return Measured(
            select(run, run.advantage, run.parts)["it"],
            moved.total,
            moved.curve.level[0] if has_curve else np.nan,
            charts.curve_chart(moved.curve) if has_curve else None,
        )


def _with_features(listing: pa.Table, asked: Asked) -> pa.Table:
    for name, values in asked.found.values.items() if asked.found else ():
        padded = np.full(listing.num_rows, np.nan, np.float32)
        padded[: len(values)] = values[: len(padded)]
        listing = listing.append_column(FEATURE + name, pa.array(padded))
    return listing
