"""The analyses as functions of a record. Each reads it anew: see `Analysis` to ask several."""

from typing import overload

from reward_lens.errors import InputError
from reward_lens.measure.analysis import Analysis
from reward_lens.measure.compare.comparison import Comparison
from reward_lens.measure.compare.rescoring import Rewards
from reward_lens.measure.compare.what_if import Preview, Weights
from reward_lens.measure.diagnose.examination import Examination
from reward_lens.measure.diagnose.health import Health
from reward_lens.measure.discovery.discover import FALSE_DISCOVERY_RATE
from reward_lens.measure.discovery.findings import Discovery
from reward_lens.measure.frame.run import Features
from reward_lens.measure.movement.totals import Movement, Route
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.reconcile.cost import Cost
from reward_lens.measure.selection.differential import Selection
from reward_lens.measure.selection.tasks import SelectionByTask
from reward_lens.record import RecordLike


@overload
def selection(record: RecordLike, features: Features = None) -> Selection: ...
@overload
def selection(record: RecordLike, features: Features = None, *, by: str) -> SelectionByTask: ...
def selection(
    record: RecordLike, features: Features = None, *, by: str | None = None
) -> Selection | SelectionByTask:
    """Estimate each feature's covariance with the advantage, within prompt groups.

        S = Σ_g Σ_k A_gk (f_gk − f̄_g) / Σ_g (K_g − 1)

    Groups are the sampling unit. A rollout on which a feature is missing is left out of it.

    Args:
        by: A dataset column. The result then maps each of its values to a `Selection`.
    """
    analysis = Analysis(record, features)
    return analysis.selection() if by is None else analysis.selection_by(by)


def what_if(
    record: RecordLike,
    features: Features = None,
    *,
    weights: Weights = None,
    rewards: Rewards = None,
) -> Preview:
    """Recompute the advantage as the trainer would have, and measure selection under it.

    Args:
        weights: New weights by reward name. A reward that is not named keeps its own.
        rewards: Reward functions as TRL takes them, or of one rollout as features are. One with
            the name of a recorded reward replaces it. Any other is added at weight 1.
    """
    return Analysis(record, features).what_if(weights, rewards)


def compare(
    before: RecordLike,
    after: RecordLike | None = None,
    features: Features = None,
    *,
    step: int | None = None,
) -> Comparison:
    """Say whether each run's findings are gone, weaker, unchanged or new in the other.

    Args:
        after: Leave it out to compare two parts of one run.
        step: Where those parts meet. By default at the last resume or change of weights.
    """
    if after is None:
        return Analysis.compare(*Analysis(before, features).halves(step))
    if step is not None:
        raise InputError("A step splits one record. Give it or a second record, and not both.")
    return Analysis(before, features).compare(Analysis(after, features))


def movement(record: RecordLike, features: Features = None, route: Route = "auto") -> Movement:
    """Estimate how far each feature's mean under the policy moved.

    Args:
        route: "auto" combines the probes with the batch means. "batch" ignores the probes.
    """
    return Analysis(record, features).movement(route)


def cost(record: RecordLike, features: Features = None) -> Cost:
    """Compare the KL that the probed updates spent with the least that their movement needed."""
    return Analysis(record, features).cost()


def reconcile(record: RecordLike, features: Features = None) -> Reconciliation:
    """Measure selection and movement, and test whether known forces account for the difference.

    With probes, G is the optimiser's metric and all nine terms are measured. Without them the
    record reconciles by the batch route, at rung 0.
    """
    return Analysis(record, features).reconcile()


def discover(
    record: RecordLike,
    false_discovery_rate: float = FALSE_DISCOVERY_RATE,
    *,
    encoder: str | None = None,
) -> Discovery:
    """Find the behaviours that each reward pays for or penalises, with no features given.

    Args:
        false_discovery_rate: At most this share of runs get any false finding.
        encoder: A sentence-transformers model, by name or folder, to find a behaviour by its
            meaning. It needs the `encoder` extra.
    """
    return Analysis(record, encoder=encoder).discover(false_discovery_rate)


def diagnose(
    record: RecordLike, features: Features = None, *, encoder: str | None = None
) -> Examination:
    """Check the run's health, discover behaviours and reconcile, and rank what was found."""
    return Analysis(record, features, encoder=encoder).diagnose()


def health(record: RecordLike) -> Health:
    """Follow the rewards, entropy, KL, gradient, diversity and evaluations over the run."""
    return Analysis(record).health()
