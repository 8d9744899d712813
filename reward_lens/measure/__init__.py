"""Estimators that read a record: what was selected, what moved, and whether the two add up."""

from reward_lens.measure import efficiency
from reward_lens.measure.movement import movement
from reward_lens.measure.reconcile import reconcile
from reward_lens.measure.selection import selection
from reward_lens.measure.stats import Estimate

__all__ = ["Estimate", "efficiency", "movement", "reconcile", "selection"]
