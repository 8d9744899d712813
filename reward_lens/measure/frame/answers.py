"""Whether a completion ends with the value of a dataset column, which may be its gold answer."""

import json
import re
from collections.abc import Mapping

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
# Lower case, with a space for all punctuation, so that only whole words match.
_PLAIN = np.array(
    [b if b > 127 else ord(chr(b).lower() if chr(b).isalnum() else " ") for b in range(256)],
    np.uint8,
)


def is_named_as_gold(column: str) -> bool:
    return bool(_GOLD.search(column.lower()))


def answered(
    texts: pa.Array, labels: Mapping[str, pa.Array], groups: Groups
) -> dict[str, pa.Array]:
    """For each column of `slices.labels`. Null where the group has no value."""
    if not labels:
        return {}
    # The slice's stop is given because older Arrow overflows without one.
    endings = _plain(pc.binary_slice(texts.cast(pa.binary()), -ENDING, 2**31).to_pylist())
    columns = {}
    for name in sorted(labels, key=is_named_as_gold, reverse=True)[:MOST_COLUMNS]:
        coded = labels[name].take(groups.starts).fill_null('""').dictionary_encode()
        spelled = [_spelled(json.loads(value)) for value in coded.dictionary.to_pylist()]
        words = np.strings.strip(_plain(spelled))[coded.indices.to_numpy()]
        sought = np.strings.add(np.strings.add(b" ", words), b" ")[groups.index]
        is_found = np.strings.find(endings, sought) >= 0
        columns[ANSWER + name.removeprefix(DATA)] = pa.array(is_found, mask=sought == b"  ")
        if is_named_as_gold(name.removeprefix(DATA)):
            is_inside = np.strings.find(endings, words[groups.index]) >= 0
            is_unknown = is_found | (sought == b"  ")
            columns[INSIDE + name.removeprefix(DATA)] = pa.array(is_inside, mask=is_unknown)
    return columns


def _spelled(value: object) -> bytes:
    return str(value).removesuffix(".0").encode(errors="replace")


def _plain(texts: list[bytes]) -> np.ndarray:
    """With spaces at both ends."""
    matrix = np.array(texts, "S").view(np.uint8).reshape(len(texts), -1)
    padded = _PLAIN.take(np.pad(matrix, ((0, 0), (1, 1))))
    return padded.view(f"S{padded.shape[1]}").ravel()
