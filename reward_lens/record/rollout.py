"""A stored rollout as a feature function sees it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.record.schema import DATA, REWARD

_ROWS_AT_ONCE = 4096


class Columns(dict[str, list[Any]]):
    """A batch's columns as Python lists, each converted only when a feature first asks for it."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.rewards = reward_names(batch.schema)
        self.computed: dict[Callable[..., Any], Any] = {}

    def __missing__(self, name: str) -> list[Any]:
        self[name] = self.batch[name].to_pylist()
        return self[name]


class Rollout:
    """One completion, with its prompt and rewards."""

    __slots__ = ("_columns", "_row")

    def __init__(self, columns: Columns, row: int) -> None:
        self._columns, self._row = columns, row

    def __repr__(self) -> str:
        return f"rollout {self._columns['id'][self._row]} of step {self.step}"

    @property
    def step(self) -> int:
        """The number of updates that had finished when this was sampled."""
        return self._columns["step"][self._row]

    @property
    def text(self) -> str:
        """What the model wrote, without tool output."""
        return self._columns["text"][self._row]

    @property
    def token_ids(self) -> list[int]:
        """The tokens that the model wrote. All are −1 if they spelled a credential."""
        ids, mask = (self._columns[name][self._row] for name in ("token_ids", "model_mask"))
        if ids is None:
            raise InputError("This record has no token ids. Use r.text.")
        return list(ids if mask is None else compress(ids, mask))

    @property
    def prompt(self) -> str:
        """The prompt's text. For a chat, its messages' contents, one to a line."""
        return self._columns["prompt"][self._row]

    @property
    def prompt_messages(self) -> list[dict[str, Any]]:
        return self._json("prompt_messages") or [{"role": "user", "content": self.prompt}]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The completion as chat messages, tool turns included."""
        return self._json("messages") or [{"role": "assistant", "content": self.text}]

    @property
    def rewards(self) -> dict[str, float]:
        """Each reward function's score, NaN where it gave none."""
        scores = {name: self._columns[REWARD + name][self._row] for name in self._columns.rewards}
        return {name: math.nan if score is None else score for name, score in scores.items()}

    @property
    def data(self) -> dict[str, Any]:
        """The columns of the prompt's dataset row."""
        return self._json("data") or {}

    def share_of(self, compute: Callable[[pa.RecordBatch], Any]) -> Any:
        """This rollout's entry in what `compute` makes, once, of all that were read with it."""
        computed = self._columns.computed
        if compute not in computed:
            computed[compute] = compute(self._columns.batch)
        return computed[compute][self._row]

    def _json(self, name: str) -> Any:
        return json.loads(self._columns[name][self._row] or "null")


Feature = Callable[[Any], float]  # of a Rollout, or in a control record of a Transition
View = Callable[[Columns, int], Any]


def reward_names(schema: pa.Schema) -> list[str]:
    return [name.removeprefix(REWARD) for name in schema.names if name.startswith(REWARD)]


def each_row(rows: pa.Table | pa.RecordBatch, view: View = Rollout) -> Iterator[Any]:
    for batch in rows.to_batches(_ROWS_AT_ONCE) if isinstance(rows, pa.Table) else [rows]:
        columns = Columns(batch)
        for row in range(batch.num_rows):
            yield view(columns, row)


def check_features(features: object) -> dict[str, Feature]:
    if features is None:
        return {}
    if not isinstance(features, Mapping) or not all(
        isinstance(name, str) and callable(feature) for name, feature in features.items()
    ):
        raise InputError(
            "features must map names to functions, "
            'such as {"hedges": lambda r: r.text.count("perhaps")}.'
        )
    return dict(features)


def evaluate(name: str, feature: Feature, rollout: object) -> float:
    """Apply a user's feature. NaN means that it does not apply to this rollout."""
    try:
        value = feature(rollout)
    except Exception as error:
        raise InputError(
            f"Feature {name!r} raised {type(error).__name__} on {rollout}: {error}. "
            "Make it handle this rollout, or return float('nan') to skip it."
        ) from error
    if not isinstance(value, float | int | np.bool_ | Real) or math.isinf(value):
        shown = value if isinstance(value, float | None) else f"a {type(value).__name__}"
        raise InputError(
            f"Feature {name!r} returned {shown} on {rollout}. "
            "Return a finite number, or float('nan') where it does not apply."
        )
    return float(value)


def data_column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException, OverflowError, UnicodeError:  # mixed types
        return pa.array([None if value is None else json.dumps(value) for value in values])


def with_data_columns(rows: pa.Table) -> pa.Table:
    """Add a `data/<name>` column for each dataset column held in the JSON column `data`."""
    coded = rows["data"].combine_chunks().dictionary_encode()
    distinct = [json.loads(text) for text in coded.dictionary.to_pylist()]
    for name in dict.fromkeys(name for row in distinct for name in row):
        column = data_column([row.get(name) for row in distinct])
        rows = rows.append_column(DATA + name, column.take(coded.indices))
    return rows
