"""Lande's slope: observed movement regressed on the movement that G·C⁺·S predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.reconcile import momentum
from reward_lens.measure.reconcile.credit import Force
from reward_lens.measure.reconcile.forces import WARM_UP, Forces
from reward_lens.result import Result, bullets
from reward_lens.stats.arithmetic import divide, running_total
from reward_lens.stats.estimates import (
    UNKNOWN,
    Estimate,
    block_bootstrap,
    block_labels,
    jackknife_ratio,
    satterthwaite,
)
from reward_lens.stats.groups import Groups
from reward_lens.wording import books as wording
from reward_lens.wording.notes import say

FEWEST_SPANS = 6
FEWEST_BLOCKS = 8
SHORTEST_BLOCK = 40  # updates, so that momentum carries little from one block into the next


@dataclass(frozen=True, repr=False)
class Lande(Result):
    """The slope is 1 when G and the features' selection predict what happened.

    Attributes:
        slope: With selection passed through the optimiser's momentum filter.
        raw_slope: With each span's own selection only.
        null: The slope's mean and 95% range if the probes' scores are shuffled within groups, so
            that the update has nothing to do with the features. `p_value` tests against it.
        independent: Whether G was measured apart from the movement. False at rung 0.
        absent: Why there is no slope.
    """

    slope: Estimate
    raw_slope: Estimate
    null: Estimate
    p_value: float
    independent: bool
    spans: int
    absent: str | None = None
    # Predicted and observed movement in units of each feature's spread, shape (2, spans, features).
    _points: np.ndarray = field(default_factory=lambda: np.zeros((2, 0, 0)), compare=False)

    @property
    def points(self) -> np.ndarray:
        return self._points

    @property
    def summary(self) -> str:
        return wording.lande(self)

    def __str__(self) -> str:
        return bullets([self.summary])


class Regression(NamedTuple):
    slope: Estimate
    predicted: np.ndarray  # in units of each feature's spread
    squares: float  # the slope's denominator


def paired_lande(forces: Forces, loss_terms: Sequence[Force] = ()) -> Lande:
    """What the `loss_terms` moved is no work of selection, and is taken off the movement first."""
    run = forces.run
    is_trusted = np.array([probe.flag is None for probe in forces.probes])
    kept = forces.windows.independent & forces.settled & is_trusted
    if (count := int(kept.sum())) < FEWEST_SPANS:
        reason = say("few_independent", fewest=FEWEST_SPANS, warm_up=WARM_UP, count=count)
        return absent(reason, count)
    selected = momentum.stepped(run, _clipped_selection(run, forces.basis))
    direct = np.matvec(forces.inverse, _by_span(forces, selected))
    moved = forces.observed - sum(_by_span(forces, term.steps()) for term in loss_terms)
    observed = divide(moved[kept], run.spread)
    fit, raw = (_corrected_fit(forces, kept, beta, observed) for beta in (direct, forces.direct))
    if math.isnan(fit.slope.value):
        return absent(say("unclear_metric"), count)
    slope, null = _widened(forces, kept, fit, loss_terms), _null(forces, kept, fit)
    return Lande(
        slope=slope,
        raw_slope=_widened(forces, kept, raw, loss_terms),
        null=null,
        p_value=float(special.ndtr(-divide(np.array(slope.value), null.stderr))),
        independent=True,
        spans=count,
        _points=np.stack([fit.predicted, observed]),
    )


def _by_span(forces: Forces, by_update: np.ndarray) -> np.ndarray:
    return np.diff(running_total(by_update)[forces.updates], axis=1)[:, 0]


def _corrected_fit(
    forces: Forces, kept: np.ndarray, direct: np.ndarray, observed: np.ndarray
) -> Regression:
    """Σ x·y / Σ |x|² for x = G·β, with each feature scaled by its spread.

    Noise in G adds to |x|², and would pull the slope towards 0. Products of predictions from
    different probes' G_t leave it out. Each block of probes is then dropped in turn, both as spans
    and as sources of G, so that the interval counts that noise as well.
    """
    blocks = _blocks(forces)
    each = divide(forces.each_prediction(direct)[kept], forces.run.spread)
    squares = np.vecdot(each, each)
    is_source, own = forces.windows.is_source[kept], blocks[kept]
    offsets = blocks[forces.windows.near[kept]] - own[:, None]

    def sums(used: np.ndarray) -> np.ndarray:
        """Each span's part in the top and the bottom, with G from these sources."""
        count, totals = used.sum(1), np.vecmat(used, each)
        top = divide(np.vecdot(totals, observed), count * (count > 1))
        bottom = divide(np.vecdot(totals, totals) - np.vecdot(used, squares), count * (count - 1))
        return np.column_stack([top, bottom])

    whole, losses = sums(is_source), np.zeros((blocks[-1] + 1, 2))
    for offset in np.union1d(offsets, 0):
        lost = whole - sums(is_source & (offsets != offset)) if offset else whole
        np.add.at(losses, (own + offset).clip(0, blocks[-1]), lost)
    total, predicted = whole.sum(0), each.sum(1) / is_source.sum(1)[:, None]
    return Regression(jackknife_ratio(total, total - losses), predicted, total[1])


def _blocks(forces: Forces) -> np.ndarray:
    spans, updates = len(forces.probes), np.ptp(forces.updates)
    count = min(block_labels(spans)[-1] + 1, max(FEWEST_BLOCKS, updates // SHORTEST_BLOCK))
    return np.arange(spans) * count // spans


def _widened(forces: Forces, kept: np.ndarray, fit: Regression, terms: Sequence[Force]) -> Estimate:
    """With the error of taking a loss term's few probes for all the updates."""
    edges = np.zeros((len(forces.run.updates) + 1, len(forces.run.names)))
    leverage = divide(fit.predicted, forces.run.spread * fit.squares)
    edges[forces.updates[kept, 0]] += leverage
    edges[forces.updates[kept, 1]] -= leverage
    errors = [fit.slope, *(term.unprobed(edges.cumsum(0)[:-1]) for term in terms)]
    variances = np.array([error.stderr**2 for error in errors])
    dof = satterthwaite(variances, np.array([error._dof for error in errors]))
    return Estimate.of(fit.slope.value, variances.sum(), dof)


def _null(forces: Forces, kept: np.ndarray, fit: Regression) -> Estimate:
    """Shuffled within a group, Σ δ·ψ has mean 0 and variance Σδ² Σψ² / (n − 1), both centred."""
    run, spans = forces.run, np.flatnonzero(kept).tolist()
    rows = [forces.rows[span] for span in spans]
    gain = np.concatenate([forces.probes[s].gain[: len(forces.rows[s])] for s in spans])
    span, row = np.repeat(np.arange(len(rows)), list(map(len, rows))), np.concatenate(rows)
    groups = Groups(run.groups.index[row])
    dof = np.bincount(span[groups.starts], groups.sizes - 1)
    presence = run.presence[run.by_step.index[run.groups.index[[each[0] for each in rows]]]]
    leverage = divide(fit.predicted, run.spread * fit.squares * presence * dof[:, None])
    weight = np.vecdot(run.centred[row], leverage[span])
    squares = groups.sum(groups.centre(gain) ** 2) * groups.sum(weight**2)
    return Estimate.of(0, divide(squares, groups.sizes - 1).sum())


def rung_0_prediction(run: Run) -> np.ndarray:
    """ηS between each batch and the next, shape (batches − 1, features)."""
    moved = running_total(run.updates.learning_rate[:, None] * _clipped_selection(run, run.centred))
    return np.diff(moved[np.searchsorted(run.updates.steps, run.steps, "right")], axis=0)


def batch_lande(run: Run, means: BatchMeans) -> Lande:
    if run.states_drift:
        return absent(say("needs_budget"), 0)
    if not run.updates.are_weighted:
        return absent(say("unweighted" if len(run.updates) else "no_step_size"), 0)
    predicted = rung_0_prediction(run)
    if len(predicted) < FEWEST_SPANS:
        return absent(say("needs_batches", fewest=FEWEST_SPANS + 1), len(predicted))
    observed = np.diff(means.mean, axis=0)
    x = divide(np.where(np.isnan(observed), 0, predicted), run.spread)
    y = divide(np.nan_to_num(observed), run.spread)
    if not x.any():
        return absent(say("none_predicted"), len(x))
    sums = np.column_stack([np.sum(x * y, axis=1), np.sum(x * x, axis=1)])
    slope = block_bootstrap(sums, lambda top, bottom: divide(top, bottom, np.nan))
    return replace(absent(None, len(x)), slope=slope, raw_slope=slope, _points=np.stack([x, y]))


def _clipped_selection(run: Run, basis: np.ndarray) -> np.ndarray:
    """Cov(a, f) for each update, times its gradient-norm clip factor."""
    return run.updates.clip[:, None] * run.weighted_sums(run.advantage[:, None] * basis)


def absent(reason: str | None, spans: int) -> Lande:
    return Lande(
        slope=UNKNOWN,
        raw_slope=UNKNOWN,
        null=UNKNOWN,
        p_value=math.nan,
        independent=False,
        spans=spans,
        absent=reason,
    )
