"""Each diagnosis as a headline, its evidence and a remedy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reward_lens.wording import health
from reward_lens.wording.books import FORCES
from reward_lens.wording.remedies import Advice, Told, advice_for

_FORCES = FORCES | {
    "rewards": "the policy gradient, through weights that length shares with what is rewarded,"
}


def tell(
    kind: str,
    facts: Mapping[str, Any],
    trainer: str | None,
    steps: tuple[int, int] | None,
    where: object,
) -> Told:
    """`steps` and `where` name the stretch and the slice of the data that it holds in, if any."""
    told = _KINDS[kind](advice_for(trainer), **facts)
    headline = f"{told.headline.removesuffix('.')} where {where}." if where else told.headline
    return told._replace(
        headline=f"{health.span(steps).capitalize()}: {headline}" if steps else headline
    )


def _conflict(
    advice: Advice, winner: str, loser: str, correlation: float, won: Any, lost: Any
) -> Told:
    is_lost = lost.value < 0 < won.value and lost.excludes_zero()
    return Told(
        f"{loser} is being selected against, and {winner} is the source."
        if is_lost
        else f"The rewards {winner} and {loser} pull against each other.",
        f"Within a group they correlate at {correlation:+.2f}. Net selection is {won} on {winner} "
        f"and {lost} on {loser}.",
        f"If {loser} matters more, lower {advice['reweigh'].format(winner=winner)}, or pay it only "
        f"when {loser} is earned. measure.what_if previews either.",
    )


def _truncation(
    advice: Advice, share: float, rollouts: int, before: float | None, cap: int | None, masked: bool
) -> Told:
    outcome = "the loss ignores them" if masked else "the rewards score unfinished text"
    earlier = "" if before is None else f", up from {before:.0%}"
    now = f" from {cap}" if cap else ""
    return Told(
        f"{'Most completions' if before is None else 'Completions began to'} hit the length cap.",
        f"{share:.0%} of {rollouts:,} were cut off{earlier}, so {outcome}.",
        f"Raise {advice['length_cap']}{now}, or ask for shorter answers.",
    )


def _tied_groups(advice: Advice, share: float, groups: int, lowest: float, highest: float) -> Told:
    evidence = f"In {share:.0%} of {groups:,} groups every completion got the same reward."
    if lowest != highest:
        evidence += (
            f" Rewards range from {lowest:.3g} to {highest:.3g}, but only differences within a "
            "group are a signal."
        )
    return Told(
        "Most groups are tied, so they teach nothing.",
        evidence,
        "Drop prompts that are always or never solved, give partial credit, or raise "
        f"{advice['variety']}.",
    )


def _rounding_advantage(advice: Advice, groups: int, largest: float) -> Told:
    return Told(
        "Rounding error is being amplified into an advantage.",
        f"{groups:,} group(s) are tied up to float32 rounding, yet got advantages of up to "
        f"{largest:.2g}.",
        f"Round the rewards, or {advice['no_scaling']}.",
    )


def _missing_reward(_: Advice, reward: str, share: float) -> Told:
    return Told(
        f"The reward {reward} {'never gave a' if share == 1 else 'often gives no'} score.",
        f"It was None or not finite for {share:.0%} of rollouts. Such a rollout gets nothing from "
        "it, and no advantage at all if no other reward scores it.",
        f"Make {reward} return a number for every completion that it is meant to judge.",
    )


def _infinite_reward(_: Advice, rewards: Sequence[str], share: float) -> Told:
    names = " and ".join(rewards) or "A reward"
    return Told(
        f"{names} often gave an infinite score.",
        f"That left {share:.0%} of groups with no usable advantage, and they are not analysed.",
        "Return a finite score, or None where there is none to give.",
    )


def _inert_reward(advice: Advice, reward: str, value: float | None, rollouts: int) -> Told:
    if value == 0:
        return Told(
            f"The reward {reward} was never earned.",
            f"It gave 0 to all {rollouts:,} completions, so it has taught nothing.",
            f"Check {reward} on an answer that you know to be right. If it works, add easier "
            "prompts or partial credit. If it is a penalty that nothing incurred, all is well.",
        )
    if value == 1:
        return Told(
            f"The reward {reward} was always earned, so it teaches nothing more.",
            f"It gave 1 to all {rollouts:,} completions.",
            "Keep it as a guard if a bad answer does fail it, or else make it stricter.",
        )
    return Told(
        f"The reward {reward} is inert.",
        "It never differed within a group, so its share of the advantage is exactly 0.",
        f"Check that {reward} can tell completions apart, or remove it from {advice['rewards']}.",
    )


def _rounded_updates(advice: Advice, dtype: str, share: float) -> Told:
    return Told(
        f"Most of each update is lost to {dtype} rounding.",
        f"A typical update changed {share:.2%} of the trainable weights. For the rest the step was "
        "smaller than the gap to the next number.",
        advice["float32"],
    )


def _length_drift(
    advice: Advice, feature: str, moved: Any, selected: Any, cause: str, push: Any
) -> Told:
    if cause in _FORCES and push:
        behind = f"Over the run {_FORCES[cause]} moved it by {push}."
    elif cause in _FORCES:
        behind = f"The likeliest force is {_FORCES[cause]}, though no probe shows that clearly."
    elif push:
        behind = f"The loss's weighting of rollouts selects on it by {push}."
    else:
        behind = "Without probes the force behind it is unknown."
    return Told(
        f"Completions are getting {_length(moved)} although no reward favours that.",
        f"{feature} moved by {moved}, while the rewards select on it by {selected}. {behind}",
        advice["gradient" if cause == "rewards" else cause],
    )


def _length_bias(advice: Advice, feature: str, bias: Any, selected: Any, cause: str) -> Told:
    return Told(
        f"The loss itself favours {_length(bias)} completions.",
        f"Its weighting of rollouts adds {bias} to the rewards' selection on {feature}, which is "
        f"{selected}.",
        advice[cause],
    )


def _overpowered(advice: Advice, term: str, push: Any, rewards: Any, moved: Any) -> Told:
    return Told(
        f"The total reward {'fell' if moved.high < 0 else 'is not rising'}, because "
        f"{FORCES[term]} overpowers the rewards.",
        f"Over the run the rewards pushed it by {rewards}, and {FORCES[term]} by {push}. It moved "
        f"by {moved}.",
        f"Lower {advice[f'weight of {term}']}.",
    )


def _sampler_mismatch(
    advice: Advice, share: float, rollouts: int, is_masking: bool, gap: float, size: float
) -> Told:
    side = "below" if gap > 0 else "above"
    differ = f"are {abs(gap):.2g} a token {side}" if abs(gap) > size / 2 else None
    differ = differ or f"are typically {size:.2g} a token away from"
    masked = f", so {share:.0%} of rollouts are masked" if is_masking else ""
    return Told(
        f"The sampler's probabilities do not match the trainer's{masked}.",
        f"Its log-probabilities {differ} the trainer's. The correction for that left {share:.0%} "
        f"of {rollouts:,} rollouts with no weight in the loss, or next to none.",
        advice["mismatch"],
    )


def _length(change: Any) -> str:
    return "longer" if change.value > 0 else "shorter"


_KINDS: dict[str, Callable[..., Told]] = {
    "conflict": _conflict,
    "truncation": _truncation,
    "tied_groups": _tied_groups,
    "rounding_advantage": _rounding_advantage,
    "missing_reward": _missing_reward,
    "infinite_reward": _infinite_reward,
    "inert_reward": _inert_reward,
    "rounded_updates": _rounded_updates,
    "length_drift": _length_drift,
    "length_bias": _length_bias,
    "overpowered": _overpowered,
    "sampler_mismatch": _sampler_mismatch,
    **health.KINDS,
}
