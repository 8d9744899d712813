"""Find the logged batches that an evaluation wrote, which TRL and ms-swift do not mark."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np

Prompts = Sequence[Hashable]


def stated(file: Path) -> set[int]:
    """The steps at which the trainer that wrote this file is known to have evaluated last.

    Training is never logged at step 0. TRL's saved state in the run's folder has the rest.
    """
    if not file.name.startswith("completions"):
        return set()
    if file.suffix != ".parquet":
        return {0}
    run = file.absolute().parent.parent
    states = [*run.glob("trainer_state.json"), *run.glob("checkpoint-*/trainer_state.json")]
    with suppress(OSError, ValueError, LookupError, TypeError):
        newest = max(states, key=lambda file: file.stat().st_mtime)
        history = json.loads(newest.read_bytes())["log_history"]
        return {0} | {log["step"] for log in history if any(k.startswith("eval_") for k in log)}
    return {0}


def among(steps: np.ndarray, batches: Sequence[Prompts], known: set[int]) -> np.ndarray:
    """Which batches end in an evaluation.

    An evaluation is added to the end of a log of fixed length, so each one leaves the same last
    prompts there, and those are in no training batch.
    """
    is_second = np.diff(steps, prepend=-1) == 0
    found = is_second | np.isin(steps, list(known))
    endings = [_ending(prompts) for prompts in batches]
    alike = defaultdict(list)
    for batch, ending in enumerate(endings):
        alike[ending].append(batch)
    appearances = Counter(prompt for prompts in batches for prompt in set(prompts))
    sizes = [math.gcd(*(len(list(run)) for _, run in groupby(prompts))) for prompts in batches]
    ((usual_size, _),) = Counter(sizes).most_common(1)
    for ending, members in alike.items():
        if len(members) == len(batches) or appearances[ending[-1]] > len(members):
            continue
        is_resized = 2 * len(members) < len(batches) and sizes[members[0]] % usual_size
        if found[members].any() or is_resized or _recurs_alone(members, steps, endings):
            found[members] = True
    return found


def _ending(prompts: Prompts) -> tuple[Hashable, ...]:
    return tuple(prompt for prompt, _ in groupby(prompts))[-2:]


def _recurs_alone(members: list[int], steps: np.ndarray, endings: Sequence[Prompts]) -> bool:
    """Whether they come at every multiple of a period, and the other batches do not recur so."""
    if len(members) * len(endings[members[0]]) < 4 or not (period := int(steps[members[0]])):
        return False
    due = set(np.flatnonzero(steps % period == 0).tolist())
    if len(due) < 2 or due | {len(steps) - 1} != {*members, len(steps) - 1}:
        return False
    others = {int(steps[b]): endings[b] for b in range(len(steps)) if b not in members}
    return any(others.get(step + period, ending) != ending for step, ending in others.items())
