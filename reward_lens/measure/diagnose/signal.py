"""Faults in the training signal, each with its evidence and the setting to change."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from reward_lens.measure.frame.run import Run
from reward_lens.stats.estimates import ratio_of_sums
from reward_lens.result import Result, bullets

CONFLICT_RATE = 0.005
WEAKEST_CONFLICT = 0.1
MOSTLY = 0.5
OFTEN = 0.05
RESIDUE = 1e-5


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """`kind` names the check, and `subject` the rewards or feature that it is about."""

    kind: str
    subject: tuple[str, ...]
    headline: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return bullets([f"{self.headline} {self.evidence} {self.remedy}"])


def signal_faults(run: Run, rate: float = CONFLICT_RATE) -> Iterator[Diagnosis]:
    """The checks that need only rollouts and updates, so that they can also run live."""
    yield from _conflicts(run, rate)
    yield from _truncation(run)
    yield from _tied_groups(run)
    yield from _idle_rewards(run)
    yield from _rounded_updates(run)


def _conflicts(run: Run, rate: float) -> Iterator[Diagnosis]:
    # Scores are compared, not parts: dividing by a group's spread makes even independent rewards'
    # parts oppose each other.
    scores = run.scores * np.where(run.weights < 0, -1, 1)
    pairs = list(combinations(range(len(run.rewards)), 2))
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
        against = net[order[1]].value < 0 and net[order[1]].excludes_zero()
        yield Diagnosis(
            "conflict",
            (winner, loser),
            f"{loser} is being selected against, and {winner} is the source."
            if against and net[order[0]].value > 0
            else f"The rewards {winner} and {loser} pull against each other.",
            f"Within a group they correlate at {correlation:+.2f}. Net selection is "
            f"{net[order[0]]} on {winner} and {net[order[1]]} on {loser}.",
            f"If {loser} matters more, lower {winner} in reward_weights, or pay it only when "
            f"{loser} is earned. measure.what_if previews either.",
        )


def _truncation(run: Run) -> Iterator[Diagnosis]:
    if "truncated" in run.names and (share := np.nanmean(run.column("truncated"))) > MOSTLY:
        limit = run.config.get("max_completion_length")
        masked = run.config.get("mask_truncated_completions")
        yield Diagnosis(
            "truncation",
            (),
            "Most completions hit the length cap.",
            f"{share:.0%} of {len(run.advantage):,} were cut off, so "
            + ("the loss ignores them." if masked else "the rewards score unfinished text."),
            f"Raise max_completion_length{f' from {limit}' if limit else ''}, or ask for shorter "
            "answers.",
        )


def _tied_groups(run: Run) -> Iterator[Diagnosis]:
    tied = run.tied[run.groups.sizes > 1]
    if len(tied) and tied.mean() > MOSTLY:
        totals = np.nansum(run.weights * run.scores, axis=1)
        spread = (
            f" Rewards range from {totals.min():.3g} to {totals.max():.3g}, but only differences "
            "within a group are a signal."
        )
        yield Diagnosis(
            "tied_groups",
            (),
            "Most groups are tied, so they teach nothing.",
            f"In {tied.mean():.0%} of {len(tied):,} groups every completion got the same reward."
            + spread * bool(np.ptp(totals)),
            "Drop prompts that are always or never solved, give partial credit, or raise "
            "num_generations or temperature.",
        )
    residue = np.abs(run.advantage) * run.tied[run.groups.index]
    if residue.max() > RESIDUE:
        yield Diagnosis(
            "rounding_advantage",
            (),
            "Rounding error is being amplified into an advantage.",
            f"{run.groups.any(residue > RESIDUE).sum():,} group(s) are tied up to float32 "
            f"rounding, yet got advantages of up to {residue.max():.2g}.",
            'Round the rewards, or set scale_rewards="none".',
        )


def _idle_rewards(run: Run) -> Iterator[Diagnosis]:
    for name, scores, weights in zip(run.rewards, run.scores.T, run.weights.T, strict=True):
        missing = np.isnan(scores)
        # A whole group without a score is how one task opts out of another task's reward.
        patchy = run.groups.any(missing) & run.groups.any(~missing)
        if missing.all() or patchy.mean() > OFTEN:
            yield Diagnosis(
                "missing_reward",
                (name,),
                f"The reward {name} {'never gave a' if missing.all() else 'often gives no'} score.",
                f"It was None or not finite for {missing.mean():.0%} of rollouts. Such a rollout "
                "gets nothing from it, and no advantage at all if no other reward scores it.",
                f"Make {name} return a number for every completion that it is meant to judge.",
            )
        elif weights.any() and not patchy.any() and not run.groups.centre(scores).any():
            yield Diagnosis(
                "inert_reward",
                (name,),
                f"The reward {name} is inert.",
                "It never differed within a group, so its share of the advantage is exactly 0.",
                f"Check that {name} can tell completions apart, or remove it from reward_funcs.",
            )


def _rounded_updates(run: Run) -> Iterator[Diagnosis]:
    updates = run.updates
    shares = updates.column("changed_share")[updates.had_gradient & (updates.learning_rate > 0)]
    shares = shares[~np.isnan(shares)]
    low = sorted({"bfloat16", "float16"} & set(run.config.get("weight_types", ())))
    if low and len(shares) and np.median(shares) < MOSTLY:
        yield Diagnosis(
            "rounded_updates",
            (),
            f"Most of each update is lost to {low[0]} rounding.",
            f"A typical update changed {np.median(shares):.2%} of the trainable weights. For the "
            "rest the step was smaller than the gap to the next number.",
            "Load the model with dtype=torch.float32 and keep bf16=True, or raise learning_rate.",
        )
