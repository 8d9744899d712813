"""Diagnoses of a reward or an evaluation score that falls."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.changes import LAX, Change, decline, fall, located
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import NEW_DATA, Series
from reward_lens.record.schema import EVALUATION, REWARD

SMALLEST_FALL = 0.25  # of the scores' standard deviation
SMALLEST_SHARE = 0.05  # of the level that it falls from
COLLAPSED = 0.2  # what is left of that level
FEW_POINTS = 4  # evaluations are few, so their test gets this many times the rate


def reward_falls(run: Run, rate: float) -> Iterator[Diagnosis]:
    rewards, total = progress.oriented(run), progress.total(run)
    rate /= len(rewards) + 1
    found = [
        diagnosis
        for name, scores in rewards.items()
        for diagnosis in _falls(run, name, scores, rate)
        if not progress.follows_length(run, scores) or _fall(total, run.by_group(total), LAX)
    ]
    yield from found if found or len(rewards) < 2 else _falls(run, None, total, rate)


def evaluation_falls(run: Run, rate: float) -> Iterator[Diagnosis]:
    if not (names := run.scored_metrics):
        return
    training, found = progress.improvement(run), {}
    rate *= (FEW_POINTS if training else 1) / len(names)
    for name in names:
        series = run.metrics[name].finite()
        least = SMALLEST_SHARE * np.abs(series.values).max(initial=0)
        if (change := decline(series, rate, least)) and not _is_traded(run, name):
            found[name.removeprefix(EVALUATION)] = change
    if found:
        first, *others = sorted(found, key=lambda name: -found[name].strength)
        facts = {"metric": first, "others": others, "change": found[first], "training": training}
        yield Diagnosis.of(run, "evaluation_fall", first, *others, **facts).mild(not training)


def _is_traded(run: Run, metric: str) -> bool:
    """Whether it is the held-out score of a length reward."""
    rewards = progress.oriented(run).items()
    return any(f"/{n}/" in metric and progress.follows_length(run, s) for n, s in rewards)


def _falls(run: Run, name: str | None, scores: np.ndarray, rate: float) -> Iterator[Diagnosis]:
    series = run.by_group(scores)
    sign = -1 if name and progress.weight_of(run, name) < 0 else 1
    history = run.metrics.get(REWARD + name) if name and run.is_window else None
    rate /= 1 + bool(history)
    found = located(run, partial(_fall_among, run, scores, series), rate)
    if history and not found:  # a fall too slow to show within the window
        since = run.metrics[NEW_DATA].steps[-1] if NEW_DATA in run.metrics else -1
        alike = Series(history.steps, sign * history.values).where(history.steps > since)
        change = _fall(scores, alike, rate)
        found = {None: change} if change else {}
    for where, change in found.items():
        lowest = min(np.nanmin(scores), 0)
        is_collapse = change.after - lowest < COLLAPSED * (change.before - lowest)
        facts = {"change": change if sign > 0 else change.negated(), "collapsed": bool(is_collapse)}
        facts["entropy"] = progress.bought_entropy(run)
        diagnosis = Diagnosis.of(run, "reward_fall", *filter(None, [name]), reward=name, **facts)
        # Of a reward that is only logged, less may be better.
        is_logged = name is not None and not progress.weight_of(run, name)
        yield diagnosis.at(change.steps, where).mild(is_logged)


def _fall_among(
    run: Run, scores: np.ndarray, series: Series, members: np.ndarray, rate: float
) -> Change | None:
    """A fall that no change in the mix of sources accounts for."""
    if not (change := _fall(scores, series.where(members), rate)):
        return None
    for column in {source.column for source in run.sources}:
        within = series.values.copy()
        for source, own in run.sources.items():
            if source.column == column and len(known := series.where(own & members).finite()[1]):
                within[own] += np.nanmean(series.values[members]) - known.mean()
        least = (change.before - change.after) / 3
        if not fall(Series(series.steps, within).where(members), LAX, least):
            return None
    return change


def _fall(scores: np.ndarray, series: Series, rate: float) -> Change | None:
    change = fall(series, rate, SMALLEST_FALL * float(np.nanstd(scores)))
    lowest = min(np.nanmin(scores), 0)
    if change and change.before - change.after > SMALLEST_SHARE * (change.before - lowest):
        return change
    return None
