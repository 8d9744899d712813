"""The adapter for TRL's `GRPOTrainer`."""

from reward_lens.tap.trl.adapter import TrlTap

__all__ = ["TrlTap"]
