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
LOSS_TERMS = ("u_KL", "u_entropy", "u_router", "u_value")  # which no reward feeds
FORCES = {
    "rewards": "the rewards",
    "u_stale": "training on stale rollouts",
    "u_clip": "clipping",
    "u_KL": "the KL penalty",
    "u_entropy": "the entropy bonus",
    "u_router": "the router loss",
    "u_value": "the value loss",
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
    names = list(dict.fromkeys([*books.selected, *books.driven]))
    length = _length(books.selected) or _length(names)
    names = [name for name in names if name not in LENGTHS or name == length]
    told = [_of_length(books, n) if n == length else headline(books, n) for n in names]
    return told if books.selected else ["No behaviour was clearly selected.", *told]


def alarms(books: Any) -> list[str]:
    """What the books show to be likely wrong, and so belongs among a report's first lines."""
    told = [UNMODELLED] if books.verdict == "unmodelled" else []
    if name := _length(books.selected):
        cause, moved = books.selection[name], books.movement[name].total
        # Where two rewards both favour it, length is likely to be a mark of better answers.
        favouring = [
            e for e in cause.by_reward.values() if e.excludes_zero() and e.value * moved.value > 0
        ]
        if moved.excludes_zero() and moved.value * cause.mean.value > 0 and len(favouring) < 2:
            told.append(_of_length(books, name))
    return told


def mover(books: Any, name: str) -> str | None:
    """The force that moved a feature, down to the reward if one did most of it."""
    if (force := books.mover(name)) != "rewards":
        return force and FORCES[force]
    source = books.credit[name].source
    return f"`{source}`" if source else FORCES[force]


def _length(names: list[str]) -> str | None:
    """The one measure by which length is told of, if it is among these."""
    return next((name for name in LENGTHS if name in names), None)


def _source(cause: Any) -> str:
    return f", mostly from `{cause.source}`" if cause.source else ""


def _driven(books: Any, name: str) -> str:
    return f", driven by {force}" if (force := mover(books, name)) else ""


def _of_length(books: Any, name: str) -> str:
    if books.selection.stretches:
        return headline(books, name)
    cause, moved = books.selection[name], books.movement[name]
    told = (
        f"{'Longer' if cause.mean.value > 0 else 'Shorter'} answers score higher{_source(cause)}."
    )
    if name not in books.selected:
        told = "No reward clearly favours longer or shorter answers."
    if not moved.total.excludes_zero():
        return f"{told} Their length has not clearly changed."
    first, change = moved.curve.level[0], moved.total.value
    verb = "grew" if change > 0 else "shrank"
    went = f"from {first:,.1f} to {first + change:,.1f}"
    if f"{first:.1f}" == f"{first + change:.1f}":
        went = f"by {abs(change):.2g}"
    return f"{told} Answers {verb} {went} {LENGTHS[name]}{_driven(books, name)}."


def headline(books: Any, name: str) -> str:
    cause, moved = books.selection[name], books.movement[name].total
    by_stretch = [
        f"{_selected(each.selection[name])} in steps {each.start} to {each.stop}"
        for each in books.selection.stretches
    ]
    told = [f"{name} was {'; '.join(by_stretch) or _selected(cause)}."]
    is_plain = cause.mean.excludes_zero() and not by_stretch
    if is_plain and cause.by_reward:
        side = "higher" if cause.mean.value > 0 else "lower"
        told = [f"Answers with more `{name}` score {side}{_source(cause)}."]
    if math.isfinite(moved.value):
        told.append(_effect(moved, cause.mean.value if is_plain else 0, _driven(books, name)))
    return " ".join(told)


def verdict(books: Any, name: str) -> str:
    """The run's verdict, as that of the feature `name`."""
    if books.verdict in ("closed", "undetermined"):
        return budget(books[name], "how the model changed")
    count = sum(feature.verdict == books.verdict for feature in books.values())
    return budget(books[name], f"how {name} changed") + (
        f" The same holds for {count - 1} of the other {len(books) - 1} features."
        if count > 1
        else ""
    )


def budget(closure: Any, change: str = "how it changed") -> str:
    absent = [name for name, term in closure.terms.items() if term.absent]
    sizes = (
        f"{closure.unexplained_rms:.2g} a batch is unexplained, against "
        f"{closure.predicted_rms:.2g} predicted"
    )
    match closure.verdict:
        case "closed" if absent:
            return f"Your rewards account for {change}, as far as batch means can show."
        case "closed":
            terms = (n for n, term in closure.terms.items() if n in LOSS_TERMS and not term.zero)
            known = ", ".join(["Your rewards", *(FORCES[name] for name in terms)])
            return f"{known} and the optimiser account for {change}."
        case "unmodelled":
            return (
                f"The known forces do not account for {change}: {sizes}. Look for an added loss "
                "term, an edit of .grad or something that changes the weights outside the "
                "optimiser."
            )
        case "incomplete":
            return (
                f"The rewards' direct push does not account for {change}: {sizes}. That need be "
                f"no fault, as {', '.join(absent)} were not measured."
            )
        case "over":
            return (
                f"The intervals for {change} are too wide, since batch means scatter less than "
                "their groups imply. Batches may be balanced by design."
            )
    return f"It could not be checked whether known forces account for {change}. {closure.remedy}"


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
        f"predicts movement. Without the momentum filter it is {result.raw_slope}. An update that "
        f"had nothing to do with the features would give {result.null}."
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


def _effect(moved: Any, selected: float, driven: str) -> str:
    if not moved.excludes_zero():
        return "It has not clearly moved."
    return f"{'Yet it' if moved.value * selected < 0 else 'It'} moved by {moved}{driven}."
