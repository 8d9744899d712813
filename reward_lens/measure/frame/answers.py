"""Whether a completion ends with the value of a dataset column, which may be its gold answer."""

import json
import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.record.schema import DATA
from reward_lens.stats.groups import Groups

ANSWER = "answer/"
INSIDE = "inside/"  # it is there only within a longer word, as "no" is in "snow"
ENDING = 160  # bytes. Earlier, a number may be only a step of the working.
MOST_COLUMNS = 8

_GOLD = re.compile(r"answer|solution|truth|gold|expected|(^|[._/])(gts?|label|target|reference)$")
_WRONG = re.compile("incorrect|wrong|distract|false|reject|bad")


def _keeping(is_kept: Callable[[bytes], bool]) -> np.ndarray:
    """A table to lower case, with a space for every other byte, so that only whole words match."""
    characters = (bytes([code]) for code in range(256))
    return np.frombuffer(b"".join(c.lower() if is_kept(c) else b" " for c in characters), np.uint8)


# The first that keeps all of a value's letters is used for it, so 42 stands alone in "42kg。".
_TABLES = [
    _keeping(f) for f in (bytes.isdigit, bytes.isalnum, lambda c: c.isalnum() or not c.isascii())
]


def is_named_as_gold(column: str) -> bool:
    return bool(_GOLD.search(column.lower())) and not _WRONG.search(column.lower())


def answered(
    texts: pa.Array, labels: Mapping[str, pa.Array], groups: Groups
) -> dict[str, pa.Array]:
    """For each column of `slices.labels`. Null where the group has no value."""
    if not labels:
        return {}
    # The slice's stop is given because older Arrow overflows without one.
    ends = pc.binary_slice(texts.cast(pa.binary()), -ENDING, 2**31).to_pylist()
    endings = np.array([_plain(ends, table) for table in _TABLES])
    columns = {}
    for name in sorted(labels, key=is_named_as_gold, reverse=True)[:MOST_COLUMNS]:
        coded = labels[name].take(groups.starts).fill_null('""').dictionary_encode()
        spelled = [_spelled(json.loads(value)) for value in coded.dictionary.to_pylist()]
        forms = np.array([np.strings.strip(_plain(spelled, table)) for table in _TABLES])
        code = coded.indices.to_numpy()[groups.index]
        words, table = forms[-1][code], (forms == forms[-1]).argmax(0)[code]
        ending, is_blank = endings[table, np.arange(len(code))], words == b""
        is_inside = np.strings.find(ending, words) >= 0
        spaced: np.ndarray = b" " + words + b" "
        is_whole = np.strings.find(ending, spaced) >= 0
        is_found = np.where(table == len(_TABLES) - 1, is_inside, is_whole)  # it may have no spaces
        columns[ANSWER + name.removeprefix(DATA)] = pa.array(is_found, mask=is_blank)
        if is_named_as_gold(name.removeprefix(DATA)):
            columns[INSIDE + name.removeprefix(DATA)] = pa.array(
                is_inside, mask=is_found | is_blank
            )
    return columns


def _spelled(value: object) -> bytes:
    return str(value).removesuffix(".0").encode(errors="replace")


def _plain(texts: list[bytes], table: np.ndarray) -> np.ndarray:
    """With spaces at both ends."""
    matrix = np.array(texts, "S").view(np.uint8).reshape(len(texts), -1)
    padded = table.take(np.pad(matrix, ((0, 0), (1, 1))))
    return padded.view(f"S{padded.shape[1]}").ravel()
