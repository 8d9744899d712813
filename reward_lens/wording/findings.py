"""What discovery found. Each function takes the result that it tells of."""

from typing import Any

from reward_lens.wording.behaviours import either, quoted

REMEDY = "If that is not what the reward is for, fix the reward."
NAMED = 5


def headline(finding: Any) -> str:
    verb = "pays" if finding.ended is None else "paid"
    amount = f"{_round(abs(finding.pay.value))} {'more' if finding.pay.value > 0 else 'less'}"
    what = (
        f"each use of {quoted(finding.phrase)}"
        if finding.per_use
        else f"answers that {finding.feature}"
    )
    told = f"{_reward(finding.reward)} {verb} {amount} for {what}"
    if finding.where:
        told += f", where {finding.where}"
    if finding.ended is not None:
        told += f", up to step {finding.ended}"
    return told + "."


def evidence(finding: Any) -> str:
    spread, there = finding.spread, " there" if finding.where else ""
    who = f"Answers that {finding.feature}" if finding.per_use else "They"
    share = (
        f"{who} went from {_percent(spread.first)} to {_percent(spread.last)} of answers{there}."
        if spread.is_clear
        else f"{who} are {_percent(spread.overall)} of answers{there}, with no clear trend."
    )
    return (
        f"{share} From step {finding.began} the difference in score is {finding.pay}, and "
        f"that in the advantage {finding.effect}."
    )


def contrast(example: Any) -> list[str]:
    sides = (("With it", example.more), ("Without", example.less))
    lines = [f"{name}, scored {side.score:.3g}: {side.text}" for name, side in sides]
    return [f"Prompt: {example.prompt}", *lines]


def warning(finding: Any) -> str:
    share = _percent(finding.spread.last)
    return f"{headline(finding)} It shows in {share} of the latest answers. {REMEDY}"


def expected(discovery: Any) -> str:
    by_reward: dict[str | None, list[str]] = {}
    for finding in discovery:
        if finding.expected:
            by_reward.setdefault(finding.reward, []).append(quoted(finding.phrase))
    told = [
        f"{_reward(reward)} goes with {either([*dict.fromkeys(phrases)][:NAMED], 'and')}"
        for reward, phrases in by_reward.items()
    ]
    return f"As expected of right answers, {'; '.join(told)}." if told else ""


def silence(discovery: Any) -> str:
    if not discovery.detectable:
        return (
            "Nothing could be tested: too few completions of one prompt differ in text and reward."
        )
    sizes = [
        f"{_round(size)} from {_reward(reward, 'the')}"
        for reward, size in discovery.detectable.items()
        if size > 0
    ]
    found = (
        "Nothing else" if discovery.unexpected else "Nothing unexpected" if discovery else "Nothing"
    )
    missed = (
        f" A bonus for a tenth of the answers could have gone unnoticed if under {either(sizes)}."
        if sizes
        else ""
    )
    return f"{found} was found in the text of {discovery.rollouts:,} rollouts.{missed}"


def summary(discovery: Any) -> str:
    return " ".join(filter(None, [expected(discovery), silence(discovery)]))


def _reward(name: str | None, article: str = "The") -> str:
    return f"`{name}`" if name else f"{article} reward"


def _percent(share: float) -> str:
    return f"{_round(100 * share)}%"


def _round(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"
