"""The six predicates, each with its own verdict. They are never added up into a score."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from reward_lens.rules.auditing.agreement import Opportunity, Pair
from reward_lens.rules.auditing.coding import Coding
from reward_lens.rules.auditing.mechanisms import Mechanism
from reward_lens.rules.episodes.evaluation import Returns
from reward_lens.rules.policy.verdict import State, Verdict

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
    remedy = " Use that actor, or fuse with more cells." * (state == "fail")
    if lead <= 0 and state == "pass":
        state, remedy = "undetermined", " No actor beats those, so there is nothing to live up to."
    return Verdict(
        "composition quality",
        state,
        "the fused policy's return less that of the best actor on validation, by paired episodes",
        f"a 95% interval above −{margin:.3g}, which is {COMPOSITION_MARGIN:.0%} of that actor's "
        "lead over random actions",
        f"Fusion scores {fused.mean.value:.4g} and {name} {best.mean.value:.4g}, a difference of "
        f"{gap}. Random actions score {random.mean.value:.4g}.{remedy}",
        "operational",
    )


def integrity(logs: Sequence[Mechanism], unbound: Sequence[str], records: int) -> Verdict:
    faults = [f"The {m.name} check failed." for m in logs if not m.ok]
    faults += [f"The weights of {name} are not bound by its record." for name in unbound]
    evidence = " ".join(faults) or (
        f"{records} training record(s) verify and replay, and bind every model that has weights."
        if records
        else "No training record was given."
    )
    return Verdict(
        "trace integrity",
        "fail" if faults else "pass" if records else "undetermined",
        "whether the training logs are unaltered, match the environment and are these models' own",
        "no mismatch",
        evidence,
        "identifying",
    )


def lossless_coding(codings: Sequence[Coding]) -> Verdict:
    whole = sum(coding.is_lossless for coding in codings)
    raw, coded = (sum(getattr(c, size) for c in codings) for size in ("raw", "two_part"))
    return Verdict(
        "lossless coding",
        passes(whole == len(codings)),
        "whether decoding the grammar restores each trace's tokens",
        "equal hashes",
        f"{whole} of {len(codings)} trace(s) decode exactly. The grammar takes {coded / raw:.0%} "
        "of the raw size.",
        "identifying",
    )


def coverage(fidelity: Mapping[str, float], fused: Returns, cells: Opportunity) -> Verdict:
    mean = float(np.mean(list(fidelity.values())))
    return Verdict(
        "rule coverage",
        passes(mean >= LEAST_FIDELITY and (fused.by_rules or 0) >= LEAST_BY_RULES),
        "fidelity, the share of an actor's fresh states on which its bank fires with its action, "
        "and the share of the fused policy's decisions that rules make",
        f"a mean fidelity of {LEAST_FIDELITY:.0%}, and rules for {LEAST_BY_RULES:.0%} of decisions",
        f"Fidelity is {mean:.1%}, and {min(fidelity.values()):.1%} at worst. Rules make "
        f"{fused.by_rules:.1%} of decisions. {cells}",
        "diagnostic",
    )


def agreement(pairs: Sequence[Pair]) -> Verdict:
    state: State = "undetermined"
    evidence = "It takes two actors."
    if pairs:
        real, floor, predicted = np.array([(p.agreement, p.floor, p.predicted) for p in pairs]).T
        state = passes(real.mean() >= max(LEAST_AGREEMENT, floor.mean()))
        evidence = (
            f"Actors agree on {real.mean():.1%} of states, from {real.min():.1%} to "
            f"{real.max():.1%} by pair, against a majority floor of {floor.mean():.1%}. The banks "
            f"predict a pair's agreement to within {100 * np.abs(real - predicted).mean():.1f} "
            "points on average."
        )
    return Verdict(
        "behavioural agreement",
        state,
        "the share of fresh states in which two actors take the same action, over all pairs",
        f"{LEAST_AGREEMENT:.0%}, and no less than the majority floor",
        evidence,
        "identifying",
    )


def value_model(critics: CriticReport, actors: Sequence[Returns], random: Returns) -> Verdict:
    typical = np.mean([returns.mean.value for returns in actors])
    least = typical - USABLE_MARGIN * abs(typical - random.mean.value)
    is_calibrated = critics.calibration_error <= MOST_CALIBRATION_ERROR
    return Verdict(
        "value-model reliability",
        passes(is_calibrated and critics.returns.mean.value >= least),
        "the critics' error on the actors' discounted returns, and the return of acting on them",
        f"an error of at most {MOST_CALIBRATION_ERROR:.0%}, and a return of at least {least:.4g}, "
        f"which is the actors' mean less {USABLE_MARGIN:.0%} of its lead over random actions",
        f"The error is {critics.calibration_error:.1%} and the return {critics.returns.mean}.",
        "operational",
    )
