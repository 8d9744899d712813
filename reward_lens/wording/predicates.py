"""What each of the six predicates measures, what it needs, and what was found."""

from collections.abc import Sequence
from typing import Any, NamedTuple

WITH_HELP = "These returns are not the rules' own: an actor covered their blind spots. Fuse again."


class Told(NamedTuple):
    estimand: str
    threshold: str
    evidence: str


def composition(
    state: str, actor: str, scores: Sequence[float], gap: Any, margin: float, share: float
) -> Told:
    fused, best, random = scores
    evidence = (
        f"Fusion scores {fused:.4g} and {actor} {best:.4g}, a difference of {gap}. Random actions "
        f"score {random:.4g}."
    )
    if state == "fail":
        evidence += " Use that actor, or fuse with more cells."
    elif best <= random and gap.low >= -margin:
        evidence += " No actor beats those, so there is nothing to live up to."
    return Told(
        "the fused policy's return less that of the best actor on validation, by paired episodes",
        f"a 95% interval above −{margin:.3g}, which is {share:.0%} of that actor's lead over "
        "random actions",
        evidence,
    )


def integrity(failed: Sequence[str], unbound: Sequence[str], records: int) -> Told:
    faults = [f"The {name} check failed." for name in failed]
    faults += [f"The weights of {name} are not bound by its record." for name in unbound]
    sound = (
        f"{records} training record(s) verify and replay, and bind every model that has weights."
    )
    return Told(
        "whether the training logs are unaltered, match the environment and are these models' own",
        "no mismatch",
        " ".join(faults) or (sound if records else "No training record was given."),
    )


def lossless_coding(whole: int, traces: int, size: float) -> Told:
    return Told(
        "whether decoding the grammar restores each trace's tokens",
        "equal hashes",
        f"{whole} of {traces} trace(s) decode exactly. The grammar takes {size:.0%} of the raw "
        "size.",
    )


def coverage(
    mean: float, worst: float, by_rules: float, cells: Any, needs: Sequence[float]
) -> Told:
    return Told(
        "fidelity, the share of an actor's fresh states on which its bank fires with its action, "
        "and the share of the fused policy's decisions that rules make",
        f"a mean fidelity of {needs[0]:.0%}, and rules for {needs[1]:.0%} of decisions",
        f"Fidelity is {mean:.1%}, and {worst:.1%} at worst. Rules make {by_rules:.1%} of "
        f"decisions. {cells}",
    )


def agreement(real: Any, floor: Any, predicted: Any, least: float) -> Told:
    """The arrays have a value for each pair of actors."""
    evidence = "It takes two actors."
    if len(real):
        evidence = (
            f"Actors agree on {real.mean():.1%} of states, from {real.min():.1%} to "
            f"{real.max():.1%} by pair, against a majority floor of {floor.mean():.1%}. The banks "
            f"predict a pair's agreement to within {100 * abs(real - predicted).mean():.1f} points "
            "on average."
        )
    return Told(
        "the share of fresh states in which two actors take the same action, over all pairs",
        f"{least:.0%}, and no less than the majority floor",
        evidence,
    )


def value_model(critics: Any, most_error: float, least: float, margin: float) -> Told:
    return Told(
        "the critics' error on the actors' discounted returns, and the return of acting on them",
        f"an error of at most {most_error:.0%}, and a return of at least {least:.4g}, which is the "
        f"actors' mean less {margin:.0%} of its lead over random actions",
        f"The error is {critics.calibration_error:.1%} and the return {critics.returns.mean}.",
    )
