"""Each feature's budget: its nine terms, and the verdict on whether they add up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reward_lens.measure.reconcile import closure
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.reconcile.closure import Outcome, Verdict
from reward_lens.measure.reconcile.forces import DIRECTION_OF, TERMS, Forces, terms_of
from reward_lens.measure.frame.run import Run
from reward_lens.stats.estimates import (
    UNKNOWN,
    ZERO,
    Estimate,
    rms,
    running_total,
    satterthwaite,
    t_quantile,
)
from reward_lens.result import Result, bullets, sections, table

# Rounding of the gradients, as a share of the terms that they add up to.
ROUNDING = {"float32": 1e-4, "16-bit": 0.01}
_WHY_ZERO = {
    "u_stale": "Every update used a batch sampled from its own weights.",
    "u_clip": "No ratio was clipped and no token was masked out of the loss.",
    "u_KL": "The loss had no KL penalty.",
    "u_entropy": "The loss had no entropy bonus.",
}


@dataclass(frozen=True, repr=False)
class Term(Result):
    """One signed response: `u` is its root-mean-square size per span, `total` its sum.

    `absent` is the reason it was not measured, and `zero` the reason it is exactly 0.
    """

    u: float
    total: Estimate
    absent: str | None = None
    zero: str | None = None

    def __str__(self) -> str:
        if self.absent or self.zero:
            return f"absent. {self.absent}" if self.absent else f"0. {self.zero}"
        return f"{self.total}, {self.u:.3g} a span"


@dataclass(frozen=True, repr=False)
class FeatureClosure(Result):
    """One feature's budget, over the probed spans or, on the batch route, over every batch.

    Attributes:
        summary: The verdict as a sentence, with what it does and does not show.
        ratio: Var(ρ) over the variance composed from the terms.
        detectable_u: The smallest extra term, per span, that the test would catch 9 times in 10.
        sum_of_squares: Σu², which ignores the terms' covariances.
        dof: Welch-Satterthwaite degrees of freedom of Σu².
        by_reward: The plain policy gradient's response, split by reward function.
    """

    verdict: Verdict
    summary: str
    ratio: Estimate
    detectable_u: float
    predicted_rms: float
    unexplained_rms: float
    predicted: float
    observed: Estimate
    terms: Mapping[str, Term]
    composed_variance: float
    sum_of_squares: float
    dof: float
    coverage_factor: float
    by_reward: Mapping[str, Estimate]

    @property
    def label(self) -> str:
        blind = self.verdict == "closed" and self.detectable_u > self.predicted_rms
        return "closed (could not have failed)" if blind else self.verdict

    def __str__(self) -> str:
        if math.isnan(self.predicted):
            return bullets([self.summary])
        rows = [
            ("observed", self.observed),
            ("predicted", f"{self.predicted:+.3g}, {self.predicted_rms:.3g} a span"),
            *self.terms.items(),
            ("unexplained", f"{self.unexplained_rms:.3g} a span"),
            ("detectable_u", f"{self.detectable_u:.3g} a span"),
            ("ratio", self.ratio),
            ("Σu²", f"{self.sum_of_squares:.3g}, composed {self.composed_variance:.3g}"),
            ("freedom", f"{self.dof:.3g}, coverage factor {self.coverage_factor:.3g}"),
        ]
        return sections(bullets([self.summary]), table(("", "total [95% interval]"), rows))


def paired_budget(forces: Forces, feature: int) -> FeatureClosure:
    run = forces.run
    series = {name: values[:, feature] for name, values in forces.terms.items()}
    predicted = forces.predicted[:, feature]
    terms = {name: Term(rms(series[name]), forces.total(name, feature)) for name in series}
    for name, reason in _WHY_ZERO.items():
        if not any(probe.has(DIRECTION_OF[name]) for probe in forces.probes):
            terms[name] = _zero_terms(run).get(name) or Term(
                0.0, ZERO, zero=f"When probed: {reason}"
            )

    if "u_value" in series and not forces.terms["u_value"].any():
        terms["u_value"] = Term(0.0, ZERO, zero="The value loss moves no layer of the policy.")

    types = {run.config.get("autocast"), *run.config.get("weight_types", ())}
    is_low = types & {"bf16", "fp16", "bfloat16", "float16"}
    gross = np.abs(forces.policy_gradient[:, feature]) + sum(
        np.abs(series[name]) for name in (*DIRECTION_OF, "u_MC") if name in series
    )
    tolerance = max(
        closure.TOLERANCE * rms(predicted), ROUNDING["16-bit" if is_low else "float32"] * rms(gross)
    )
    observed, composed = forces.observed[:, feature], np.sum(list(series.values()), axis=0)
    if not run.spread[feature]:
        outcome = closure.undetermined("It is constant within every group, so nothing selects it.")
    elif not gross.any() and not observed.any():
        outcome = closure.undetermined("Nothing moved it in any probed span. Set probe_every=1.")
    else:
        outcome = closure.paired_closure(observed - predicted, composed, tolerance, len(run.names))
    total = forces.total("observed", feature)
    return _budget(outcome, terms, predicted, total, forces.by_reward(feature))


def why_no_forces(run: Run) -> str:
    return run.config.get("no_budget") or "No span has been probed yet. Train for longer."


def batch_budget(
    run: Run, means: BatchMeans, predicted: np.ndarray, observed: Estimate, feature: int
) -> FeatureClosure:
    """The budget at rung 0, where G = C and the prediction for each batch-to-batch span is ηS."""
    by_group = means.by_group[:, feature]
    present = by_group[~np.isnan(by_group)]
    varying = np.count_nonzero(present != np.median(present)) if len(present) else 0
    if not len(run.updates):
        outcome = closure.undetermined("The record has no updates, so nothing is predicted.")
    elif varying < closure.FEWEST_VARYING_GROUPS:
        outcome = closure.undetermined("It varies in too few groups to test. Train for longer.")
    else:
        level = by_group - running_total(predicted)[run.batches.index]
        outcome = closure.batch_closure(level, run.batches.index, len(run.names))
    reason = why_no_forces(run)
    terms = {name: Term(math.nan, UNKNOWN, absent=reason) for name in TERMS} | _zero_terms(run)
    noise = Estimate(
        0.0, observed.stderr, observed.low - observed.value, observed.high - observed.value
    )
    terms["u_MC"] = Term(math.sqrt(outcome.composed_variance), noise)
    return _budget(outcome, terms, predicted, observed, {})


def unmeasured_budget(run: Run, reason: str, observed: Estimate) -> FeatureClosure:
    """Batch means cannot stand in for a control run's probes: they move with the states too."""
    terms = {name: Term(math.nan, UNKNOWN, absent=reason) for name in terms_of(run)}
    terms |= {} if run.config["no_probes"] else _zero_terms(run)
    return _budget(closure.undetermined(reason), terms, np.full(1, np.nan), observed, {})


def _zero_terms(run: Run) -> dict[str, Term]:
    """The terms that the updates table alone shows to be exactly 0."""
    updates, config = run.updates, run.config
    if not len(updates):
        return {}
    masks = config.get("top_entropy_quantile", 1), config.get("off_policy_mask_threshold")
    unmasked = masks == (1, None)
    on_policy = not updates.column("staleness").any() and not config.get("use_vllm")
    # A loss without a clip fraction leaves NaN here, and has no clipping.
    unclipped = not np.nan_to_num(updates.column("clip_fraction")).any()
    holds = {
        "u_stale": on_policy,
        "u_clip": unmasked and unclipped and (on_policy or config.get("loss_type") != "cispo"),
        "u_KL": not updates.column("kl_coef").any(),
        "u_entropy": not updates.column("entropy_coef").any(),
    }
    return {name: Term(0.0, ZERO, zero=_WHY_ZERO[name]) for name in holds if holds[name]}


def _budget(
    outcome: Outcome,
    terms: dict[str, Term],
    predicted: np.ndarray,
    observed: Estimate,
    by_reward: dict[str, Estimate],
) -> FeatureClosure:
    absent = [name for name, term in terms.items() if term.absent]
    verdict: Verdict = (
        outcome.finding if outcome.finding != "excess" else "incomplete" if absent else "unmodelled"
    )
    squares = np.nan_to_num([term.u**2 for term in terms.values()])
    dof = satterthwaite(squares, outcome.steps - 1) if outcome.steps else math.nan
    return FeatureClosure(
        verdict,
        _summary(verdict, outcome, rms(predicted), absent),
        outcome.ratio,
        outcome.detectable_u,
        rms(predicted),
        outcome.unexplained_rms,
        float(predicted.sum()),
        observed,
        terms,
        outcome.composed_variance,
        float(squares.sum()),
        dof,
        t_quantile(0.975, dof),
        by_reward,
    )


def _summary(verdict: Verdict, outcome: Outcome, predicted: float, absent: list[str]) -> str:
    sizes = (
        f"{outcome.unexplained_rms:.2g} a span is unexplained, against {predicted:.2g} predicted"
    )
    if verdict == "closed" and outcome.detectable_u > predicted:
        return (
            f"closed, but it could not have failed: the smallest term that the test would catch, "
            f"{outcome.detectable_u:.2g}, is above the prediction, {predicted:.2g}."
        )
    return {
        "closed": (
            "closed: batch means show no movement beyond the prediction."
            if absent
            else "closed: the update was rebuilt from known forces. Only Lande's slope tests G."
        ),
        "unmodelled": f"unmodelled: {sizes}. Look for an added loss term, an edit of .grad or "
        "something that changes the weights outside the optimiser.",
        "incomplete": f"incomplete: {sizes}, and {', '.join(absent)} were not measured.",
        "over": "over: batch means scatter less than their groups imply, so the batch route's "
        "intervals are too wide. Batches may be balanced by design.",
        "undetermined": f"undetermined: {outcome.remedy}",
    }[verdict]
