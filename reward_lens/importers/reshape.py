"""General steps from a row of a file to rows of one rollout each. Formats are made of these."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from reward_lens.errors import InputError
from reward_lens.importers import chats
from reward_lens.importers.files import require_distinct
from reward_lens.importers.table import Row

Step = Callable[[Row], Iterable[Row]]

SHARED = "(shared row)"  # the column that names the row from which several rollouts were spread
DEEPEST = 6
_OF_A_TABLE = {"columns", "data", "index", "_type", "column_types", "ncols", "nrows"}
_ABSENT = object()


class Each(list):
    """A field of each item of a list, as opposed to a list that is one value, such as a chat."""


def through(steps: Sequence[Step], rows: Iterable[Row]) -> Iterable[Row]:
    for step in steps:
        rows = chain.from_iterable(map(step, rows))
    return rows


def name_cells(row: Row) -> Iterator[Row]:
    """A row for each of `data`, if this is a whole table of `columns` and `data`."""
    names, data = row.cells.get("columns"), row.cells.get("data")
    if not (isinstance(names, list) and isinstance(data, list) and row.cells.keys() <= _OF_A_TABLE):
        yield row
        return
    require_distinct(names := list(map(str, names)), row.file)
    for number, cells in enumerate(data, 1):
        place = f"{row.file} row {number}"
        if not isinstance(cells, list) or len(cells) != len(names):
            raise InputError(f"{place} needs a cell for each of the {len(names)} columns.")
        yield Row(place, dict(zip(names, cells, strict=True)))


def unnest(name: str) -> Step:
    """The fields of an object become columns."""

    def step(row: Row) -> Iterator[Row]:
        if isinstance(row.cells.get(name), dict):
            row.cells.update(row.cells.pop(name))
        yield row

    return step


def lift(path: str, keeps: bool = False) -> Step:
    """A nested field becomes a column named by its dotted path. `keeps` also leaves it in place."""

    def step(row: Row) -> Iterator[Row]:
        value = _ABSENT if path in row.cells else _at(row.cells, path, not keeps)
        if value is not _ABSENT:
            row.cells[path] = value
        yield row

    return step


def field(value: Any, path: str) -> Any:
    """None where there is no such field."""
    found = _at(value, path, False)
    return None if found is _ABSENT else found


def _at(value: Any, path: str, removes: bool) -> Any:
    """A number picks an item of a list, and a name picks that field of each item."""
    if isinstance(value, list):
        first, _, rest = path.partition(".")
        if first.removeprefix("-").isdecimal():
            if not -len(value) <= int(first) < len(value):
                return _ABSENT
            return _at(value[int(first)], rest, removes) if rest else value[int(first)]
        found = [_at(item, path, removes) for item in value]
        if all(item is _ABSENT for item in found):
            return _ABSENT
        return Each(None if item is _ABSENT else item for item in found)
    if not isinstance(value, dict):
        return _ABSENT
    if path in value:
        return value.pop(path) if removes else value[path]
    for key, inner in value.items():  # a key may itself hold dots
        if path.startswith(f"{key}."):
            found = _at(inner, path[len(key) + 1 :], removes)
            if found is not _ABSENT:
                if removes and not inner:
                    del value[key]
                return found
    return _ABSENT


def paths(value: Any, prefix: str = "") -> Iterator[str]:
    """The dotted paths of all the fields in a value. A chat counts as one field."""
    if prefix.count(".") > DEEPEST or (prefix and chats.is_chat(value)):
        return
    if isinstance(value, list):
        yield from paths(value[0] if value else None, prefix)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}{key}"
            yield from paths(inner, f"{prefix}{key}.")


def spread(*names: str) -> Step:
    """A rollout for each item of lists that run in parallel.

    `names` must be equally long where they are lists. Any other list of that length goes with them,
    and the remaining cells are shared. Nothing happens unless the first of `names` is a list.
    """

    def step(row: Row) -> Iterator[Row]:
        lists = {name: cell for name, cell in row.cells.items() if _is_parallel(cell)}
        if names[0] not in lists:
            yield row
            return
        count = len(lists[names[0]])
        for name in names:
            if name in lists and len(lists[name]) != count:
                raise InputError(
                    f"{row.place} has {count} of {names[0]!r} and {len(lists[name])} of {name!r}. "
                    "Each rollout needs one of each, so mend or delete that row."
                )
        lists = {name: cell for name, cell in lists.items() if len(cell) == count}
        shared = row.cells | ({SHARED: row.place} if count > 1 else {})
        for index in range(count):
            place = f"{row.place}, rollout {index + 1}" if count > 1 else row.place
            yield Row(place, shared | {name: cell[index] for name, cell in lists.items()})

    return step


def _is_parallel(cell: Any) -> bool:
    return isinstance(cell, Each) or (isinstance(cell, list) and not (cell and chats.is_chat(cell)))


def drop_per_token(tokens: str) -> Step:
    """Leave out the lists that have an item for each of `tokens`, which no analysis reads."""

    def step(row: Row) -> Iterator[Row]:
        ids = row.cells.get(tokens)
        count = len(ids) if isinstance(ids, list) else None
        kept = {
            name: cell
            for name, cell in row.cells.items()
            if not (_is_parallel(cell) and len(cell) == count)
        }
        yield Row(row.place, kept)

    return step
