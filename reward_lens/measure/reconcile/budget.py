"""Each feature's budget: its terms, and the verdict on whether they add up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.reconcile import closure
from reward_lens.measure.reconcile.closure import Outcome, Verdict
from reward_lens.measure.reconcile.terms import DIRECTION_OF, TERMS, Terms, terms_of
from reward_lens.result import Result, arrow_table, bullets, sections, table
from reward_lens.stats.arithmetic import rms, running_total
from reward_lens.stats.estimates import UNKNOWN, ZERO, Estimate, satterthwaite, t_quantile
from reward_lens.wording import books as wording
from reward_lens.wording.notes import say

# Rounding of the gradients, as a share of the terms that they add up to.
ROUNDING = {"float32": 1e-4, "16-bit": 0.01}
_MAY_BE_ZERO = ("u_stale", "u_clip", "u_KL", "u_entropy")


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
        remedy: If it is undetermined, why, and what to change.
        ratio: Var(ρ) over the variance composed from the terms.
        detectable_u: The smallest extra term, per span, that the test would catch 9 times in 10.
        sum_of_squares: Σu², which ignores the terms' covariances.
        dof: Welch-Satterthwaite degrees of freedom of Σu².
        by_reward: The immediate response to each reward function, over every probed span.
    """

    verdict: Verdict
    remedy: str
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

    _sentences = ("summary",)

    @property
    def summary(self) -> str:
        """The verdict as a sentence, with what it does and does not show."""
        return wording.budget(self)

    def to_table(self) -> pa.Table:
        rows = ({"term": name, "u": t.u, "total": t.total} for name, t in self.terms.items())
        return arrow_table(rows)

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


def paired_budget(measured: Terms, feature: int, doubt: str | None) -> FeatureClosure:
    run = measured.run
    series = {name: values[:, feature] for name, values in measured.values.items()}
    predicted = measured.predicted[:, feature]
    terms = {name: Term(rms(series[name]), measured.total(name, feature)) for name in series}
    for name in _MAY_BE_ZERO:
        if name not in measured.stored:
            when_probed = Term(0.0, ZERO, zero=say("when_probed", reason=say(f"zero_{name}")))
            terms[name] = _zero_terms(run).get(name, when_probed)
    if not any(probe.has_both_ends for probe in measured.probes):
        terms["u_curv"] = Term(0.0, ZERO, zero=say("zero_u_curv"))
    if "u_value" in series and not measured.values["u_value"].any():
        terms["u_value"] = Term(0.0, ZERO, zero=say("zero_u_value"))

    is_low = any(settings.short_arithmetic for settings in run.every_setting)
    gross = np.abs(measured.policy_gradient[:, feature]) + sum(
        np.abs(series[name]) for name in (*DIRECTION_OF, "u_MC") if name in series
    )
    tolerance = max(
        closure.TOLERANCE * rms(predicted), ROUNDING["16-bit" if is_low else "float32"] * rms(gross)
    )
    observed, composed = measured.observed[:, feature], np.sum(list(series.values()), axis=0)
    if not run.spread[feature]:
        outcome = closure.undetermined(say("nothing_selects"))
    elif not gross.any() and not observed.any():
        outcome = closure.undetermined(say("nothing_moved"))
    else:
        outcome = closure.paired_closure(observed - predicted, composed, tolerance, len(run.names))
    is_blind = outcome.detectable_u > max(rms(predicted), rms(observed))
    outcome = outcome.doubted(doubt or (say("blind_to_rounding") if is_blind else None))
    total = measured.total("observed", feature)
    return _budget(outcome, terms, predicted, total, measured.forces.by_reward(feature))


def why_no_forces(run: Run) -> str:
    return run.settings.no_budget or say("not_yet_probed" if len(run.updates) else "rollouts_alone")


def batch_budget(
    run: Run,
    means: BatchMeans,
    predicted: np.ndarray,
    observed: Estimate,
    feature: int,
    doubt: str | None,
) -> FeatureClosure:
    """The budget at rung 0, where G = C and the prediction for each batch-to-batch span is ηS."""
    by_group = means.by_group[:, feature]
    present = by_group[~np.isnan(by_group)]
    varying = np.count_nonzero(present != np.median(present)) if len(present) else 0
    if not run.updates.are_weighted:
        predicted = np.full(1, np.nan)
        outcome = closure.undetermined(say("unweighted" if len(run.updates) else "no_prediction"))
    elif varying < closure.FEWEST_VARYING_GROUPS:
        outcome = closure.undetermined(say("rarely_varies"))
    else:
        level = by_group - running_total(predicted)[run.by_step.index]
        outcome = closure.batch_closure(level, run.by_step.index, len(run.names))
    reason = why_no_forces(run)
    is_blind = outcome.detectable_u > rms(predicted)
    outcome = outcome.doubted(doubt or (say("blind_batches", reason=reason) if is_blind else None))
    terms = {name: Term(math.nan, UNKNOWN, absent=reason) for name in TERMS}
    terms |= _zero_terms(run) if run.updates.are_weighted else {}
    noise = Estimate(
        0.0, observed.stderr, observed.low - observed.value, observed.high - observed.value
    )
    terms["u_MC"] = Term(math.sqrt(outcome.composed_variance), noise)
    return _budget(outcome, terms, predicted, observed, {})


def unmeasured_budget(run: Run, reason: str, observed: Estimate) -> FeatureClosure:
    """Batch means cannot stand in for probes where they move with the states too."""
    terms = {name: Term(math.nan, UNKNOWN, absent=reason) for name in terms_of(run)}
    terms |= {} if run.settings.no_probes else _zero_terms(run)
    return _budget(closure.undetermined(reason), terms, np.full(1, np.nan), observed, {})


def _zero_terms(run: Run) -> dict[str, Term]:
    """The terms that the updates table alone shows to be exactly 0."""
    updates, every = run.updates, run.every_setting
    if not len(updates):
        return {}
    on_policy = not (updates.column("staleness").any() or any(s.sampled_apart for s in every))
    unmasked = not any(s.masks_tokens or (s.always_clips and not on_policy) for s in every)
    # A loss without a clip fraction leaves NaN here, and has no clipping.
    unclipped = not np.nan_to_num(updates.column("clip_fraction")).any()
    holds = {
        "u_stale": on_policy,
        "u_clip": unmasked and unclipped,
        "u_KL": not updates.column("kl_coef").any(),
        "u_entropy": not updates.column("entropy_coef").any(),
    }
    return {name: Term(0.0, ZERO, zero=say(f"zero_{name}")) for name in holds if holds[name]}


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
        verdict=verdict,
        remedy=outcome.remedy,
        ratio=outcome.ratio,
        detectable_u=outcome.detectable_u,
        predicted_rms=rms(predicted),
        unexplained_rms=outcome.unexplained_rms,
        predicted=float(predicted.sum()),
        observed=observed,
        terms=terms,
        composed_variance=outcome.composed_variance,
        sum_of_squares=float(squares.sum()),
        dof=dof,
        coverage_factor=t_quantile(0.975, dof),
        by_reward=by_reward,
    )
