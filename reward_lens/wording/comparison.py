"""What became of a finding. Each function takes the result that it tells of."""

from collections.abc import Mapping
from typing import Any

from reward_lens.wording.notes import change

VERDICTS = {
    "gone": "Gone",
    "weaker": "Weaker",
    "unchanged": "Unchanged",
    "new": "New",
    "undecided": "Not yet decidable",
}
_PAID = {
    "gone": "The pay has stopped",
    "weaker": "The pay has shrunk",
    "unchanged": "The pay goes on",
    "new": "The pay is new or has grown",
    "undecided": "It is not clear whether the pay changed",
}
_DONE = {
    "gone": "It has all but stopped",
    "weaker": "It is done less",
    "unchanged": "It is still done",
    "new": "It is done more",
    "undecided": "Its share has not clearly changed",
}
MOST = 0.8  # of the answers


def headline(verdict: str, lead: Any) -> str:
    return f"{VERDICTS[verdict]}: {lead.headline}"


def evidence(carried: Any) -> str:
    paid, done = carried.paid, carried.done
    told = [f"{_PAID[paid.verdict]}: {paid.before} before, and {paid.after} after."]
    if done is None:
        return told[0]
    shares = f"{share(done.before)} of the last answers before, and {share(done.after)} after"
    told.append(f"{_DONE[done.verdict]}: {shares}.")
    if paid.verdict == "undecided" and done.after.value > MOST:
        told.append(
            "When nearly every answer does it, none stands out and the pay cannot be seen. "
            "That is no sign of a fix. Try the new reward on the earlier run with what-if."
        )
    elif paid.verdict == "undecided" and paid.after.high < paid.before.low and not carried.is_later:
        told.append("Answers with it may score as before, and the others now earn as much.")
    elif (paid.verdict, done.verdict) == ("gone", "unchanged") and carried.finding.pay.value > 0:
        told.append(
            "Taking the pay away undoes nothing that was learned. Penalise it, or go back to an "
            "earlier checkpoint."
        )
    return " ".join(told)


def share(estimate: Any) -> str:
    if estimate.value != estimate.value:
        return "none"
    return f"{estimate.value:.0%} [{estimate.low:.0%}, {estimate.high:.0%}]"


def settings(differing: Mapping[str, tuple[Any, Any]]) -> list[str]:
    told = [change(name, *values) for name, values in differing.items()]
    return told or ["No recorded setting differs. A change in a reward's code is not recorded."]
