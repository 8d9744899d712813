"""The callback, and one adapter for each trainer. Only this layer knows a trainer's internals."""

from reward_lens.tap.callback import AuditCallback

__all__ = ["AuditCallback"]
