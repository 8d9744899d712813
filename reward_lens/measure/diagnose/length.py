"""Diagnoses of length that moves for a reason other than the rewards."""

from collections.abc import Iterator

from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.run import Run
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.reconcile.terms import Terms
from reward_lens.stats.estimates import Estimate, block_bootstrap

RATE = 0.001  # for each of the five tests here
SMALLEST_BIAS = 0.2  # as a share of the rewards' own selection on length
_CAUSES = ("u_KL", "u_entropy", "u_clip")


def length_faults(run: Run, books: Reconciliation, forces: Terms | None) -> Iterator[Diagnosis]:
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
    elif forces:
        behind = _steady_force(forces, run.names.index(name), moved.value)
    elif moved.excludes_zero(RATE):
        behind = "probe", None

    facts = {"feature": name, "selected": cause.mean}
    if behind and moved.excludes_zero() and not favoured:
        force, push = behind
        yield Diagnosis.of(run, "length_drift", name, moved=moved, cause=force, push=push, **facts)
    elif bias and biased:
        yield Diagnosis.of(run, "length_bias", name, bias=bias, cause=weighting, **facts)


def _steady_force(forces: Terms, feature: int, direction: float) -> tuple[str, Estimate] | None:
    """The strongest term that pushed this way throughout, rather than by a random walk."""
    series = {term: forces.values[term][:, feature] for term in _CAUSES}
    series["gradient"] = forces.policy_gradient[:, feature]
    totals = {term: block_bootstrap(x[:, None], lambda total: total) for term, x in series.items()}
    steady = [
        t
        for t, total in totals.items()
        if total.value * direction > 0 and total.excludes_zero(RATE)
    ]
    if not steady:
        return None
    term = max(steady, key=lambda term: abs(totals[term].value))
    return term, totals[term]
