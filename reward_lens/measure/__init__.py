"""Estimators that read a record: what was selected, what moved, and whether the two add up."""

from reward_lens.measure.efficiency import metric as efficiency
from reward_lens.measure.discovery.findings import discover
from reward_lens.measure.diagnose.examination import diagnose
from reward_lens.measure.movement.totals import movement
from reward_lens.measure.reconcile.books import reconcile
from reward_lens.measure.selection.differential import selection
from reward_lens.stats.estimates import Estimate
from reward_lens.measure.selection.what_if import what_if

__all__ = [
    "Estimate",
    "diagnose",
    "discover",
    "efficiency",
    "movement",
    "reconcile",
    "selection",
    "what_if",
]
