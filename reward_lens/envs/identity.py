"""What a record keeps of an environment so that replay can make it again."""

import re
from typing import Any

# These change nothing that an agent sees, or `gymnasium.make` adds them itself.
_HARMLESS = {
    "AuditWrapper",
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
}


def registered_id(description: str) -> str | None:
    """From an environment's `str`, such as <TimeLimit<CartPoleEnv<CartPole-v1>>>."""
    found = re.fullmatch(r"(?:<\w+)+<([\w./:-]+)>+", description)
    return found and found[1]


def identify(description: str, spec: Any) -> dict[str, Any]:
    """Names and plain values only. Replay imports nothing that a record names."""
    name = registered_id(description)
    classes = re.findall(r"<(\w+)", description)[: -2 if name else -1]
    identity = {"id": name, "wrappers": [kind for kind in classes if kind not in _HARMLESS]}
    if spec is None:
        return identity
    # Only Gymnasium's own arguments are kept. Another environment's could hold a credential.
    kwargs = spec.kwargs if is_built_in(spec) else {}
    kept = {key: value for key, value in kwargs.items() if key != "render_mode" and _plain(value)}
    return identity | {"kwargs": kept, "max_episode_steps": spec.max_episode_steps}


def is_built_in(spec: Any) -> bool:
    return str(getattr(spec, "entry_point", "")).startswith("gymnasium.")


def _plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_plain, value))
    return isinstance(value, str | int | float | None)
