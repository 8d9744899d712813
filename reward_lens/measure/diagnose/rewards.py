"""Diagnoses of rewards that conflict, give no score, or never tell completions apart."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.changes import exceeds
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.run import Run
from reward_lens.record.schema import KL_PENALTY, REWARD
from reward_lens.stats.estimates import ratio_of_sums

WEAKEST_CONFLICT = 0.1
OFTEN = 0.05
LATELY = 30  # groups


def conflicts(run: Run, rate: float) -> Iterator[Diagnosis]:
    # Scores are compared, not parts: dividing by a group's spread makes even independent rewards'
    # parts oppose each other.
    signs: np.ndarray = np.where(run.weights < 0, -1, 1)
    scores = run.scores * signs
    # A reward that is only logged pulls on nothing, and a KL penalty is meant to pull back.
    pulls = run.weights.any(0) & np.array([name != KL_PENALTY for name in run.rewards], bool)
    pairs = list(combinations(np.flatnonzero(pulls).tolist(), 2))
    for pair in pairs:
        both = np.where(np.isnan(scores[:, pair]).any(1, keepdims=True), np.nan, scores[:, pair])
        centred, dof = run.groups.centre(both), run.groups.dof(both[:, 0])
        products, sizes = run.groups.sum(centred.prod(1)), np.linalg.norm(centred, axis=0)
        if not sizes.all():
            continue
        correlation = products.sum() / sizes.prod()
        # The variance under shuffling guards against rare rewards that have yet to coincide.
        shuffled = np.sum(run.groups.sum(centred**2).prod(1) / np.maximum(dof, 1))
        covariance = ratio_of_sums(products, dof, least_variance=shuffled)
        if correlation > -WEAKEST_CONFLICT or not covariance.excludes_zero(rate / len(pairs)):
            continue
        net = [ratio_of_sums(run.groups.sum(run.advantage * c), dof) for c in centred.T]
        order = np.argsort(
            [-estimate.value / size for estimate, size in zip(net, sizes, strict=True)]
        )
        winner, loser = (run.rewards[pair[i]] for i in order)
        facts = {"correlation": float(correlation), "won": net[order[0]], "lost": net[order[1]]}
        yield Diagnosis.of(run, "conflict", winner, loser, winner=winner, loser=loser, **facts)


def infinite_rewards(run: Run, rate: float) -> Iterator[Diagnosis]:
    if _is_often(broken := run.groups.any(run.broken), rate):
        names = run.infinite_rewards
        yield Diagnosis.of(run, "infinite_reward", *names, rewards=names, share=broken.mean())


def idle_rewards(run: Run, rate: float) -> Iterator[Diagnosis]:
    if run.broken.all() or run.groups.sizes.max() < 2:
        return
    for name, scores, weights in zip(run.rewards, run.scores.T, run.weights.T, strict=True):
        missing = np.isnan(scores)
        if missing.all() and np.isnan(weights).all():  # it belongs to another stretch
            continue
        # A whole group without a score is how one task opts out of another task's reward.
        patchy = run.groups.any(missing) & run.groups.any(~missing)
        history = run.metrics.get(REWARD + name)
        if _is_often(patchy, rate) or (missing.all() and not history and _is_enough(missing, rate)):
            yield Diagnosis.of(run, "missing_reward", name, reward=name, share=missing.mean())
        elif weights.any() and not patchy.any() and not run.groups.centre(scores).any():
            # A window cannot tell a reward that never differed from one that has been mastered.
            was_so = not run.is_window or (history and np.ptp(history.values) < 1e-9)
            if was_so and name != KL_PENALTY and _is_enough(~missing, rate):
                yield _inert(run, name, scores[~missing])


def stopped_rewards(run: Run, rate: float) -> Iterator[Diagnosis]:
    """A reward that told completions apart, and from one step on gives one score or none."""
    steps = run.steps[run.by_step.index]
    for name, scores in progress.oriented(run).items():
        varies = run.groups.spread(scores) > 0
        if not (varies.any() and progress.weight_of(run, name)):
            continue
        is_after = steps > steps[varies][-1]
        lively = varies[~is_after][-LATELY:]
        chance = (1 - min(lively.mean(), 0.6)) ** np.sum(is_after & (run.groups.sizes > 1))
        late = scores[is_after[run.groups.index]]
        values = np.unique(late[~np.isnan(late)])
        if (
            lively.mean() > 0.5
            and chance < rate / len(run.rewards) / len(run.steps)
            and len(values) < 2
            and np.nanmax(scores) not in values  # as when it has been mastered
            and np.nanmean(run.diversity[is_after]) > 0.5
            # A source that only comes later may have a grader of its own.
            and not any(own[is_after].any() > own[~is_after].any() for own in run.sources.values())
        ):
            value = (
                float(np.sign(progress.weight_of(run, name)) * values[0]) + 0.0
                if len(values)
                else None
            )
            found = Diagnosis.of(
                run, "stopped_reward", name, reward=name, value=value, rollouts=len(late)
            )
            yield found.at((int(steps[is_after][0]), int(steps[-1])))


def _inert(run: Run, name: str, scores: np.ndarray) -> Diagnosis:
    value = None if np.ptp(scores) else float(scores[0])
    found = Diagnosis.of(run, "inert_reward", name, reward=name, value=value, rollouts=len(scores))
    return found.mild(bool(value))


def _is_often(flags: np.ndarray, rate: float) -> bool:
    return flags.mean() > OFTEN and exceeds(flags, OFTEN / 5, rate)


def _is_enough(rollouts: np.ndarray, rate: float) -> bool:
    """Whether so many would have shown an exception that is not rare."""
    return bool((1 - OFTEN) ** rollouts.sum() < rate)
