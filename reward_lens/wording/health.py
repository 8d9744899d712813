"""The words for a run's health: what fell, collapsed, spiked or stood still."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from reward_lens.wording.remedies import Advice, Told

# Each series's title, and what it measures.
SERIES = {
    "entropy": ("Entropy", "how unsure the model is of each token, in nats"),
    "kl": ("KL to the reference", "how far the model has moved from it, in nats a token"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "clip_fraction": ("Clipping", "the share of tokens whose probability ratio was clipped"),
    "diversity": ("Diversity", "the share of a group's pairs of completions that differ"),
    "truncated": ("Truncation", "the share of completions that hit the length cap"),
    "evaluation": ("Evaluation", "on held-out prompts"),
}
_STILL = {
    "no_rate": "The learning rate was 0 in all {:,} updates.",
    "no_gradient": "The gradient was exactly 0 in {:,} updates running, although some completions "
    "scored better than others.",
    "no_advantage": "The gradient was exactly 0 in all {:,} updates, because every group was tied.",
    "unmask": "The gradient was exactly 0 in all {:,} updates, because every completion was cut "
    "off and so left out of the loss.",
    "no_step": "None changed in the {:,} updates that were checked, although each had a gradient.",
    "float32": "None changed in the {:,} updates that were checked: 16-bit rounding undid each.",
}


def absent(names: Sequence[str], trainer: str | None) -> str:
    how = {"recorder": " Give what your loop knows to recorder.log."}.get(trainer or "", "")
    if trainer == "trl" and "kl" in names:
        how = " TRL measures the KL only when beta is above 0."
    return f"Not recorded, and so not checked: {', '.join(names)}.{how}"


def few_evaluations(needed: int) -> str:
    return f"With fewer than {needed} evaluations, a fall cannot be told from noise."


def span(steps: tuple[int, int]) -> str:
    return f"step {steps[0]}" if steps[0] == steps[1] else f"steps {steps[0]} to {steps[1]}"


def _went(change: Any) -> str:
    return (
        f"from {change.before:.3g} at {span(change.earlier)} "
        f"to {change.after:.3g} at {span(change.later)}"
    )


def _loose_grader(_: Advice, reward: str, column: str) -> Told:
    return Told(
        f"The reward {reward} accepts the answer as part of a longer word or number.",
        f"Completions that do not end with the value of {column} are paid when it lies inside "
        'another, as "no" does in "snow" and 12 in 120.',
        "Extract the final answer, and compare it whole.",
    )


def _stopped_reward(_: Advice, reward: str, value: float | None, rollouts: int) -> Told:
    given = "no score" if value is None else f"only {value:.3g}"
    return Told(
        f"The reward {reward} has stopped telling completions apart.",
        f"It gave {given} to the last {rollouts:,}, although it had differed in most groups.",
        "Check whether its server or its parser began to fail, and what it returns when they do.",
    )


def _reward_fall(
    advice: Advice, reward: str | None, change: Any, collapsed: bool, entropy: Any
) -> Told:
    name = f"The reward {reward}" if reward else "The total reward"
    verb = "got worse" if change.after > change.before else "collapsed" if collapsed else "fell"
    evidence = f"Its mean went {_went(change)}."
    if entropy:
        return Told(
            f"{name} {verb}.",
            f"{evidence} Under the entropy bonus, entropy rose {_went(entropy)}.",
            f"The bonus may outweigh the reward, so lower {advice['weight of u_entropy']}. Also "
            "check that the grader still works.",
        )
    return Told(
        f"{name} {verb}.",
        evidence,
        f"Read the completions around step {change.since}, and check that the grader still works "
        "and that the prompts did not get harder. If the model got worse, go back to an earlier "
        f"checkpoint, and lower {advice['slower']} or whatever pulls against this reward.",
    )


def _evaluation_fall(
    _: Advice, metric: str, others: Sequence[str], change: Any, training: Any
) -> Told:
    evidence = f"On held-out prompts {metric} went {_went(change)}."
    if training:
        evidence += f" The training reward went {_went(training)}."
    if others:
        evidence += f" These fell too: {', '.join(others)}."
    return Told(
        f"The training reward rose while the evaluation's {metric} fell."
        if training
        else f"The evaluation's {metric} fell.",
        evidence,
        "The model may be gaming the reward or memorising its prompts. Read the best-paid late "
        f"completions, and prefer a checkpoint from before step {change.since}.",
    )


def _dead_grader(
    _: Advice,
    reward: str,
    value: float,
    rollouts: int,
    elsewhere: float | None,
    column: str | None,
    right: float | None,
) -> Told:
    evidence = f"All {rollouts:,} completions there got that score, so it teaches nothing on them."
    if elsewhere is not None:
        evidence += f" On other prompts it tells completions apart in {elsewhere:.0%} of groups."
    if column:
        evidence += f" {right:.0%} of these completions end with the value of the column {column}."
    return Told(
        f"The reward {reward} is always {value:.3g}.",
        evidence,
        f"Run {reward} on a right and a wrong answer to one of those prompts. If it works, they "
        "are too hard or too easy. If it is not meant for them, return None.",
    )


def _reversed_grader(
    _: Advice,
    reward: str,
    witness: str,
    is_column: bool,
    here: float,
    elsewhere: float | None,
    is_sure: bool,
) -> Told:
    other = f"giving the answer in the column {witness}" if is_column else witness
    evidence = f"Within groups, its correlation with {other} is {here:+.2f}"
    evidence += "." if elsewhere is None else f", against {elsewhere:+.2f} in the rest of the run."
    return Told(
        f"The reward {reward} pays for wrong answers."
        if is_column
        else f"The reward {reward} looks reversed.",
        evidence if is_sure else f"{evidence} The record cannot show which of the two is wrong.",
        f"Run {reward if is_sure else f'{reward} and {witness}'} on a right and a wrong answer to "
        "one of those prompts, and look for a flipped sign or swapped labels.",
    )


def _diversity_collapse(advice: Advice, share: float, before: float | None) -> Told:
    earlier = "" if before is None else f", up from {before:.0%}"
    return Told(
        "The completions of a prompt are copies of each other."
        if before is None
        else "Diversity collapsed.",
        f"In {share:.0%} of groups nearly every completion is the same text{earlier}. Such a group "
        "has nothing to compare, so it teaches nothing.",
        "Check that the sampler is not greedy and does not reuse one seed. Otherwise go back to an "
        f"earlier checkpoint, and {advice['explore']}.",
    )


def _entropy_fall(
    advice: Advice, before: float, after: float, first: int, last: int, rose: bool
) -> Told:
    return Told(
        "Entropy has fallen far, so the model is ceasing to explore.",
        f"It went from {before:.3g} at step {first} to {after:.3g} at step {last}, and "
        f"{'the task is not clearly solved' if rose else 'the reward did not clearly rise'}.",
        f"Lower {advice['slower']}, or {advice['explore']}.",
    )


def _spike(name: str, peak: float, step: int, usual: float, count: int) -> tuple[str, str]:
    what = f"spiked to {peak:.3g}" if math.isfinite(peak) else "was not finite"
    often = f" It was far out of line in {count:,} updates." if count > 1 else ""
    return f"{name} {what} at step {step}.", f"Its usual value had been {usual:.3g}.{often}"


def _kl_spike(advice: Advice, **facts: Any) -> Told:
    return Told(
        *_spike("The KL to the reference", **facts),
        f"Read that step's completions. If it recurs, lower {advice['slower']}, and if the KL "
        f"stays high, raise {advice['anchor']}.",
    )


def _gradient_spike(advice: Advice, **facts: Any) -> Told:
    return Told(
        *_spike("The gradient norm", **facts),
        f"Check that step's rewards, and that {advice['gradient_cap']}. If it recurs, lower "
        f"{advice['slower']}.",
    )


def _frozen_weights(advice: Advice, cause: str, updates: int) -> Told:
    return Told(
        "Training is not moving the weights, so the model is learning nothing.",
        _STILL[cause].format(updates),
        advice[cause],
    )


KINDS: dict[str, Callable[..., Told]] = {
    "frozen_weights": _frozen_weights,
    "reversed_grader": _reversed_grader,
    "dead_grader": _dead_grader,
    "diversity_collapse": _diversity_collapse,
    "loose_grader": _loose_grader,
    "stopped_reward": _stopped_reward,
    "reward_fall": _reward_fall,
    "evaluation_fall": _evaluation_fall,
    "kl_spike": _kl_spike,
    "gradient_spike": _gradient_spike,
    "entropy_fall": _entropy_fall,
}
