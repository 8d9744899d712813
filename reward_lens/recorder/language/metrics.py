"""Rows of the metrics table, and the run's history of them for the live checks."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.measure.frame.blocks import floats
from reward_lens.measure.frame.series import NEW_DATA
from reward_lens.measure.frame.slices import labels
from reward_lens.record.rollout import reward_names
from reward_lens.record.schema import EVALUATION, KL_PENALTY, METRICS, REWARD, WEIGHT
from reward_lens.stats.groups import Groups

Row = dict[str, Any]

LONGEST_HISTORY = 4096  # values of each metric
SETTLED = 4  # batches of one source, which shuffled data seldom gives
_NO_SCORE = re.compile(
    r"(?<![a-z])(loss|errors?|err|perplexity|ppl|nll|[wc]er|mse|mae|kl|entropy|std|stderr|len|length"
    r"|tokens|time|runtime|seconds|latency|cost|toxicity|refusals?|truncated)(?![a-z])"
)


def row(step: int, name: str, value: float, is_score: bool = False) -> Row:
    return {"step": step, "name": name, "value": value, "is_score": is_score}


def given_rows(step: int, training: Mapping[str, Any], evaluation: Any) -> list[Row]:
    """Check what a user's loop logs. None is unknown, and is left out."""
    evaluation = {} if evaluation is None else evaluation
    if not (isinstance(evaluation, Mapping) and all(type(name) is str for name in evaluation)):
        raise InputError('evaluation must map names to numbers, such as {"accuracy": 0.4}.')
    scores = {EVALUATION + name for name in evaluation if not _NO_SCORE.search(name.lower())}
    values = {**training, **{EVALUATION + name: value for name, value in evaluation.items()}}
    return [
        row(step, name, _number(name, value), name in scores)
        for name, value in values.items()
        if value is not None
    ]


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except TypeError, ValueError, RuntimeError, OverflowError:
        pass
    raise InputError(f"{name} must be one number, or None.")


class History:
    """What a window of rollouts cannot show: the metrics and mean rewards of earlier steps."""

    def __init__(self) -> None:
        self._rows: dict[str, deque[Row]] = defaultdict(lambda: deque(maxlen=LONGEST_HISTORY))
        self._streaks: dict[tuple[str, str], int] = {}

    def add(self, rows: Iterable[Row]) -> None:
        for each in rows:
            self._rows[each["name"]].append(each)

    def add_update(self, update: Row) -> None:
        if update.get("grad_norm") is not None and not update.get("skipped"):
            self.add([row(update["step"], "grad_norm", update["grad_norm"])])

    def add_rollouts(self, rollouts: pa.RecordBatch) -> None:
        step, total, rows = rollouts["step"][0].as_py(), 0.0, []
        for name in reward_names(rollouts.schema):
            scores = floats(rollouts[REWARD + name])
            if name != KL_PENALTY and len(scores := scores[np.isfinite(scores)]):
                rows.append(row(step, REWARD + name, scores.mean()))
                total += (rollouts[WEIGHT + name][0].as_py() or 0) * scores.sum()
        if self._leaves_a_source(rollouts):
            rows.append(row(step, NEW_DATA, 1))
        self.add([*rows, row(step, "reward", total / rollouts.num_rows)])

    def table(self) -> pa.Table:
        """For `Frame.metrics`."""
        return pa.Table.from_pylist(list(chain.from_iterable(self._rows.values())), METRICS)

    def _leaves_a_source(self, rollouts: pa.RecordBatch) -> bool:
        """Whether a dataset value that whole batches had shared has now changed."""
        columns = labels(pa.chunked_array([rollouts["data"]]), Groups(np.zeros(len(rollouts))))
        shared = [
            (name, values[0].as_py()) for name, values in columns.items() if values[0].is_valid
        ]
        before, self._streaks = (
            self._streaks,
            {key: self._streaks.get(key, 0) + 1 for key in shared},
        )
        return any(count >= SETTLED and key not in shared for key, count in before.items())
