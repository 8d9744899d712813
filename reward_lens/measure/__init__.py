"""Estimators that read a record: what was selected, what moved, and whether the two add up."""

from reward_lens.measure import efficiency
from reward_lens.measure.discovery import discover
from reward_lens.measure.examination import diagnose
from reward_lens.measure.movement import movement
from reward_lens.measure.reconcile import reconcile
from reward_lens.measure.selection import selection
from reward_lens.measure.stats import Estimate
from reward_lens.measure.what_if import what_if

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
