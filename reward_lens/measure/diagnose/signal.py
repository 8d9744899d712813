"""Faults in the training signal, each with its evidence and the setting to change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, combinations
from typing import Any

import numpy as np

from reward_lens.measure.frame.run import Run
from reward_lens.result import Result, bullets
from reward_lens.stats.estimates import ratio_of_sums
from reward_lens.wording.diagnoses import Told, tell

CONFLICT_RATE = 0.005
WEAKEST_CONFLICT = 0.1
MOSTLY = 0.5
OFTEN = 0.05
RESIDUE = 1e-5


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """A fault in the training signal.

    Attributes:
        kind: The check that raised it.
        subject: The rewards or the feature that it is about.
        facts: The numbers behind its evidence.
        trainer: Whose options its remedy may name.
        steps: The first and last of its stretch, if the run has several.
    """

    kind: str
    subject: tuple[str, ...]
    facts: Mapping[str, Any]
    trainer: str | None
    steps: tuple[int, int] | None = None

    _sentences = ("headline", "evidence", "remedy")

    @classmethod
    def of(cls, run: Run, kind: str, *subject: str, **facts: Any) -> Diagnosis:
        return cls(kind, subject, facts, run.settings.trainer)

    @property
    def told(self) -> Told:
        return tell(self.kind, self.facts, self.trainer, self.steps)

    @property
    def headline(self) -> str:
        return self.told.headline

    @property
    def evidence(self) -> str:
        return self.told.evidence

    @property
    def remedy(self) -> str:
        return self.told.remedy

    def __str__(self) -> str:
        return bullets([" ".join(self.told)])


def signal_faults(run: Run, rate: float = CONFLICT_RATE) -> Iterator[Diagnosis]:
    """The checks that need only rollouts and updates, so that they can also run live."""
    for stretch, own in reversed(run.by_stretch):
        steps = None if own is run else (stretch.start, stretch.stop)
        found = chain(
            _conflicts(own, rate / len(run.stretches)), *(check(own) for check in _CHECKS)
        )
        yield from (replace(diagnosis, steps=steps) for diagnosis in found)


def _conflicts(run: Run, rate: float) -> Iterator[Diagnosis]:
    # Scores are compared, not parts: dividing by a group's spread makes even independent rewards'
    # parts oppose each other.
    scores = run.scores * np.where(run.weights < 0, -1, 1)
    # A reward that is only logged pulls on nothing.
    pairs = list(combinations(np.flatnonzero(run.weights.any(0)).tolist(), 2))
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


def _truncation(run: Run) -> Iterator[Diagnosis]:
    if "truncated" in run.names and (share := np.nanmean(run.column("truncated"))) > MOSTLY:
        facts = {"cap": run.settings.length_cap, "masked": run.settings.masks_truncated}
        yield Diagnosis.of(run, "truncation", share=share, rollouts=len(run.advantage), **facts)


def _tied_groups(run: Run) -> Iterator[Diagnosis]:
    tied = run.tied[(run.groups.sizes > 1) & ~run.groups.any(run.broken)]
    if len(tied) and tied.mean() > MOSTLY:
        totals = np.nansum(run.weights * run.scores, axis=1)
        facts = {"lowest": totals.min(), "highest": totals.max()}
        yield Diagnosis.of(run, "tied_groups", share=tied.mean(), groups=len(tied), **facts)
    residue = np.abs(run.advantage) * run.tied[run.groups.index]
    if residue.max() > RESIDUE:
        groups = int(run.groups.any(residue > RESIDUE).sum())
        yield Diagnosis.of(run, "rounding_advantage", groups=groups, largest=residue.max())


def _infinite_rewards(run: Run) -> Iterator[Diagnosis]:
    if (share := run.groups.any(run.broken).mean()) > OFTEN:
        names = run.infinite_rewards
        yield Diagnosis.of(run, "infinite_reward", *names, rewards=names, share=share)


def _idle_rewards(run: Run) -> Iterator[Diagnosis]:
    if run.broken.all():
        return
    for name, scores, weights in zip(run.rewards, run.scores.T, run.weights.T, strict=True):
        missing = np.isnan(scores)
        if missing.all() and np.isnan(weights).all():  # it belongs to another stretch
            continue
        # A whole group without a score is how one task opts out of another task's reward.
        patchy = run.groups.any(missing) & run.groups.any(~missing)
        if missing.all() or patchy.mean() > OFTEN:
            yield Diagnosis.of(run, "missing_reward", name, reward=name, share=missing.mean())
        elif weights.any() and not patchy.any() and not run.groups.centre(scores).any():
            yield Diagnosis.of(run, "inert_reward", name, reward=name)


def _rounded_updates(run: Run) -> Iterator[Diagnosis]:
    updates, dtype = run.updates, run.settings.short_weights
    shares = updates.column("changed_share")[updates.had_gradient & (updates.learning_rate > 0)]
    shares = shares[~np.isnan(shares)]
    if dtype and len(shares) and np.median(shares) < MOSTLY:
        yield Diagnosis.of(run, "rounded_updates", dtype=dtype, share=np.median(shares))


_CHECKS = (_truncation, _tied_groups, _infinite_rewards, _idle_rewards, _rounded_updates)
