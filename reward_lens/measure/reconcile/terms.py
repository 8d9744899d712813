"""The measured terms of the residual, for the spans whose probe has a budget."""

import numpy as np

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.paired import from_groups, observed_change
from reward_lens.measure.reconcile.forces import Forces, total
from reward_lens.stats.estimates import Estimate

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
    "u_router": "along_router",  # only with a mixture of experts
    "u_value": "along_value",  # only with a critic
}


class Terms:
    """Arrays of shape (spans, features). `spans` are the places of those among the `forces`'."""

    def __init__(self, forces: Forces, spans: list[int]) -> None:
        self.forces, self.run, self.spans = forces, forces.run, spans
        self.probes = [forces.probes[span] for span in spans]
        self.stored = [
            t for t, name in DIRECTION_OF.items() if any(p.has(name) for p in self.probes)
        ]
        responses = [self._responses(span) for span in spans]
        self.series = {name: from_groups([r[name] for r in responses]) for name in responses[0]}
        self.predicted, self.observed = forces.predicted[spans], forces.observed[spans]
        self.policy_gradient = forces.pushes.value[spans, 0]
        router = ["u_router"] if "u_router" in self.stored else []
        self.values = {name: self.series[name].value for name in (*terms_of(self.run), *router)}

    def total(self, name: str, feature: int) -> Estimate:
        """A term, or "observed", summed over the spans."""
        return total(self.series[name], feature)

    def _responses(self, span: int) -> dict[str, np.ndarray]:
        """Each group's estimate of every term."""
        run, forces, probe = self.run, self.forces, self.forces.probes[span]
        kernel = probe.kernel
        rows, dof, weights = forces.columns(span, kernel.shape[1])
        explained = forces.basis[rows] @ forces.direct[span] / dof

        def stored(name: str) -> np.ndarray:
            return probe.weighted(name) if probe.has(name) else np.zeros(len(kernel))

        delta = probe.weighted("delta")[: len(kernel)]
        vectors = {
            "first_order": delta,
            "u_basis": kernel @ (weights * run.advantage[rows] - explained),
            "u_batch": kernel @ explained,
            **{term: stored(name) for term, name in DIRECTION_OF.items()},
            "u_MC": delta - stored("along_update") + stored("along_pass_noise"),
        }
        by_group = run.contributions(probe.first_row, np.column_stack(list(vectors.values())))
        responses = dict(zip(vectors, by_group.swapaxes(0, 1), strict=True))
        responses["observed"] = observed_change(run, probe, len(kernel))
        responses["u_curv"] = responses["observed"] - responses.pop("first_order")
        responses["u_batch"] = responses["u_batch"] - forces.predicted[span]
        return responses


def terms_of(run: Run) -> tuple[str, ...]:
    return (*TERMS, "u_value") if run.has_critic else TERMS


def measure_terms(forces: Forces) -> Terms | None:
    """None when no probe has a budget."""
    spans = [i for i, probe in enumerate(forces.probes) if probe.has_budget]
    return Terms(forces, spans) if spans else None
