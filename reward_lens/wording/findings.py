"""What discovery found. Each function takes the result that it tells of."""

import math
from typing import Any


def headline(finding: Any) -> str:
    source = f"The reward '{finding.reward}'" if finding.reward else "The reward"
    is_paid = finding.effect.value > 0
    if finding.ended is None:
        return f'{source} {"favours" if is_paid else "penalises"} the phrase "{finding.phrase}".'
    verb = "favoured" if is_paid else "penalised"
    return (
        f'{source} {verb} the phrase "{finding.phrase}" under the settings that held up to step '
        f"{finding.ended}."
    )


def evidence(finding: Any) -> str:
    if math.isnan(finding.moved.value):
        return f"{_effect(finding)}."
    moved = "moved by" if finding.moved.excludes_zero() else "have not clearly moved:"
    until = "on" if finding.ended is None else f"to step {finding.ended}"
    return (
        f"{_effect(finding)}, on average over all steps with these settings. "
        f"It was selected from step {finding.began} {until}. Uses per completion {moved} "
        f"{finding.moved}."
    )


def warning(finding: Any) -> str:
    return f"{headline(finding)} {_effect(finding)}. If that is not intended, fix the reward."


def others(findings: Any) -> str:
    listed = ", ".join(f'"{finding.phrase}"' for finding in findings)
    return f"It also responds to {listed}."


def summary(discovery: Any) -> str:
    if not discovery.tested:
        return "No phrase could be tested: too few groups vary, or length explains all."
    return (
        f"{len(discovery) or 'None'} of {discovery.tested:,} phrases tested stood out from length, "
        f"at a false-discovery rate of {discovery.false_discovery_rate:.0%}."
    )


def _effect(finding: Any) -> str:
    return f"At equal length one use changes the advantage by {finding.effect}"
