"""Make an environment without running anything that a record names."""

import dataclasses
from collections.abc import Callable
from typing import Any

from reward_lens.errors import InputError


def env_maker(env: Any, recorded: Any = None) -> Callable[[], Any]:
    """From an environment, its maker or its id, or else from what a record says of it."""
    import gymnasium

    if isinstance(env, gymnasium.Env):
        return lambda: env
    if callable(env):
        return env
    if not isinstance(env, str) and (env is not None or recorded is None):
        raise InputError(
            f"env is a {type(env).__name__}. Pass a gymnasium.Env, its maker or its id."
        )
    identity: Any = recorded if env is None else {"id": env, "wrappers": []}
    # Only the registry is consulted, because gymnasium.make imports a module that an id names.
    spec = gymnasium.registry.get(identity["id"])
    if spec is None or identity["wrappers"]:
        cause = (
            f"it was wrapped in {', '.join(identity['wrappers'])}"
            if identity["wrappers"]
            else f"its id, {identity['id']!r}, is not registered"
        )
        raise InputError(
            f"The environment cannot be made: {cause}. Pass it as env=, or give --env a Python "
            "file that defines make_env()."
        )
    spec = dataclasses.replace(
        spec,
        kwargs=spec.kwargs | identity.get("kwargs", {}),
        max_episode_steps=identity.get("max_episode_steps", spec.max_episode_steps),
    )

    def make() -> Any:
        try:
            return gymnasium.make(spec, disable_env_checker=True)
        except Exception as error:
            raise InputError(f"{spec.id} cannot be made: {error}. Pass it as env=.") from error

    return make
