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
    leverage: np.ndarray  # the slope's change for each unit that a span moves a feature


def paired_lande(forces: Forces, loss_terms: Sequence[Force] = ()) -> Lande:
    """What the `loss_terms` moved is no work of selection, and is taken off the movement first."""
    run = forces.run
    is_trusted = np.array([probe.flag is None for probe in forces.probes])
    kept = forces.windows.independent & forces.settled & is_trusted
    if (count := int(kept.sum())) < FEWEST_SPANS:
        reason = say("few_independent", fewest=FEWEST_SPANS, warm_up=WARM_UP, count=count)
        return absent(reason, count)
    # Both sides see the update through the same rollouts, so any of them will do. A loss term's
    # part is of the whole batch.
    if not loss_terms and any(probe.chance.min() < 1 for probe in forces.probes):
        forces = Forces(run, [probe.evened() for probe in forces.probes])
    selected = momentum.stepped(run, _clipped_selection(run, forces.basis))
    moved = forces.observed - sum(_by_span(forces, term.steps()) for term in loss_terms)
    fit, raw = (
        _fit(forces, kept, selection, moved, loss_terms)
        for selection in (_by_span(forces, selected), forces.selection)
    )
    if math.isnan(fit.slope.value):
        return absent(say("unclear_metric"), count)
    null = _null(forces, kept, fit)
    return Lande(
        slope=fit.slope,
        raw_slope=raw.slope,
        null=null,
        p_value=float(special.ndtr(-divide(np.array(fit.slope.value), null.stderr))),
        independent=True,
        spans=count,
        _points=np.stack([fit.predicted, divide(moved[kept], run.spread)]),
    )


def _by_span(forces: Forces, by_update: np.ndarray) -> np.ndarray:
    return np.diff(running_total(by_update)[forces.updates], axis=1)[:, 0]


def _fit(
    forces: Forces,
    kept: np.ndarray,
    selection: np.ndarray,
    moved: np.ndarray,
    terms: Sequence[Force],
) -> Regression:
    """Σ S·y / Σ S·x for x = G·C⁺·S, with each feature scaled by its spread.

    S is an instrument for x. Noise in G then only averages out, where in Σ |x|² it would add up.
    Each block of probes is dropped in turn, both as spans and as sources of G, so that the interval
    counts that noise as well.
    """
    spread, blocks = forces.run.spread, _blocks(forces)
    weights = divide(selection[kept], spread**2)
    each = forces.each_prediction(np.matvec(forces.inverse, selection))[kept]
    tops, bottoms = np.vecdot(weights, moved[kept]), np.matvec(each, weights)
    is_source, own = forces.windows.is_source[kept], blocks[kept]
    offsets = blocks[forces.windows.near[kept]] - own[:, None]

    def sums(used: np.ndarray) -> np.ndarray:
        """Each span's part in the top and the bottom, with G from these sources."""
        count = used.sum(1)
        return np.column_stack([tops * (count > 0), divide(np.vecdot(used, bottoms), count)])

    whole, losses = sums(is_source), np.zeros((blocks[-1] + 1, 2))
    for offset in np.union1d(offsets, 0):
        lost = whole - sums(is_source & (offsets != offset)) if offset else whole
        np.add.at(losses, (own + offset).clip(0, blocks[-1]), lost)
    total = whole.sum(0)
    unprobed = [term.unprobed(_by_update(forces, kept, weights)) for term in terms]
    predicted = divide(each.sum(1) / is_source.sum(1)[:, None], spread)
    slope = jackknife_ratio(total, total - losses, unprobed)
    return Regression(slope, predicted, divide(weights, total[1]))


def _blocks(forces: Forces) -> np.ndarray:
    spans, updates = len(forces.probes), np.ptp(forces.updates)
    count = min(block_labels(spans)[-1] + 1, max(FEWEST_BLOCKS, updates // SHORTEST_BLOCK))
    return np.arange(spans) * count // spans


def _by_update(forces: Forces, kept: np.ndarray, by_span: np.ndarray) -> np.ndarray:
    edges = np.zeros((len(forces.run.updates) + 1, len(forces.run.names)))
    edges[forces.updates[kept, 0]] += by_span
    edges[forces.updates[kept, 1]] -= by_span
    return edges.cumsum(0)[:-1]


def _null(forces: Forces, kept: np.ndarray, fit: Regression) -> Estimate:
    """Shuffled within a group, Σ δ·ψ has mean 0 and variance Σδ² Σψ² / (n − 1), both centred."""
    run, spans = forces.run, np.flatnonzero(kept).tolist()
    rows = [forces.rows[span] for span in spans]
    gain = np.concatenate([forces.probes[s].gain[: len(forces.rows[s])] for s in spans])
    span, row = np.repeat(np.arange(len(rows)), list(map(len, rows))), np.concatenate(rows)
    groups = Groups(run.groups.index[row])
    dof = np.bincount(span[groups.starts], groups.sizes - 1)
    presence = run.presence[run.by_step.index[run.groups.index[[each[0] for each in rows]]]]
    leverage = divide(fit.leverage, presence * dof[:, None])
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
