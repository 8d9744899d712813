"""Estimators that read a record: what was selected, what moved, and whether the two add up."""

from reward_lens.measure import efficiency
from reward_lens.measure.analysis import Analysis
from reward_lens.measure.calls import (
    compare,
    diagnose,
    discover,
    health,
    movement,
    reconcile,
    selection,
    what_if,
)
from reward_lens.measure.compare.comparison import Comparison
from reward_lens.measure.compare.faults import CarriedFault
from reward_lens.measure.compare.verdicts import Carried
from reward_lens.measure.compare.what_if import Preview
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.diagnose.examination import Examination
from reward_lens.measure.diagnose.health import Health
from reward_lens.measure.discovery.behaviours import Behaviour
from reward_lens.measure.discovery.findings import Discovery, Finding
from reward_lens.measure.efficiency.metric import MetricG
from reward_lens.measure.frame.slices import Slice
from reward_lens.measure.movement.curve import Curve
from reward_lens.measure.movement.routes import FeatureMovement, Span
from reward_lens.measure.movement.totals import Movement
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.reconcile.budget import FeatureClosure, Term
from reward_lens.measure.reconcile.cost import Cost
from reward_lens.measure.reconcile.credit import Credit
from reward_lens.measure.reconcile.lande import Lande
from reward_lens.measure.selection.differential import FeatureSelection, Selection
from reward_lens.measure.selection.tasks import SelectionByTask
from reward_lens.stats.estimates import Estimate

__all__ = [
    "Analysis",
    "Behaviour",
    "Carried",
    "CarriedFault",
    "Comparison",
    "Cost",
    "Credit",
    "Curve",
    "Diagnosis",
    "Discovery",
    "Estimate",
    "Examination",
    "FeatureClosure",
    "FeatureMovement",
    "FeatureSelection",
    "Finding",
    "Health",
    "Lande",
    "MetricG",
    "Movement",
    "Preview",
    "Reconciliation",
    "Selection",
    "SelectionByTask",
    "Slice",
    "Span",
    "Term",
    "compare",
    "diagnose",
    "discover",
    "efficiency",
    "health",
    "movement",
    "reconcile",
    "selection",
    "what_if",
]
