"""Diagnoses of length that moves for a reason other than the rewards."""

from collections.abc import Iterator

from reward_lens.measure.diagnose.signal import Diagnosis
from reward_lens.measure.reconcile.forces import Forces
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.frame.run import Run
from reward_lens.stats.estimates import block_bootstrap

RATE = 0.001  # for each of the five tests here
SMALLEST_BIAS = 0.2  # as a share of the rewards' own selection on length
_CAUSES = {
    "u_KL": ("the KL penalty", "Lower beta if the drift is unwanted."),
    "u_entropy": ("the entropy bonus", "Lower entropy_coef if the drift is unwanted."),
    "u_clip": ("ratio clipping", "Change epsilon and epsilon_high, or lower num_iterations."),
}


def length_faults(run: Run, books: Reconciliation, forces: Forces | None) -> Iterator[Diagnosis]:
    name = run.length
    cause, moved = books.selection[name], books.movement[name].total
    bias = cause.length_bias
    biased = (
        bias is not None
        and bias.excludes_zero(RATE)
        and abs(bias.value) > SMALLEST_BIAS * abs(cause.mean.value)
    )
    weighting = (
        "Set mask_truncated_completions=False, or raise max_completion_length."
        if run.config.get("mask_truncated_completions")
        else 'Set loss_type="dapo" or "dr_grpo", which weight every token alike.'
    )
    favoured = cause.mean.excludes_zero() and cause.mean.value * moved.value > 0
    behind = None
    if bias and biased and bias.value * moved.value > 0:
        behind = f"The loss's weighting of rollouts selects on it by {bias}.", weighting
    elif forces:
        behind = _steady_force(forces, run.names.index(name), moved.value)
    elif moved.excludes_zero(RATE):
        behind = "Without probes the force behind it is unknown.", "Record the run with probes."

    if behind and moved.excludes_zero() and not favoured:
        yield Diagnosis(
            "length_drift",
            (name,),
            f"Completions are getting {'longer' if moved.value > 0 else 'shorter'} although no "
            "reward favours that.",
            f"{name} moved by {moved}, while the rewards select on it by {cause.mean}. {behind[0]}",
            behind[1],
        )
    elif bias and biased:
        yield Diagnosis(
            "length_bias",
            (name,),
            f"The loss itself favours {'longer' if bias.value > 0 else 'shorter'} completions.",
            f"Its weighting of rollouts adds {bias} to the rewards' selection on {name}, which is "
            f"{cause.mean}.",
            weighting,
        )


def _steady_force(forces: Forces, feature: int, direction: float) -> tuple[str, str] | None:
    """The strongest term that pushed this way throughout, rather than by a random walk."""
    series = {term: forces.terms[term][:, feature] for term in _CAUSES}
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
    label, remedy = _CAUSES.get(
        term,
        (
            "the policy gradient, through weights that length shares with what is rewarded,",
            "Add a small length reward the other way if the drift is unwanted.",
        ),
    )
    return f"Over the probed updates {label} moved it by {totals[term]}.", remedy
