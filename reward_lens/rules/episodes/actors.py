"""Trained policies of any kind, as functions from raw observations to a score for each action."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from reward_lens.errors import InputError
from reward_lens.rules.episodes.task import Policy, Task


@dataclass(frozen=True)
class Actor:
    """Deployed, it takes the action with the highest score. `model` is what it was made from."""

    name: str
    scores: Callable[[np.ndarray], np.ndarray]  # logits or Q-values, shape (n, actions)
    model: Any = None
    normaliser: Any = None

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.scores(observations).argmax(1)

    def sampling(self, seed: int = 0) -> Policy:
        """Draws each action from the softmax of the scores, as training did."""
        rng = np.random.default_rng(seed)

        def act(observations: np.ndarray) -> np.ndarray:
            chances = special.softmax(self.scores(observations), axis=1).cumsum(1)
            return (rng.random((len(chances), 1)) > chances[:, :-1]).sum(1)

        return act


def ensemble(actors: Sequence[Actor]) -> Actor:
    """The argmax of the mean logits."""
    return Actor("ensemble", lambda seen: np.mean([actor.scores(seen) for actor in actors], 0))


def as_actors(models: Any, task: Task) -> list[Actor]:
    """From one model, a list of them, or a dict that names them."""
    if not isinstance(models, Mapping):
        listed = models if isinstance(models, list | tuple) and not _is_pair(models) else [models]
        models = {getattr(m, "name", f"actor {i}"): m for i, m in enumerate(listed)}
        if len(models) < len(listed):
            raise InputError("Two models share a name. Pass a dict that names each.")
    if not models:
        raise InputError("There are no models to fuse. Pass at least one.")
    return [_as_actor(str(name), model, task) for name, model in models.items()]


def _is_pair(model: Any) -> bool:
    if not isinstance(model, tuple) or len(model) != 2:
        return False
    return model[1] is None or hasattr(type(model[1]), "normalize_obs")


def _as_actor(name: str, model: Any, task: Task) -> Actor:
    if isinstance(model, Actor):
        return replace(model, name=name)
    model, *given = model if _is_pair(model) else [model]
    if hasattr(model, "policy") and hasattr(model, "predict"):
        from reward_lens.envs.sb3.acting import action_scores, own_normaliser

        for space in ("observation_space", "action_space"):
            if getattr(model, space) != getattr(task, space):
                raise InputError(
                    f"The {space} of {name} is {getattr(model, space)}, and the environment's is "
                    f"{getattr(task, space)}. Pass the environment that it was trained on, with "
                    "any frame stacking as a Gymnasium wrapper."
                )
        normaliser = given[0] if given else own_normaliser(name, model)
        scores = action_scores(name, model, normaliser)
        return Actor(name, lambda seen: scores(task.as_given(seen)), model, normaliser)
    if not callable(model):
        raise InputError(
            f"{name} is a {type(model).__name__}. Pass a loaded PPO, A2C or DQN model, or a "
            "function from an observation to an action."
        )

    def scores_of(observation: np.ndarray) -> np.ndarray:
        try:
            result = model(observation.item() if task.is_discrete else observation)
        except Exception as error:
            raise InputError(
                f"{name} raised {error!r} on {observation}. Pass a whole SB3 model, "
                "or a function that takes one observation as the environment gives it."
            ) from error
        values = np.asarray(result.detach() if hasattr(result, "detach") else result)
        if values.dtype.kind in "iuf" and values.shape == (task.actions,):
            return values.astype(float)
        if values.dtype.kind in "biu" and values.size == 1 and 0 <= values.item() < task.actions:
            return np.eye(task.actions)[int(values.item())]
        raise InputError(
            f"{name} returned {result!r}. Return an action from 0 to {task.actions - 1}, or "
            f"{task.actions} scores."
        )

    return Actor(name, lambda seen: np.array([*map(scores_of, task.as_given(seen))]), model)
