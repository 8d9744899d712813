"""Capacity and cost: what a move in the parameters can reach, and what the moves made spent."""

from reward_lens.measure.calls import cost
from reward_lens.measure.efficiency.metric import MetricG, metric_g

__all__ = ["MetricG", "cost", "metric_g"]
