"""Diagnoses of length that moves for a reason other than the rewards."""

from collections.abc import Iterator

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.run import Run
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.reconcile.credit import MOSTLY, Credit
from reward_lens.stats.estimates import UNKNOWN, Estimate

RATE = 0.001  # for each of the tests here
SMALLEST_BIAS = 0.2  # as a share of the rewards' own selection on length


def length_faults(run: Run, books: Reconciliation) -> Iterator[Diagnosis]:
    name = run.length
    cause, moved = books.selection[name], books.movement[name].total
    bias = cause.length_bias
    biased = (
        bias is not None
        and bias.excludes_zero(RATE)
        and abs(bias.value) > SMALLEST_BIAS * abs(cause.mean.value)
    )
    weighting = "unmask" if any(s.masks_truncated for s in run.every_setting) else "by_token"
    favoured = cause.mean.excludes_zero() and cause.mean.value * moved.value > 0
    behind: tuple[str, Estimate | None] | None = None
    if bias and biased and bias.value * moved.value > 0:
        behind = weighting, bias
    elif force := books.mover(name, RATE):
        behind = force, books.credit[name].by_force[force]
    elif moved.excludes_zero(RATE):
        behind = _suspect(run, books.credit.get(name), moved)

    facts = {"feature": name, "selected": cause.mean}
    if behind and moved.excludes_zero() and not favoured:
        force, push = behind
        yield Diagnosis.of(run, "length_drift", name, moved=moved, cause=force, push=push, **facts)
    elif bias and biased:
        yield Diagnosis.of(run, "length_bias", name, bias=bias, cause=weighting, **facts)


def _suspect(run: Run, credit: Credit | None, moved: Estimate) -> tuple[str, None] | None:
    """Where no force is clear, an entropy bonus is the likeliest, unless probes rule it out."""
    push = credit.by_term.get("u_entropy", UNKNOWN) if credit else UNKNOWN
    could_be = push.high > MOSTLY * moved.low if moved.value > 0 else push.low < MOSTLY * moved.high
    if progress.has_bonus(run) and could_be:
        return "u_entropy", None
    return None if credit else ("probe", None)
