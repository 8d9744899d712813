"""Turn control policies into rule banks, compare them, fuse them and audit the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reward_lens.rules.policy.fused import BlindSpotError, Explanation, FusedPolicy

if TYPE_CHECKING:
    from reward_lens.rules.auditing.audit import RuleAudit, audit
    from reward_lens.rules.fusion.search import fuse

__all__ = ["BlindSpotError", "Explanation", "FusedPolicy", "RuleAudit", "audit", "fuse"]
_HOMES = {"RuleAudit": "auditing.audit", "audit": "auditing.audit", "fuse": "fusion.search"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a saved policy acts with NumPy alone.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
