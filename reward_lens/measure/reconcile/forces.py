"""The prediction η·G·C⁺·S for each probed span, and the nine measured terms of its residual."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from reward_lens.measure.frame.probes import Probe
from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.paired import Sampled, from_groups, observed_change
from reward_lens.stats.arithmetic import running_total
from reward_lens.stats.estimates import Estimate, inverse_covariance, satterthwaite

TERMS = (
    "u_basis",
    "u_batch",
    "u_stale",
    "u_clip",
    "u_KL",
    "u_entropy",
    "u_momentum",
    "u_curv",
    "u_MC",
)
# The terms that have a stored direction of their own.
DIRECTION_OF = {
    "u_stale": "along_stale",
    "u_clip": "along_clip",
    "u_KL": "along_kl",
    "u_entropy": "along_entropy",
    "u_momentum": "along_momentum",
    "u_value": "along_value",  # only with a critic
}
NEIGHBOUR_PROBES = 25
FEWEST_NEIGHBOURS = 3
WARM_UP = 10  # updates over which an adaptive optimiser's G falls severalfold


class Window(NamedTuple):
    """G and C⁺ near one span. `independent` if that G shares no batch with the span."""

    sources: np.ndarray  # the spans whose G_t it averages
    metric: np.ndarray
    inverse: np.ndarray
    independent: bool


class SpanForces(NamedTuple):
    direct: np.ndarray  # η·β
    predicted: np.ndarray
    responses: dict[str, np.ndarray]  # each group's estimate of every one


class Forces:
    """Arrays of shape (spans, features). A span runs from one fresh batch to the next."""

    def __init__(self, run: Run, probes: Sequence[Probe]) -> None:
        self.run, self.probes = run, probes
        self._weights = run.updates.loss_weights
        self.basis = training_basis(run)
        self.metrics = np.array([self._metric(probe) for probe in probes])  # G_t
        adaptive = any(s.optimizer and s.optimizer.name != "SGD" for s in run.every_setting)
        taken = running_total(run.updates.had_gradient)
        before = taken[np.searchsorted(run.updates.steps, [p.start for p in probes], "right")]
        self.settled = before >= WARM_UP * adaptive
        self.windows = self._windows()

        spans = [self._span(*pair) for pair in zip(probes, self.windows, strict=True)]
        self.direct = np.array([span.direct for span in spans])
        self.predicted = np.array([span.predicted for span in spans])
        self._series = {
            name: from_groups([span.responses[name] for span in spans])
            for name in spans[0].responses
        }
        self.observed = self._series["observed"].value
        self.terms = {name: self._series[name].value for name in terms_of(run)}
        self.policy_gradient = self.predicted + self.terms["u_batch"] + self.terms["u_basis"]

    def total(self, name: str, feature: int) -> Estimate:
        """A term, or "observed", summed over the spans."""
        series: Sampled = self._series[name]
        variance = series.variance[:, feature]
        value = series.value[:, feature].sum()
        return Estimate.of(value, variance.sum(), satterthwaite(variance, series.dof))

    def by_reward(self, feature: int) -> dict[str, Estimate]:
        return {name: self.total(f"reward/{name}", feature) for name in self.run.parts}

    def _columns(self, probe: Probe, count: int) -> tuple[slice, int]:
        """The rows of the batch that the span trained on, and their degrees of freedom m."""
        rows = slice(probe.first_column, probe.first_column + count)
        index = self.run.groups.index
        return rows, count - (index[rows.stop - 1] - index[rows.start] + 1)

    def _metric(self, probe: Probe) -> np.ndarray:
        """G_t = Φ′ᵀ K Φ / (m m′)."""
        kernel = probe.kernel
        rows, dof = self._columns(probe, kernel.shape[1])
        return self.run.contributions(probe.first_row, kernel @ self.basis[rows] / dof).mean(0).T

    def _windows(self) -> list[Window]:
        run = self.run
        batch = run.batch_at([probe.start for probe in self.probes])
        edges = run.groups.bounds[run.by_step.bounds]
        dof = running_total(run.by_step.sum(run.groups.sizes - 1))
        reaches = [
            np.arange(max(0, i - NEIGHBOUR_PROBES), min(len(batch), i + NEIGHBOUR_PROBES + 1))
            for i in range(len(batch))
        ]
        # Φᵀ Φ up to each probed batch, so that any window's C is one subtraction.
        marks = np.unique(np.concatenate([batch, batch + 1]))
        blocks = (self.basis[a:b] for a, b in zip(edges[marks], edges[marks[1:]], strict=False))
        grams = running_total(np.array([block.T @ block for block in blocks]))
        windows = []
        for i, near in enumerate(reaches):
            apart = near[np.abs(batch[near] - batch[i]) > 1]
            settled = apart[self.settled[apart]]
            independent = len(settled) >= FEWEST_NEIGHBOURS
            used = settled if independent else apart if len(apart) else near
            low, high = batch[near[0]], batch[near[-1]] + 1
            first, last = np.searchsorted(marks, (low, high))
            covariance = (grams[last] - grams[first]) / (dof[high] - dof[low])
            inverse = inverse_covariance(covariance)
            windows.append(Window(used, self.metrics[used].mean(0), inverse, independent))
        return windows

    def _span(self, probe: Probe, window: Window) -> SpanForces:
        run, kernel = self.run, probe.kernel
        rows, dof = self._columns(probe, kernel.shape[1])
        step_weight = self._step_weights(run.updates.between(probe.start, probe.stop), rows)
        pull = step_weight * run.advantage[rows]  # η·a/m
        beta = window.inverse @ (self.basis[rows].T @ pull)  # η·β
        explained = self.basis[rows] @ beta / dof

        def stored(name: str) -> np.ndarray:
            return probe.weighted(name) if probe.has(name) else np.zeros(len(kernel))

        delta = probe.weighted("delta")[: len(kernel)]
        vectors = {
            "first_order": delta,
            "u_basis": kernel @ (pull - explained),
            "u_batch": kernel @ explained,
            **{term: stored(name) for term, name in DIRECTION_OF.items()},
            "u_MC": delta - stored("along_update") + stored("along_pass_noise"),
            **{f"reward/{n}": kernel @ (step_weight * a[rows]) for n, a in run.parts.items()},
        }
        by_group = run.contributions(probe.first_row, np.column_stack(list(vectors.values())))
        responses = dict(zip(vectors, by_group.swapaxes(0, 1), strict=True))
        responses["observed"] = observed_change(run, probe, len(kernel))
        responses["u_curv"] = responses["observed"] - responses.pop("first_order")
        predicted = window.metric @ beta
        responses["u_batch"] = responses["u_batch"] - predicted
        return SpanForces(beta, predicted, responses)

    def _step_weights(self, updates: slice, rows: slice) -> np.ndarray:
        """Σ_u η_u w_ub for each rollout b in `rows`."""
        weights: sparse.csr_array = self._weights[updates, rows]
        return self.run.updates.rate[updates] @ weights


def terms_of(run: Run) -> tuple[str, ...]:
    return (*TERMS, "u_value") if run.has_critic else TERMS


def training_basis(run: Run) -> np.ndarray:
    """Φ, without the groups that have no advantage.

    Those send no gradient, so an adaptive optimiser has never scaled their coordinates, and their
    entries of the kernel can be thousands of times too large.
    """
    return run.centred * run.groups.any(run.advantage != 0)[run.groups.index, None]


def measure_forces(run: Run, probes: Sequence[Probe]) -> Forces | None:
    """None when no probe has a kernel."""
    budgeted = [probe for probe in probes if probe.has_budget]
    return Forces(run, budgeted) if budgeted else None
