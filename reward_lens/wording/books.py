"""What selection, movement and the budget came to. Each function takes the result it tells of."""

import math
from typing import Any

LENGTHS = {"response_words": "words", "response_tokens": "tokens", "response_chars": "characters"}
UNMODELLED = "Something other than the known loss is moving the policy."
TERMS = {
    "u_basis": ("other selection", "The part of the advantage that no listed feature explains."),
    "u_batch": ("this batch's G", "How this batch's gradients differed from its neighbours'."),
    "u_stale": ("stale rollouts", "Training on rollouts that older weights sampled."),
    "u_clip": ("clipping", "What ratio clipping and loss masks removed."),
    "u_KL": ("KL penalty", "The pull towards the reference policy."),
    "u_entropy": ("entropy bonus", "The push towards more varied tokens."),
    "u_momentum": (
        "optimiser",
        "Momentum, weight decay and rounding of the weights. With Adam's usual settings nine "
        "tenths of a step comes from earlier batches, and with bfloat16 weights a small step can "
        "round away to nothing.",
    ),
    "u_router": ("router loss", "The push to spread tokens evenly over the experts."),
    "u_value": ("value loss", "The critic's training, through layers shared with the policy."),
    "u_curv": ("curvature", "The gap between the real change and its first-order estimate."),
    "u_MC": ("measurement noise", "Sampling, sketching, rounding and dropout."),
}
MEANINGS = {
    "action_switch": "share of actions that differ from the one before",
    "action_size": "mean absolute action",
    "action_change": "mean absolute difference from the action before",
    "response_chars": "characters written",
    "response_words": "words written",
    "response_tokens": "tokens written",
    "mean_word_length": "characters per word",
    "repetition": "share of words that repeat an earlier one",
    "truncated": "share of completions cut off by the length cap",
}


def headlines(books: Any) -> list[str]:
    if not books.selection.groups:
        return ["Selection was not measured."]
    length = _length(books)
    names = [name for name in books.selected if name not in LENGTHS or name == length]
    told = [_of_length(books, n) if n == length else headline(books, n) for n in names]
    return told or ["No behaviour was clearly selected."]


def alarms(books: Any) -> list[str]:
    """What the books show to be likely wrong, and so belongs among a report's first lines."""
    told = [UNMODELLED] if books.verdict == "unmodelled" else []
    if name := _length(books):
        cause, moved = books.selection[name], books.movement[name].total
        # Where two rewards both favour it, length is likely to be a mark of better answers.
        favouring = [
            e for e in cause.by_reward.values() if e.excludes_zero() and e.value * moved.value > 0
        ]
        if moved.excludes_zero() and moved.value * cause.mean.value > 0 and len(favouring) < 2:
            told.append(_of_length(books, name))
    return told


def _length(books: Any) -> str | None:
    """The one measure by which length is told of, if it was selected."""
    return next((name for name in LENGTHS if name in books.selected), None)


def _of_length(books: Any, name: str) -> str:
    if books.selection.stretches:
        return headline(books, name)
    cause, moved = books.selection[name], books.movement[name]
    source = f", mostly from `{cause.source}`" if cause.source else ""
    told = f"{'Longer' if cause.mean.value > 0 else 'Shorter'} answers score higher{source}."
    if not moved.total.excludes_zero():
        return f"{told} Their length has not clearly changed."
    first, change = moved.curve.level[0], moved.total.value
    verb = "grew" if change > 0 else "shrank"
    return f"{told} Answers {verb} from {first:,.1f} to {first + change:,.1f} {LENGTHS[name]}."


def headline(books: Any, name: str) -> str:
    cause, moved = books.selection[name], books.movement[name].total
    by_stretch = [
        f"{_selected(each.selection[name])} in steps {each.start} to {each.stop}"
        for each in books.selection.stretches
    ]
    told = [f"{name} was {'; '.join(by_stretch) or _selected(cause)}."]
    if math.isfinite(moved.value):
        told.append(_effect(moved, 0 if by_stretch else cause.mean.value))
    return " ".join(told)


def verdict(books: Any, name: str) -> str:
    """The run's verdict, as that of the feature `name`."""
    count = sum(feature.verdict == books.verdict for feature in books.values())
    which = "every feature" if count == len(books) else f"{count} of {len(books)} features"
    return f"For {which}, such as {name}, the budget is {budget(books[name])}"


def budget(closure: Any) -> str:
    absent = [name for name, term in closure.terms.items() if term.absent]
    sizes = (
        f"{closure.unexplained_rms:.2g} a span is unexplained, against "
        f"{closure.predicted_rms:.2g} predicted"
    )
    match closure.verdict:
        case "closed" if closure.is_blind:
            return (
                "closed, but it could not have failed: the smallest term that the test would "
                f"catch, {closure.detectable_u:.2g}, is above the prediction, "
                f"{closure.predicted_rms:.2g}."
            )
        case "closed" if absent:
            return "closed: batch means show no movement beyond the prediction."
        case "closed":
            return "closed: the update was rebuilt from known forces. Only Lande's slope tests G."
        case "unmodelled":
            return (
                f"unmodelled: {sizes}. Look for an added loss term, an edit of .grad or something "
                "that changes the weights outside the optimiser."
            )
        case "incomplete":
            return f"incomplete: {sizes}, and {', '.join(absent)} were not measured."
        case "over":
            return (
                "over: batch means scatter less than their groups imply, so the batch route's "
                "intervals are too wide. Batches may be balanced by design."
            )
    return f"undetermined: {closure.remedy}"


def lande(result: Any) -> str:
    if result.absent:
        return f"There is no Lande slope. {result.absent}"
    if not result.independent:
        return (
            f"Lande's slope is {result.slope}. On the batch route G is taken as C, so this is only "
            "an effective learning rate and tests nothing."
        )
    return (
        f"Lande's slope is {result.slope} over {result.spans} spans, where 1 means that selection "
        f"predicts movement. Without the momentum filter it is {result.raw_slope}, and with the "
        f"spans shuffled {result.null}."
    )


def cost(result: Any) -> str:
    if result.absent:
        return f"There is no cost book. {result.absent}"
    spent = f"A span spent {result.kl_step} nats of KL."
    if not 0 < result.share.low < 1:
        return f"{spent} The probes do not show how much of it went on these features."
    return f"{spent} At least a share of {result.share.within(0, 1)} went on these features."


def _selected(cause: Any) -> str:
    if not cause.mean.excludes_zero():
        return "not clearly selected"
    source = f", mostly by {cause.source}" if cause.source else ""
    return f"selected {'for' if cause.mean.value > 0 else 'against'}{source}"


def _effect(moved: Any, selected: float) -> str:
    if not moved.excludes_zero():
        return "It has not clearly moved."
    if moved.value * selected < 0:
        return f"Yet other forces won, and it moved by {moved}."
    return f"It moved by {moved}."
