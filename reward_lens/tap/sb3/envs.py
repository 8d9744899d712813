"""Tap the innermost VecEnv, which sees executed actions and values that nothing has normalised."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common import vec_env

from reward_lens.envs.identity import identify, is_built_in, registered_id
from reward_lens.errors import InputError
from reward_lens.record.spaces import generator_state
from reward_lens.recorder.control.recorder import Recorder
from reward_lens.recorder.control.stream import Start
from reward_lens.tap.patches import Patches

STEPS_HELD = 64


class EnvTap:
    """Reads the environments' state when made, and records from `attach` on."""

    def __init__(self, model: Any) -> None:
        self.env = env = model.env.unwrapped
        self._first = _first_observation(model)
        # SB3 resets before any callback runs, so the seed is asked for afterwards.
        self._starts = [Start(int(model.num_timesteps == 0))] * env.num_envs
        self.identity: dict[str, Any] = {"id": None, "wrappers": []}
        if isinstance(env, vec_env.DummyVecEnv | vec_env.SubprocVecEnv):
            self.identity = _identity(env)
            seeds, generators = env.get_attr("np_random_seed"), env.get_attr("np_random")
            self._starts = [
                start._replace(seed=str(seed), generator=generator_state(generator))
                for start, seed, generator in zip(self._starts, seeds, generators, strict=True)
            ]
        self._actions: Any = None
        self._steps: list[tuple[Any, ...]] = []
        self.count = 0  # of steps

    def attach(self, recorder: Recorder, patches: Patches, check: Callable[[], None]) -> None:
        """`check` is called from time to time, to see whether training is still going."""
        self._session, self._streams, self._check = recorder.session, recorder.streams, check
        for i, (stream, start) in enumerate(zip(self._streams, self._starts, strict=True)):
            stream.join(_of_env(self._first, i), start)
        patches.around(self.env, "reset", self._reset)
        patches.around(self.env, "step_async", self._step_async)
        patches.around(self.env, "step_wait", self._step_wait)

    @property
    def is_mid_step(self) -> bool:
        return self._actions is not None

    def drain(self) -> None:
        """Hand the steps to their streams. Doing many at once keeps the caches warm."""
        steps, self._steps = self._steps, []
        if not self._session.recording:
            return
        with self._session.guard("recording", essential=True):
            for step, actions, observations, rewards, endings in steps:
                for i, stream in enumerate(self._streams):
                    observation = _of_env(observations, i)
                    if i in endings:
                        last, cut = endings[i]
                        stream.step(step, actions[i], last, rewards[i], not cut, cut)
                        stream.reset(observation)
                    else:
                        stream.step(step, actions[i], observation, rewards[i], False, False)

    def _reset(self, original: Callable[[], Any]) -> Any:
        self._check()
        self.drain()
        seeds = list(self.env._seeds)
        observations = original()
        with self._session.guard("recording", essential=True):
            for i, stream in enumerate(self._streams):
                stream.reset(_of_env(observations, i), seeds[i])
        return observations

    def _step_async(self, original: Callable[[Any], None], actions: Any) -> None:
        self._actions = _copied(actions)
        original(actions)

    def _step_wait(self, original: Callable[[], Any]) -> Any:
        # Outer wrappers and PPO itself go on to change these values in place.
        result = observations, rewards, dones, infos = original()
        # A termination that meets the time limit is reported as a termination only.
        endings = {
            i: (_copied(infos[i].get("terminal_observation")), infos[i].get("TimeLimit.truncated"))
            for i, done in enumerate(dones.tolist())
            if done
        }
        self._steps.append(
            (self._session.step, self._actions, _copied(observations), rewards.tolist(), endings)
        )
        self.count, self._actions = self.count + 1, None
        if len(self._steps) >= STEPS_HELD:
            self.drain()
            self._check()
        return result


def _copied(values: Any) -> Any:
    return values.copy() if type(values) is np.ndarray else copy.deepcopy(values)


def _of_env(observations: Any, i: int) -> Any:
    if isinstance(observations, dict):
        return {key: values[i] for key, values in observations.items()}
    return observations[i]


def _identity(env: Any) -> dict[str, Any]:
    descriptions = env.env_method("__str__")
    if len(set(descriptions)) > 1:
        return {"id": None, "wrappers": []}
    identity = identify(descriptions[0], None)
    # A worker process dies if it is asked for a spec that cannot be pickled.
    registered = gymnasium.registry.get(registered_id(descriptions[0]) or "")
    if isinstance(env, vec_env.DummyVecEnv) or (
        is_built_in(registered) and not identity["wrappers"]
    ):
        return identify(descriptions[0], env.get_attr("spec", 0)[0])
    return identity


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, vec_env.VecEnvWrapper):
        yield env
        env = env.venv


def _first_observation(model: Any) -> Any:
    """The raw observations that the run starts from."""
    inner = model.env.unwrapped
    if isinstance(inner, vec_env.DummyVecEnv):
        return inner._obs_from_buf()
    observation = model._last_obs
    for wrapper in _wrappers(model.env):
        space = wrapper.venv.observation_space
        if isinstance(wrapper, vec_env.VecNormalize):
            observation = wrapper.get_original_obs()
        elif isinstance(observation, dict):
            observation = {k: _undo(wrapper, v, space[k].shape, k) for k, v in observation.items()}
        else:
            observation = _undo(wrapper, observation, space.shape, None)
    return observation


def _undo(wrapper: Any, values: np.ndarray, shape: tuple[int, ...] | None, key: Any) -> np.ndarray:
    if values.shape[1:] == shape:
        return values
    if isinstance(wrapper, vec_env.VecTransposeImage):
        return values.transpose(0, 2, 3, 1)
    if isinstance(wrapper, vec_env.VecFrameStack) and shape:
        stack = wrapper.stacked_obs
        first = (stack if key is None else stack.sub_stacked_observations[key]).channels_first
        return values[:, -shape[0] :] if first else values[..., -shape[-1] :]
    raise InputError(
        f"AuditCallback cannot see the first raw observation beneath {type(wrapper).__name__}. "
        "Use DummyVecEnv, or apply that change as a Gymnasium wrapper."
    )
