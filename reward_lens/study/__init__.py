"""The rule study: its training arms, its signalling game, its claims and its tables."""

from reward_lens.study.runner import run

__all__ = ["run"]
