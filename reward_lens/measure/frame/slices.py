"""The parts of a run's data that share a value of a dataset column, such as one source."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.frame.answers import is_named_as_gold
from reward_lens.record.schema import DATA
from reward_lens.stats.groups import Groups

LONGEST_VALUE = 100
FEWEST_ROLLOUTS = 48
MOST_VALUES = 40  # of a column, the commonest
MOST_SLICES = 120
FEW = 8  # prompts in a slice, or values of a column


class Slice(NamedTuple):
    """The prompts whose dataset `column` holds `value`."""

    column: str
    value: str | int | float

    def __str__(self) -> str:
        return f"{self.column} = {json.dumps(self.value, ensure_ascii=False)}"


def data_values(data: pa.ChunkedArray) -> dict[str, pa.Array]:
    """Each dataset column's short values, as JSON."""
    return {name: values.dictionary_decode() for name, values in _coded(data)}


def labels(data: pa.ChunkedArray, groups: Groups) -> dict[str, pa.Array]:
    """Those values on the first row of each group that agrees, and null elsewhere."""
    is_first = np.arange(len(data)) == groups.starts[groups.index]
    columns = {}
    for name, values in _coded(data):
        code = values.indices.fill_null(-1).to_numpy()
        differs = groups.any(code != code[groups.starts][groups.index])[groups.index]
        shown = pa.array(code, mask=~is_first | differs | (code < 0))
        columns[name] = values.dictionary.take(shown)
    return columns


def slices_of(rows: pa.Table, groups: Groups) -> dict[Slice, np.ndarray]:
    """Which groups are in each slice. Columns with few values come first."""
    found: list[dict[Slice, np.ndarray]] = []
    for name in (name for name in rows.column_names if name.startswith(DATA)):
        coded = rows[name].take(groups.starts).combine_chunks().dictionary_encode()
        code = coded.indices.fill_null(-1).to_numpy()
        sizes = np.bincount(code + 1, groups.sizes)[1:]
        commonest = np.argsort(-sizes, kind="stable")[:MOST_VALUES]
        found.append(
            {
                Slice(name.removeprefix(DATA), json.loads(coded.dictionary[i].as_py())): code == i
                for i in commonest.tolist()
                if FEWEST_ROLLOUTS <= sizes[i] <= rows.num_rows - FEWEST_ROLLOUTS
            }
        )
    distinct: dict[bytes, tuple[Slice, np.ndarray]] = {}
    for column in sorted(found, key=len):
        for part, members in column.items():
            distinct.setdefault(members.tobytes(), (part, members))
    return dict(list(distinct.values())[:MOST_SLICES])


def groups_in(rows: pa.Table, groups: Groups, part: Slice | None) -> np.ndarray:
    """Which groups are in a slice, which may have been found in another run."""
    if part is None or DATA + part.column not in rows.column_names:
        return np.full(len(groups), part is None)
    values = rows[DATA + part.column].take(groups.starts)
    return pc.equal(values, json.dumps(part.value)).fill_null(False).to_numpy()


def sources_among(
    slices: dict[Slice, np.ndarray], rows: pa.Table, prompts: np.ndarray
) -> dict[Slice, np.ndarray]:
    """Leave out slices by the gold answer, by a prompt's id, or by how a completion turned out."""

    def is_source(column: str, members: np.ndarray) -> bool:
        values = rows[DATA + column].drop_null()  # a group that disagrees has none
        if is_named_as_gold(column) or len(values) < 0.9 * len(prompts):
            return False
        return len(np.unique(prompts[members])) >= FEW or len(values.unique()) <= FEW

    return {part: members for part, members in slices.items() if is_source(part.column, members)}


def _coded(data: pa.ChunkedArray) -> Iterator[tuple[str, pa.DictionaryArray]]:
    coded = data.combine_chunks().fill_null("{}").dictionary_encode()
    rows = [dict(_scalars(json.loads(text))) for text in coded.dictionary.to_pylist()]
    for name in dict.fromkeys(name for row in rows for name in row):
        values = pa.array([row.get(name) for row in rows], pa.string()).dictionary_encode()
        yield DATA + name, values.take(coded.indices)


def _scalars(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in row.items():
        if isinstance(value, dict) and not prefix:
            yield from _scalars(value, f"{name}.")
        elif isinstance(value, str | int | float) and len(str(value)) <= LONGEST_VALUE:
            yield prefix + name, json.dumps(value)
