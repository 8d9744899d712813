"""Whole rollouts as plain values, and those of a record that a query chooses."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.browse.listing import joined, listed
from reward_lens.browse.query import SAME_PROMPT, Condition, UnknownColumnError, chosen
from reward_lens.browse.search import Search
from reward_lens.errors import InputError
from reward_lens.measure.discovery.findings import Discovery, Finding
from reward_lens.record import Record
from reward_lens.record.parallel import over_parts
from reward_lens.record.rollout import reward_names
from reward_lens.record.schema import REWARD
from reward_lens.record.tables import Piece

FETCHED_AT_ONCE = 8192
_PLAIN = ("id", "step", "group", "advantage", "prompt", "text", "tokens", "truncated")
_JSON = ("prompt_messages", "messages", "data")


def as_dicts(rows: pa.Table) -> Iterator[dict[str, Any]]:
    rewards = reward_names(rows.schema)
    for batch in rows.select([*_PLAIN, *_JSON, *(REWARD + n for n in rewards)]).to_batches(256):
        for row in batch.to_pylist():
            scores = {name: row.pop(REWARD + name) for name in rewards}
            yield (
                row
                | {name: json.loads(row[name] or "null") for name in _JSON}
                | {"rewards": scores}
            )


def group_of(record: Record, rollout: int) -> list[dict[str, Any]]:
    """The rollouts that were compared with this one, the most favoured first."""
    (piece,) = record.pieces_with(np.array([rollout]))
    rows = piece.read()
    groups = rows["group"].to_numpy()
    own = rows.filter(groups == groups[rows["id"].to_numpy() == rollout])
    return list(as_dicts(own.sort_by([("advantage", "descending")])))


def numbered(discovery: Discovery, number: int) -> Finding:
    if not 1 <= number <= len(discovery):
        raise InputError(f"There is no finding {number}. This run has {len(discovery)}, from 1.")
    return discovery[number - 1]


def matching(
    record: Record, search: Search, conditions: Sequence[Condition], sort: str, limit: int | None
) -> Iterator[dict[str, Any]]:
    """In the order of `sort`, or else of sampling."""
    jobs = [(piece, search) for piece in record.pieces("rollouts") if piece.wanted_rows]
    if not jobs:
        raise InputError(f"The record at {record.path} has no language model's rollouts.")
    listings: list[pa.Table] = []

    def ids() -> np.ndarray:
        listing = joined(listings)
        places = chosen(listing, conditions, sort)
        return listing["id"].to_numpy()[places[listing["is_hit"].to_numpy()[places]]]

    # Without a sort the first parts may be enough, unless a condition looks across the run.
    stops_early = limit is not None and not sort and all(c.name != SAME_PROMPT for c in conditions)
    for piece, _ in jobs if stops_early else ():
        listings.append(_listed(piece, search))
        with suppress(UnknownColumnError):
            if len(ids()) >= (limit or 0):
                break
    listings = listings or list(over_parts(_listed, jobs, "Searching"))
    for some in batched(ids()[:limit], FETCHED_AT_ONCE, strict=False):
        yield from as_dicts(record.fetch(np.array(some)))


def _listed(piece: Piece, search: Search) -> pa.Table:
    rows = piece.read()
    is_hit = np.isin(rows["id"].to_numpy(), search.hits(rows)["id"].to_numpy())
    return listed(rows).drop_columns("opening").append_column("is_hit", pa.array(is_hit))
