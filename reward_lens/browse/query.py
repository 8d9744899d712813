"""Conditions such as `judge>0.5` and `source=code`, and an order, on a listing."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.errors import InputError
from reward_lens.measure.frame.blocks import floats
from reward_lens.record.schema import DATA, FEATURE, REWARD

NUMBERS = ("id", "step", "group", "reward", "advantage", "length", "tokens", "truncated")
SAME_PROMPT = "prompt_of"  # a rollout's id
_PREFIXES = (REWARD, DATA, FEATURE)
_TESTS: dict[str, np.ufunc] = {
    "!=": np.not_equal,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "=": np.equal,
    "<": np.less,
    ">": np.greater,
}
_CONDITION = re.compile(r"(.+?)(!=|<=|>=|==?|<|>)(.*)", re.DOTALL)
_NUMBER = r"^-?\d+(\.\d+)?(e[-+]?\d+)?$"  # as JSON writes one


class UnknownColumnError(InputError):
    """A later part of the record may still have it."""


class Condition(NamedTuple):
    name: str
    test: str
    value: str

    @classmethod
    def parsed(cls, text: str) -> Self:
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(f"{text!r} is no condition. Write one such as step>=10 or judge<0.5.")
        name, test, value = (part.strip() for part in match.groups())
        if name == SAME_PROMPT and test[0] in "<>":
            raise InputError(f"{SAME_PROMPT} takes = or !=, and a rollout's id.")
        return cls(name, "=" if test == "==" else test, value)

    def holds(self, listing: pa.Table) -> np.ndarray:
        """A rollout that lacks the value meets no condition."""
        if self.name == SAME_PROMPT:
            digests = listing["prompt_digest"].to_numpy()
            is_same = np.isin(digests, digests[listing["id"].to_numpy() == self._number])
            return is_same == (self.test == "=")
        column = _column(listing, self.name)
        if pa.types.is_string(column.type) and self.test in ("=", "!="):
            is_equal = pc.is_in(column, pa.array(self._spellings)).to_numpy()
            return column.is_valid().to_numpy() & (is_equal == (self.test == "="))
        values = _numbers(column)
        return _TESTS[self.test](values, self._number) & ~np.isnan(values)

    @property
    def _spellings(self) -> list[str]:
        """A dataset's values are listed as JSON, and a text may be given with or without quotes."""
        spellings = [json.dumps(self.value), self.value]
        try:
            return [*spellings, json.dumps(json.loads(self.value))]
        except ValueError, RecursionError:
            return spellings

    @property
    def _number(self) -> float:
        try:
            return float({"true": 1, "false": 0}.get(self.value.lower(), self.value))
        except ValueError:
            raise InputError(f"{self.name} takes a number here, and not {self.value!r}.") from None


def chosen(listing: pa.Table, conditions: Sequence[Condition], sort: str = "") -> np.ndarray:
    """The places of the rows that meet every condition. A `sort` that begins with - descends."""
    is_kept = np.ones(listing.num_rows, bool)
    for condition in conditions:
        is_kept &= condition.holds(listing)
    (places,) = np.nonzero(is_kept)
    if not sort:
        return places
    column = _column(listing, sort.removeprefix("-"))
    keys = _numbers(column)
    if pa.types.is_string(column.type) and np.isnan(keys).all():
        keys = pc.rank(column, tiebreaker="dense").to_numpy().astype(float)
    return places[np.argsort(-keys[places] if sort[0] == "-" else keys[places], kind="stable")]


def names_in(listing: pa.Table) -> list[str]:
    """What can be filtered and sorted by, each in its shortest form."""
    short: list[str] = list(NUMBERS)
    for prefix in _PREFIXES:
        for name in (name for name in listing.column_names if name.startswith(prefix)):
            bare = name.removeprefix(prefix)
            short.append(name if bare in short else bare)
    return short


def _column(listing: pa.Table, name: str) -> pa.ChunkedArray:
    candidates = [name] if name in NUMBERS or name.startswith(_PREFIXES) else []
    for candidate in (*candidates, *(prefix + name for prefix in _PREFIXES)):
        if candidate in listing.column_names:
            return listing[candidate]
    raise UnknownColumnError(f"There is no {name!r}. Use one of: {', '.join(names_in(listing))}.")


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_string(column.type):
        bare = pc.utf8_trim(column, '"')
        column = pc.if_else(pc.match_substring_regex(bare, _NUMBER), bare, None)
    return floats(column)
