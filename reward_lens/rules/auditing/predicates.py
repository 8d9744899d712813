"""The six predicates, each with its own verdict. They are never added up into a score."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from reward_lens.rules.auditing.agreement import Opportunity, Pair
from reward_lens.rules.auditing.coding import Coding
from reward_lens.rules.auditing.mechanisms import Mechanism
from reward_lens.rules.episodes.evaluation import Returns
from reward_lens.rules.policy.verdict import State, Verdict
from reward_lens.wording import predicates as wording

if TYPE_CHECKING:
    from reward_lens.rules.auditing.critics import CriticReport

COMPOSITION_MARGIN = 0.05
LEAST_FIDELITY, LEAST_BY_RULES = 0.9, 0.95
LEAST_AGREEMENT = 0.9
MOST_CALIBRATION_ERROR, USABLE_MARGIN = 0.15, 0.1


def passes(condition: object) -> State:
    return "pass" if condition else "fail"


def composition(fused: Returns, name: str, best: Returns, random: Returns) -> Verdict:
    gap, lead = fused.minus(best), best.mean.value - random.mean.value
    margin = COMPOSITION_MARGIN * max(lead, 0)
    state: State = "undetermined" if gap.low < -margin <= gap.value else passes(gap.low >= -margin)
    if lead <= 0 and state == "pass":
        state = "undetermined"
    scores = [returns.mean.value for returns in (fused, best, random)]
    told = wording.composition(state, name, scores, gap, margin, COMPOSITION_MARGIN)
    return Verdict("composition quality", state, *told, "operational")


def integrity(logs: Sequence[Mechanism], unbound: Sequence[str], records: int) -> Verdict:
    failed = [mechanism.name for mechanism in logs if not mechanism.ok]
    state: State = "fail" if failed or unbound else "pass" if records else "undetermined"
    told = wording.integrity(failed, unbound, records)
    return Verdict("trace integrity", state, *told, "identifying")


def lossless_coding(codings: Sequence[Coding]) -> Verdict:
    whole = sum(coding.is_lossless for coding in codings)
    raw, coded = (sum(getattr(c, size) for c in codings) for size in ("raw", "two_part"))
    told = wording.lossless_coding(whole, len(codings), coded / raw)
    return Verdict("lossless coding", passes(whole == len(codings)), *told, "identifying")


def coverage(fidelity: Mapping[str, float], fused: Returns, cells: Opportunity) -> Verdict:
    mean, by_rules = float(np.mean(list(fidelity.values()))), fused.by_rules or 0
    state = passes(mean >= LEAST_FIDELITY and by_rules >= LEAST_BY_RULES)
    needs = LEAST_FIDELITY, LEAST_BY_RULES
    told = wording.coverage(mean, min(fidelity.values()), by_rules, cells, needs)
    return Verdict("rule coverage", state, *told, "diagnostic")


def agreement(pairs: Sequence[Pair]) -> Verdict:
    real, floor, predicted = np.reshape(
        [(p.agreement, p.floor, p.predicted) for p in pairs], (-1, 3)
    ).T
    state = passes(real.mean() >= max(LEAST_AGREEMENT, floor.mean())) if pairs else "undetermined"
    told = wording.agreement(real, floor, predicted, LEAST_AGREEMENT)
    return Verdict("behavioural agreement", state, *told, "identifying")


def value_model(critics: CriticReport, actors: Sequence[Returns], random: Returns) -> Verdict:
    typical = float(np.mean([returns.mean.value for returns in actors]))
    least = typical - USABLE_MARGIN * abs(typical - random.mean.value)
    is_calibrated = critics.calibration_error <= MOST_CALIBRATION_ERROR
    state = passes(is_calibrated and critics.returns.mean.value >= least)
    told = wording.value_model(critics, MOST_CALIBRATION_ERROR, least, USABLE_MARGIN)
    return Verdict("value-model reliability", state, *told, "operational")
