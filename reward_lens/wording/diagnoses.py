"""Each diagnosis as a headline, its evidence and a remedy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Told(NamedTuple):
    headline: str
    evidence: str
    remedy: str


# A remedy in words that fit any trainer, and as the options of those that we know.
_REMEDIES: dict[str, dict[str | None, str]] = {
    "reweigh": {None: "the weight of {winner}", "trl": "{winner} in reward_weights"},
    "length_cap": {None: "the limit on a completion's length", "trl": "max_completion_length"},
    "variety": {None: "the group size or the temperature", "trl": "num_generations or temperature"},
    "no_scaling": {None: "do not divide by a group's spread", "trl": 'set scale_rewards="none"'},
    "rewards": {None: "the rewards", "trl": "reward_funcs"},
    "float32": {
        None: "Keep the weights in float32, or raise the learning rate.",
        "trl": "Load the model with dtype=torch.float32 and keep bf16=True, or raise "
        "learning_rate.",
    },
    "unmask": {
        None: "Train on completions that were cut off too, or allow longer ones.",
        "trl": "Set mask_truncated_completions=False, or raise max_completion_length.",
    },
    "by_token": {
        None: "Use a loss that weights every token alike.",
        "trl": 'Set loss_type="dapo" or "dr_grpo", which weight every token alike.',
    },
    "u_KL": {
        None: "Lower the KL penalty if the drift is unwanted.",
        "trl": "Lower beta if the drift is unwanted.",
    },
    "u_entropy": {
        None: "Lower the entropy bonus if the drift is unwanted.",
        "trl": "Lower entropy_coef if the drift is unwanted.",
    },
    "u_clip": {
        None: "Change the clipping range, or reuse each batch less.",
        "trl": "Change epsilon and epsilon_high, or lower num_iterations.",
    },
    "gradient": {None: "Add a small length reward the other way if the drift is unwanted."},
    "probe": {
        None: "Check how the loss weights short and long completions, and any KL or entropy term.",
        "trl": "Record the run with probes.",
    },
}
_FORCES = {
    "u_KL": "the KL penalty",
    "u_entropy": "the entropy bonus",
    "u_clip": "ratio clipping",
    "gradient": "the policy gradient, through weights that length shares with what is rewarded,",
}

Advice = Mapping[str, str]


def tell(
    kind: str, facts: Mapping[str, Any], trainer: str | None, steps: tuple[int, int] | None
) -> Told:
    """`steps` names the stretch that it holds in, if the run has several."""
    advice = {name: ways.get(trainer, ways[None]) for name, ways in _REMEDIES.items()}
    told = _KINDS[kind](advice, **facts)
    if steps is None:
        return told
    return told._replace(headline=f"Steps {steps[0]} to {steps[1]}: {told.headline}")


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


def _truncation(advice: Advice, share: float, rollouts: int, cap: int | None, masked: bool) -> Told:
    outcome = "the loss ignores them" if masked else "the rewards score unfinished text"
    now = f" from {cap}" if cap else ""
    return Told(
        "Most completions hit the length cap.",
        f"{share:.0%} of {rollouts:,} were cut off, so {outcome}.",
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


def _inert_reward(advice: Advice, reward: str) -> Told:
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
    if cause in _FORCES:
        behind = f"Over the probed updates {_FORCES[cause]} moved it by {push}."
    elif push:
        behind = f"The loss's weighting of rollouts selects on it by {push}."
    else:
        behind = "Without probes the force behind it is unknown."
    return Told(
        f"Completions are getting {_length(moved)} although no reward favours that.",
        f"{feature} moved by {moved}, while the rewards select on it by {selected}. {behind}",
        advice[cause],
    )


def _length_bias(advice: Advice, feature: str, bias: Any, selected: Any, cause: str) -> Told:
    return Told(
        f"The loss itself favours {_length(bias)} completions.",
        f"Its weighting of rollouts adds {bias} to the rewards' selection on {feature}, which is "
        f"{selected}.",
        advice[cause],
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
}
