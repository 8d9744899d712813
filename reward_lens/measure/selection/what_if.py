"""Selection under other rewards, on the rollouts that were recorded."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

from reward_lens.errors import InputError
from reward_lens.measure.frame.run import UNATTRIBUTED, Run
from reward_lens.measure.selection.differential import Selection, select
from reward_lens.record.schema import REWARD
from reward_lens.stats.arithmetic import rms
from reward_lens.wording.notes import say

MOST_UNATTRIBUTED = 0.01


def select_under(
    run: Run, weights: Mapping[str, float] | None, added: Mapping[str, np.ndarray]
) -> Selection:
    """`added` holds each new reward's scores."""
    if not isinstance(weights, Mapping | None):
        raise InputError(
            f"weights must map names to numbers. The names are: {', '.join(run.rewards)}."
        )
    notes = [say("no_forecast"), *run.notes]
    if np.isnan(run.weights).all(0).any() or not run.rewards:
        notes.insert(1, say("guessed_scaling"))
    elif rms(run.parts.get(UNATTRIBUTED, np.zeros(1))) > MOST_UNATTRIBUTED * rms(run.advantage):
        raise InputError(
            "The recorded rewards do not reproduce this run's advantages, as with clipped rewards "
            "or a trainer's own advantage formula, so other rewards cannot be previewed."
        )
    scores = dict(zip(run.rewards, run.scores.T, strict=True)) | dict(added)
    weighted = dict.fromkeys(added, np.ones(len(run.advantage)))
    weighted |= dict(zip(run.rewards, run.weights.T, strict=True))
    for name, weight in (weights or {}).items():
        if name not in scores:
            raise InputError(f"There is no reward {name!r}. The rewards are: {', '.join(scores)}.")
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise InputError(f"The weight of {name!r} is {weight!r}. Give a finite number.")
        weighted[name] = np.full(len(run.advantage), float(weight))
    if unknown := [name for name in scores if np.isnan(weighted[name]).all()]:
        raise InputError(
            f"The record has no weight for {', '.join(unknown)}. Give each in weights=."
        )
    if not scores:
        raise InputError("The record has no reward scores. Give a reward function in rewards=.")

    parts = run.split(
        np.column_stack(list(scores.values())), np.column_stack([weighted[n] for n in scores])
    )
    columns = dict(zip(run.names, run.values.T, strict=True))
    run = run.with_features(columns | {REWARD + name: values for name, values in added.items()})
    by_name = dict(zip(scores, parts.T, strict=True))
    return select(run, parts.sum(1), by_name, notes=notes)
