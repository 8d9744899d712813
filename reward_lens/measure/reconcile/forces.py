"""The prediction η·G·C⁺·S and each reward's push, for every span whose probe has a kernel."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reward_lens.measure.frame.probes import Probe
from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.paired import Sampled, from_groups, observed_change
from reward_lens.stats.arithmetic import running_total
from reward_lens.stats.estimates import Estimate, inverse_covariance, satterthwaite

NEIGHBOUR_PROBES = 25
FEWEST_NEIGHBOURS = 3
WARM_UP = 10  # updates over which an adaptive optimiser's G falls severalfold


class Columns(NamedTuple):
    """The batch that a span trained on."""

    rows: slice
    dof: int  # m
    weights: np.ndarray  # Σ_u η_u w_ub for each rollout b


class Windows(NamedTuple):
    """For each span, the others that supply its G. It is `independent` if they share no batch."""

    near: np.ndarray  # shape (spans, neighbours)
    is_source: np.ndarray  # which of those
    independent: np.ndarray


class Forces:
    """Arrays with spans along axis 0. A span runs from one fresh batch to the next.

    Attributes:
        updates: Each span's first update, and the one after its last.
        age: How many gradients an adaptive optimiser had seen before each span.
        rows: The fresh rollouts that each span's kernel covers.
        metrics: G_t = Φ′ᵀ K Φ / (m m′).
        pushes: The response to the plain policy gradient, and then to each reward's part of it.
        selection, direct: η·S and η·β.
    """

    def __init__(self, run: Run, probes: Sequence[Probe]) -> None:
        self.run, self.probes, self.basis = run, probes, training_basis(run)
        ends = np.array([(probe.start, probe.stop) for probe in probes])
        self.updates = np.searchsorted(run.updates.steps, ends, "right")
        self._batch = run.batch_at(ends[:, 0])
        adaptive = any(s.optimizer and s.optimizer.name != "SGD" for s in run.every_setting)
        taken = running_total(run.updates.had_gradient)
        self.age = taken[self.updates[:, 0]] if adaptive else np.full(len(probes), np.inf)
        self.settled = self.age >= WARM_UP

        advantages = np.column_stack([run.advantage, *run.parts.values()])
        self.rows, metrics, pushes, observed, selection = [], [], [], [], []
        for span, probe in enumerate(probes):
            kernel = probe.kernel
            rows, dof, weights = self.columns(span, kernel.shape[1])
            basis, pulls = self.basis[rows], weights[:, None] * advantages[rows]
            responses = run.contributions(probe.first_row, kernel @ np.hstack([basis / dof, pulls]))
            self.rows.append(probe.first_row + np.arange(len(kernel)))
            metrics.append(responses[:, : len(run.names)].mean(0).T)
            pushes.append(responses[:, len(run.names) :].copy())
            observed.append(observed_change(run, probe, len(kernel)).mean(0))
            selection.append(pulls[:, 0] @ basis)
        self.metrics, self.observed = np.array(metrics), np.array(observed)
        self.pushes = from_groups(pushes)
        self.inverse, self.windows = self._inverses(), self._windows()
        self.selection = np.array(selection)
        self.direct = np.matvec(self.inverse, self.selection)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.each_prediction(self.direct).sum(1) / self.windows.is_source.sum(1)[:, None]

    def each_prediction(self, direct: np.ndarray) -> np.ndarray:
        """G_t·β with the G_t of each source in turn, shape (spans, neighbours, features)."""
        each = [np.matvec(self.metrics[near], direct) for near in self.windows.near.T]
        return np.stack(each, 1) * self.windows.is_source[..., None]

    def by_reward(self, feature: int) -> dict[str, Estimate]:
        """Each reward's immediate push, summed over the spans."""
        parts = enumerate(self.run.parts, 1)
        return {name: total(self.pushes, part, feature) for part, name in parts}

    def columns(self, span: int, count: int) -> Columns:
        first, index = self.probes[span].first_column, self.run.groups.index
        entries = slice(*self._weights.indptr[span : span + 2])
        places = self._weights.indices[entries] - first
        is_own = (places >= 0) & (places < count)
        weights = np.bincount(places[is_own], self._weights.data[entries][is_own], count)
        groups = index[first + count - 1] - index[first] + 1
        return Columns(slice(first, first + count), count - groups, weights)

    @cached_property
    def _weights(self) -> sparse.csr_array:
        """Σ_u η_u w_ub, shape (spans, rollouts)."""
        updates = self.run.updates
        own = np.concatenate([np.arange(*ends) for ends in self.updates])
        bounds = np.append(0, np.cumsum(np.diff(self.updates)))
        shape = len(self.probes), len(updates)
        return sparse.csr_array((updates.rate[own], own, bounds), shape) @ updates.loss_weights

    def _inverses(self) -> np.ndarray:
        """C⁺ over all the batches that each span's neighbours reach."""
        run, batch, spans = self.run, self._batch, np.arange(len(self.probes))
        edges = run.groups.bounds[run.by_step.bounds]
        dof = running_total(run.by_step.sum(run.groups.sizes - 1))
        # Φᵀ Φ up to each probed batch, so that any window's C is one subtraction.
        marks = np.unique(np.concatenate([batch, batch + 1]))
        blocks = (self.basis[a:b] for a, b in zip(edges[marks], edges[marks[1:]], strict=False))
        grams = running_total(np.array([block.T @ block for block in blocks]))
        low = batch[np.maximum(spans - NEIGHBOUR_PROBES, 0)]
        high = batch[np.minimum(spans + NEIGHBOUR_PROBES, spans[-1])] + 1
        within = grams[marks.searchsorted(high)] - grams[marks.searchsorted(low)]
        return inverse_covariance(within / (dof[high] - dof[low])[:, None, None])

    def _windows(self) -> Windows:
        spans = np.arange(len(self.probes))
        reach = spans[:, None] + np.arange(-NEIGHBOUR_PROBES, NEIGHBOUR_PROBES + 1)
        near = reach.clip(0, spans[-1])
        exists = near == reach
        apart = exists & (np.abs(self._batch[near] - self._batch[:, None]) > 1)
        settled = apart & self.settled[near]
        independent = settled.sum(1) >= FEWEST_NEIGHBOURS
        otherwise = np.where(apart.any(1, keepdims=True), apart, exists)
        return Windows(near, np.where(independent[:, None], settled, otherwise), independent)


def total(series: Sampled, *place: int) -> Estimate:
    """One entry of the series, summed over the spans."""
    value, variance = (np.moveaxis(each, 0, -1)[place] for each in (series.value, series.variance))
    return Estimate.of(value.sum(), variance.sum(), satterthwaite(variance, series.dof))


def training_basis(run: Run) -> np.ndarray:
    """Φ, without the rollouts that have no advantage or no weight in the loss.

    Those send no gradient, so a probe may not have scored them. An adaptive optimiser has not
    scaled their coordinates either, and their entries of the kernel can be far too large.
    """
    return run.centred * ((run.advantage != 0) & ~run.updates.is_left_out)[:, None]


def measure_forces(run: Run, probes: Sequence[Probe]) -> Forces | None:
    """None when no probe has a kernel."""
    with_kernel = [probe for probe in probes if probe.has_kernel]
    return Forces(run, with_kernel) if with_kernel else None
