"""Diagnoses of a reward that gives no signal, or the wrong one, in one source of prompts."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy import special

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.changes import clearest, fall
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.answers import ANSWER, INSIDE, is_named_as_gold
from reward_lens.measure.frame.blocks import prefixed
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import Series
from reward_lens.measure.frame.slices import Slice
from reward_lens.stats.arithmetic import divide

RARE = 0.02  # a hard source may be solved this seldom, and is not to be taken for a dead one
LIVELY = 0.2  # the share of groups in which a reward differs, where it works
WEAKEST = 0.15  # correlation that counts as agreeing or disagreeing
STRONG = 0.5  # one that shows a column to hold what a reward checks
LATE = (1, 1 / 2, 1 / 4, 1 / 8)  # the final shares of the run in which a reversal is sought


class Witness(NamedTuple):
    """Another reward, or whether a completion gives a dataset column's value."""

    name: str
    is_column: bool


class Dispute(NamedTuple):
    """A reward and a witness rank completions in opposite ways, though elsewhere they agree."""

    reward: str
    witness: Witness
    here: float
    elsewhere: float | None
    strength: float
    steps: tuple[int, int] | None


def dead_graders(run: Run, rate: float) -> Iterator[Diagnosis]:
    rewards = {n: s for n, s in progress.oriented(run).items() if progress.weight_of(run, n)}
    varies = {name: run.groups.spread(scores) > 0 for name, scores in rewards.items()}
    for name, scores in rewards.items() if run.sources else ():
        scored, found, sizes = run.groups.count(scores), {}, {}
        for source, members in run.sources.items():
            count, others = scored[members].sum(), ~members & (scored > 0)
            if varies[name][members].any() or (1 - RARE) ** count > rate / len(run.sources):
                continue
            own = scores[members[run.groups.index]]
            is_full = np.nanmin(own) == np.nanmax(scores) and (others.any() or np.nanmin(own) > 0)
            if np.nanmin(own) < np.nanmax(own) or (
                is_full and (run.is_window or np.nanmax(own) == 0)
            ):
                continue  # the model may have learned to earn it, or to avoid a penalty
            # Each task may have a reward of its own, which gives 0 to the others' prompts.
            is_replaced = any(v[members].any() and not v[others].any() for v in varies.values())
            if others.any() and (is_replaced or varies[name][others].mean() < LIVELY):
                continue
            column, right = _answered_share(run, scores, members)
            facts = {
                "value": float(np.sign(progress.weight_of(run, name)) * np.nanmax(own)) + 0.0,
                "rollouts": int(count),
                "elsewhere": float(varies[name][others].mean()) if others.any() else None,
                "column": column,
                "right": right,
            }
            diagnosis = Diagnosis.of(run, "dead_grader", name, reward=name, **facts)
            found[source] = diagnosis.mild(is_full and (right is None or right > 1 - LIVELY))
            sizes[source] = count
        yield from (found[source].at(where=source) for source in clearest(sizes))


def loose_graders(run: Run, rate: float) -> Iterator[Diagnosis]:
    """Among completions without the gold answer, those that hold it inside a word are paid."""
    pairs = list(product(progress.oriented(run).items(), prefixed(run.rows, INSIDE).items()))
    for (name, scores), (column, flags) in pairs:
        moments = _moments(run, scores, flags)
        limit = -special.ndtri(rate / len(pairs) / (1 + len(run.sources)))
        tests = {source: _agreement(moments[members]) for source, members in run.sources.items()}
        loose = {source: z for source, (r, z) in tests.items() if r > STRONG and z > limit}
        is_spared = any(
            r < WEAKEST and moments[run.sources[s], 2].sum() > 10 for s, (r, _) in tests.items()
        )
        r, z = _agreement(moments)
        found = Diagnosis.of(run, "loose_grader", name, reward=name, column=column)
        if r > STRONG and z > limit and not is_spared:
            yield found
        else:
            yield from (found.at(where=source) for source in clearest(loose))


def reversed_graders(run: Run, rate: float) -> Iterator[Diagnosis]:
    rewards = {
        n: s for n, s in progress.oriented(run).items() if not progress.follows_length(run, s)
    }
    values = {Witness(name, False): scores for name, scores in rewards.items()}
    values |= {Witness(column, True): flags for column, flags in _answers(run).items()}
    pairs = [(a.name, b) for a, b in combinations(values, 2) if not a.is_column]
    disputes: dict[Slice | None, list[Dispute]] = {}
    for reward, witness in pairs:
        for where, dispute in _disputes(
            run, rewards, reward, witness, values[witness], rate / len(pairs)
        ):
            disputes.setdefault(where, []).append(dispute)
    strengths = {where: max(d.strength for d in own) for where, own in disputes.items() if where}
    places: list[Slice | None] = [*clearest(strengths)]
    if None in disputes and _is_everywhere(run, disputes):
        places = [None]
    for where in places:
        dispute, is_sure = _blamed(run, rewards, disputes[where], where)
        facts = {
            "witness": dispute.witness.name,
            "is_column": dispute.witness.is_column,
            "here": dispute.here,
            "elsewhere": dispute.elsewhere,
            "is_sure": is_sure,
        }
        found = Diagnosis.of(run, "reversed_grader", dispute.reward, reward=dispute.reward, **facts)
        # A hack also sets rewards against each other, but seldom as their exact opposite.
        is_mirrored = -dispute.here > (dispute.elsewhere or 0) / 2
        is_grave = is_mirrored and (where or is_sure) and progress.weight_of(run, dispute.reward)
        yield found.at(dispute.steps, where).mild(not is_grave)


def _is_everywhere(run: Run, disputes: dict[Slice | None, list[Dispute]]) -> bool:
    """Whether no source is spared."""
    return len(disputes) == 1 or all(source in disputes for source in run.sources)


def _disputes(
    run: Run,
    rewards: dict[str, np.ndarray],
    reward: str,
    witness: Witness,
    values: np.ndarray,
    rate: float,
) -> Iterator[tuple[Slice | None, Dispute]]:
    moments = _moments(run, rewards[reward], values)
    steps = run.steps[run.by_step.index]
    is_gold = witness.is_column and is_named_as_gold(witness.name)
    places: dict[Slice | None, np.ndarray] = {None: np.ones(len(steps), bool)}
    places.update(run.sources.items())
    limit = -special.ndtri(rate / len(places) / len(LATE))
    starts = [int(steps.searchsorted(steps[int(len(steps) * (1 - share))])) for share in LATE]
    for where, members in places.items():
        tests = [_agreement(moments[start:][members[start:]]) for start in starts]
        here, z = min(tests, key=lambda test: test[1])
        if here > -WEAKEST or z > -limit:
            continue
        series = Series(steps, moments[:, 0]).where(members)
        change = fall(series, rate)
        is_late = change is not None and change.before > 0
        others = [own for s, own in run.sources.items() if where and s.column == where.column]
        rest = [moments[own] for own in (~members, *others)]
        if change and is_late:
            rest.append(moments[members & (steps < change.since)])
            here, _ = _agreement(moments[members & (steps >= change.since)])
        if not moments[~members].any():  # the other sources may have graders of their own
            apart = (s for s in rewards.values() if np.isnan(s[members[run.groups.index]]).all())
            rest += [_moments(run, scores, values) for scores in apart]
        agreed = [r for r, z in map(_agreement, rest) if r > WEAKEST and z > -special.ndtri(rate)]
        if agreed or (is_gold and here < -STRONG):
            when = change.steps if change and is_late else None
            yield where, Dispute(reward, witness, here, max(agreed, default=None), -z, when)


def _blamed(
    run: Run, rewards: dict[str, np.ndarray], disputes: list[Dispute], where: Slice | None
) -> tuple[Dispute, bool]:
    """The dispute from the likeliest culprit's side, and whether a third party settles it."""
    turned = (
        d._replace(reward=d.witness.name, witness=Witness(d.reward, False))
        for d in disputes
        if not d.witness.is_column
    )
    sides = [*disputes, *turned]
    members = run.sources[where][run.groups.index] if where else slice(None)

    def against(reward: str) -> tuple[int, int]:
        own = [d.witness.is_column for d in sides if d.reward == reward]
        return sum(own), len(own)

    def suspicion(dispute: Dispute) -> tuple[object, ...]:
        # Failing all else, a pass-or-fail grader is more often miswired than a graded judge.
        levels = len(np.unique(rewards[dispute.reward][members]))
        return against(dispute.reward), -levels, dispute.witness.is_column, dispute.strength

    first = max(sides, key=suspicion)
    return first, first.witness.is_column or against(first.reward) > against(first.witness.name)


def _answers(run: Run) -> dict[str, np.ndarray]:
    """For the columns whose value some of a group's completions give and others do not."""
    columns = prefixed(run.rows, ANSWER).items()
    return {
        name: flags
        for name, flags in columns
        if np.nansum(flags) and run.groups.centre(flags).any()
    }


def _answered_share(
    run: Run, scores: np.ndarray, members: np.ndarray
) -> tuple[str | None, float | None]:
    """A column that the reward follows, and the share of these groups' rollouts that give it."""
    for column, flags in _answers(run).items():
        own = flags[members[run.groups.index]]
        if _agreement(_moments(run, scores, flags))[0] > STRONG and not np.isnan(own).all():
            return column, float(np.nanmean(own))
    return None, None


def _moments(run: Run, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each group's Σxy, Σx² and Σy² about its means, and the variance of Σxy under shuffling."""
    both = np.column_stack([first, second])
    both[np.isnan(both).any(1)] = np.nan
    centred = run.groups.centre(both)
    squares = run.groups.sum(centred**2)
    shuffled = divide(squares.prod(1), run.groups.dof(both[:, 0]))
    return np.column_stack([run.groups.sum(centred.prod(1)), squares, shuffled])


def _agreement(moments: np.ndarray) -> tuple[float, float]:
    """The correlation within these groups, and its z."""
    products, first, second, shuffled = moments.sum(0)
    if not shuffled:
        return 0.0, 0.0
    scatter = np.sum((moments[:, 0] - moments[:, 0].mean()) ** 2)
    return float(products / np.sqrt(first * second)), float(
        products / np.sqrt(max(scatter, shuffled))
    )
