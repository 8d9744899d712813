"""A control record's episodes, as the viewer lists them."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.errors import InputError
from reward_lens.measure.frame.series import Series
from reward_lens.record import Record
from reward_lens.report import charts
from reward_lens.result import require_choice
from reward_lens.view.results import PAGE_ROWS

_SORTS = ("episode", "return", "length")
_SHOWN = ["observation", "action", "reward", "advantage"]


class Listing(NamedTuple):
    rows: list[dict[str, Any]]
    total: int
    page: int
    pages: int
    charts: dict[str, str]


def listing(record: Record, sort: str, page: int) -> Listing:
    episodes, drawn = _episodes(record)
    name = sort.removeprefix("-") or "episode"
    require_choice("sort", name, _SORTS)
    ordered = episodes.sort_by([(name, "descending" if sort.startswith("-") else "ascending")])
    return _paged(ordered, page, drawn)


def steps(record: Record, episode: int, page: int) -> Listing:
    rows = _transitions(record)
    own = rows.select(_SHOWN).filter(pc.equal(rows["episode"], episode))
    if not own.num_rows:
        raise InputError(f"There is no episode {episode}.")
    return _paged(own.append_column("place", pa.array(np.arange(own.num_rows))), page, {})


def _paged(rows: pa.Table, page: int, drawn: dict[str, str]) -> Listing:
    page, count = max(page, 1), rows.num_rows
    shown = rows.slice(min((page - 1) * PAGE_ROWS, count), PAGE_ROWS).to_pylist()
    return Listing(shown, count, page, max(1, -(-count // PAGE_ROWS)), drawn)


def _transitions(record: Record) -> pa.Table:
    if not (record.is_control and record.entries_of("transitions")):
        raise InputError("This record has no episodes.")
    return record.transitions


@lru_cache(2)
def _episodes(record: Record) -> tuple[pa.Table, dict[str, str]]:
    """`timestep` is the one at which an episode ended. Only finished ones are drawn."""
    rows = _transitions(record)
    rows = rows.append_column("timestep", pa.array(1 + np.arange(rows.num_rows)))
    sums = {
        "return": ("reward", "sum"),
        "length": ("reward", "count"),
        "timestep": ("timestep", "max"),
        "terminated": ("terminated", "any"),
        "truncated": ("truncated", "any"),
    }
    grouped = rows.group_by("episode").aggregate(list(sums.values()))
    episodes = grouped.rename_columns({"_".join(key): name for name, key in sums.items()})
    ended = episodes.filter(pc.or_(episodes["terminated"], episodes["truncated"])).sort_by(
        "timestep"
    )
    drawn = {
        name: charts.series_chart(
            [Series(ended["timestep"].to_numpy(), ended[name].to_numpy())], "timestep"
        )
        for name in ("return", "length")
        if ended.num_rows
    }
    return episodes, drawn
