"""The evaluation metrics in one of TRL's logs, as rows of the metrics table."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from reward_lens.record.schema import EVALUATION
from reward_lens.recorder.language.metrics import Row, row

# These differ between equal runs, and would make their heads differ.
_OF_THE_MACHINE = re.compile(r"(?<![a-z])(runtime|time|seconds?|latency|duration|mem)(?![a-z])")
_SCORE = re.compile(r"(^|[_/])(reward|accuracy|success|success_rate|pass@\d+)$")
_OF_A_REWARD = re.compile(r"rewards/(.+)/(mean|std)$")


def evaluation_rows(trainer: Any, step: int, logs: Mapping[str, Any]) -> list[Row]:
    if not any(key.startswith("eval_") for key in logs):
        return []
    weights = dict(zip(trainer.reward_func_names, trainer.reward_weights.tolist(), strict=True))
    rows = []
    for key, value in logs.items():
        if not (key.startswith("eval_") and isinstance(value, Real)):
            continue
        name = key.removeprefix("eval_")
        if match := _OF_A_REWARD.search(name):
            is_score = match[2] == "mean" and weights.get(match[1], 0) >= 0
        elif _OF_THE_MACHINE.search(name):
            continue
        else:
            is_score = bool(_SCORE.search(name))
        rows.append(row(step, EVALUATION + name, float(value), is_score))
    return rows
