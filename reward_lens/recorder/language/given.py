"""Check what a user's loop hands to `LanguageRecorder.add`, and turn it into columns."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from reward_lens.errors import InputError
from reward_lens.recorder.language.messages import is_chat


def listed(name: str, values: Any, count: int | None = None) -> list[Any]:
    """From a list, an array or a tensor."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise InputError(
            f"{name} is a {type(values).__name__}. Give one value for each completion."
        )
    values = list(values)
    if count is not None and len(values) != count:
        raise InputError(
            f"Got {len(values)} {name} for {count} completions. Give one for each completion, "
            "repeated within a group if need be."
        )
    return values


def words(name: str, values: Any, count: int | None = None) -> list[Any]:
    values = listed(name, values, count)
    if not all(isinstance(value, str) or is_chat(value) for value in values):
        raise InputError(f"Each of {name} must be text, or a list of messages that have a role.")
    return values


def numbers(name: str, values: Any, count: int) -> np.ndarray:
    """NaN for None."""
    values = listed(name, values, count)
    try:
        if not any(isinstance(value, str) for value in values):
            return np.array([math.nan if value is None else float(value) for value in values])
    except TypeError, ValueError, RuntimeError:
        pass
    raise InputError(f"Each of {name} must be one number, or None.")


def scores(rewards: Any, count: int) -> dict[str, np.ndarray]:
    if not (isinstance(rewards, Mapping) and rewards and all(type(n) is str for n in rewards)):
        raise InputError('rewards must map names to scores, such as {"judge": [0.5, 1.0]}.')
    return {name: numbers(f"scores of {name!r}", each, count) for name, each in rewards.items()}


def weights(given: Any, names: Iterable[str]) -> dict[str, float]:
    known = dict.fromkeys(names, 1.0)
    if given is None:
        return known
    if not isinstance(given, Mapping) or given.keys() - known:
        raise InputError(f"weights must map the rewards' names to numbers: {', '.join(known)}.")
    if not all(isinstance(weight, Real) and math.isfinite(weight) for weight in given.values()):
        raise InputError("Each of weights must be a finite number.")
    return known | {name: float(weight) for name, weight in given.items()}


def rows(data: Any, count: int) -> list[Mapping[str, Any]]:
    """From a dict of columns, or a dict for each completion."""
    if data is None:
        return [{}] * count
    if isinstance(data, Mapping):
        columns = {name: listed(f"values of {name!r}", each, count) for name, each in data.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    found = listed("rows of data", data, count)
    if not all(isinstance(row, Mapping) for row in found):
        raise InputError("data must be a dict of columns, or a dict for each completion.")
    return found


def token_ids(given: Any, count: int) -> list[list[int]]:
    found = [listed("token_ids", ids) for ids in listed("lists of token_ids", given, count)]
    every = (i for ids in found for i in ids)
    if not all(isinstance(i, int | np.integer) and abs(int(i)) < 2**31 for i in every):
        raise InputError("token_ids must hold a list of whole numbers for each completion.")
    return found
