"""Lande's slope: observed movement regressed on the movement that G·C⁺·S predicts."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import linalg

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.reconcile.forces import WARM_UP, Forces
from reward_lens.record.settings import Optimizer
from reward_lens.result import Result, bullets
from reward_lens.stats.arithmetic import divide, running_total
from reward_lens.stats.estimates import (
    UNKNOWN,
    Estimate,
    block_bootstrap,
    block_labels,
    jackknife_ratio,
)
from reward_lens.wording import books as wording
from reward_lens.wording.notes import say

FEWEST_SPANS = 6
PERMUTATIONS = 199


@dataclass(frozen=True, repr=False)
class Lande(Result):
    """The slope is 1 when G and the features' selection predict what happened.

    Attributes:
        slope: With selection passed through the optimiser's momentum filter.
        raw_slope: With each span's own selection only.
        null: The slope's mean and 95% range when the spans are paired at random. Steady selection
            keeps it above 0, so `p_value` tests only whether the timing is predicted too.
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


def paired_lande(forces: Forces) -> Lande:
    run, updates = forces.run, forces.run.updates
    is_trusted = np.array([probe.flag is None for probe in forces.probes])
    kept = forces.windows.independent & forces.settled & is_trusted
    if (count := int(kept.sum())) < FEWEST_SPANS:
        reason = say("few_independent", fewest=FEWEST_SPANS, warm_up=WARM_UP, count=count)
        return absent(reason, count)
    filtered = _filtered(run, _clipped_selection(run, forces.basis))
    moved = running_total(updates.learning_rate[:, None] * filtered)
    direct = np.matvec(forces.inverse, moved[forces.updates[:, 1]] - moved[forces.updates[:, 0]])
    fit, raw = (_corrected_fit(forces, kept, beta) for beta in (direct, forces.direct))
    if math.isnan(fit.slope.value):
        return absent(say("unclear_metric"), count)
    return _result(fit, raw.slope, divide(forces.observed[kept], run.spread), independent=True)


def _corrected_fit(forces: Forces, kept: np.ndarray, direct: np.ndarray) -> Regression:
    """Σ x·y / Σ |x|² for x = G·β, with each feature scaled by its spread.

    Noise in G adds to |x|², and would pull the slope towards 0. Products of predictions from
    different probes' G_t leave it out. Each block of probes is then dropped in turn, both as spans
    and as sources of G, so that the interval counts that noise as well.
    """
    blocks, spread = block_labels(len(kept)), forces.run.spread
    each = divide(forces.each_prediction(direct)[kept], spread)
    observed, squares = divide(forces.observed[kept], spread), np.vecdot(each, each)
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


def rung_0_prediction(run: Run) -> np.ndarray:
    """ηS between each batch and the next, shape (batches − 1, features)."""
    moved = running_total(run.updates.learning_rate[:, None] * _clipped_selection(run, run.centred))
    return np.diff(moved[np.searchsorted(run.updates.steps, run.steps, "right")], axis=0)


def batch_lande(run: Run, means: BatchMeans) -> Lande:
    if run.states_drift:
        return absent(say("needs_budget"), 0)
    if not len(run.updates):
        return absent(say("no_step_size"), 0)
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
    return _result(Regression(slope, x, np.sum(x * x)), slope, y, independent=False)


def _clipped_selection(run: Run, basis: np.ndarray) -> np.ndarray:
    """Cov(a, f) for each update, times its gradient-norm clip factor."""
    return run.updates.clip[:, None] * run.weighted_sums(run.advantage[:, None] * basis)


def _filtered(run: Run, series: np.ndarray) -> np.ndarray:
    """Each update's value under the momentum of its own stretch."""
    filtered = series.copy()
    for step, settings in run.frame.settings.items():
        if settings.optimizer:
            later = run.updates.steps > step
            filtered[later] = _momentum(series, settings.optimizer)[later]
    return filtered


def _momentum(series: np.ndarray, optimizer: Optimizer) -> np.ndarray:
    """Pass a series of gradients through the optimiser's first-moment filter."""
    decay = optimizer.momentum
    # m_t − decay·m_(t−1) = g_t. scipy.signal would add half a second to every command's start.
    bands = np.outer([1, -decay], np.ones(len(series)))
    summed = linalg.solve_banded((1, 0), bands, series, check_finite=False)
    if optimizer.name in ("Adam", "AdamW"):
        return summed * (1 - decay) / (1 - decay ** np.arange(1, len(series) + 1))[:, None]
    summed *= 1 - (optimizer.dampening if decay else 0)
    return series + decay * summed if optimizer.nesterov else summed


def _result(fit: Regression, raw: Estimate, observed: np.ndarray, independent: bool) -> Lande:
    rng, spans = np.random.default_rng(0), len(observed)
    orders = (rng.permutation(spans) for _ in range(PERMUTATIONS))
    shuffled = np.array([np.vdot(fit.predicted, observed[order]) for order in orders]) / fit.squares
    low, high = np.quantile(shuffled, (0.025, 0.975)).tolist()
    null = Estimate(float(shuffled.mean()), float(shuffled.std()), low, high)
    p_value = (1 + np.count_nonzero(shuffled >= fit.slope.value)) / (1 + PERMUTATIONS)
    points = np.stack([fit.predicted, observed])
    return Lande(
        slope=fit.slope,
        raw_slope=raw,
        null=null,
        p_value=p_value,
        independent=independent,
        spans=spans,
        _points=points,
    )


def absent(reason: str, spans: int) -> Lande:
    return Lande(
        slope=UNKNOWN,
        raw_slope=UNKNOWN,
        null=UNKNOWN,
        p_value=math.nan,
        independent=False,
        spans=spans,
        absent=reason,
    )
