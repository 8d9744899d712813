"""An environment with discrete actions, and episodes of it played side by side."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reward_lens.envs.identity import identify
from reward_lens.envs.making import env_maker
from reward_lens.errors import InputError
from reward_lens.record.spaces import MOST_VALUES, describe

Policy = Callable[[np.ndarray], np.ndarray]  # from observations, shape (n, width), to n actions

LONGEST_EPISODE = 10_000
SIDE_BY_SIDE = 100
MOST_STATES = 100_000
_NAMES = {
    "CartPole": (
        "cart position (m)",
        "cart velocity (m/s)",
        "pole angle (rad)",
        "pole angular velocity (rad/s)",
    ),
    "Acrobot": ("cos θ1", "sin θ1", "cos θ2", "sin θ2", "ω1 (rad/s)", "ω2 (rad/s)"),
    "MountainCar": ("position", "velocity"),
}


class Episode(NamedTuple):
    seed: int
    observations: np.ndarray  # one more than there are actions
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    truncated: bool


def states_of(episodes: Sequence[Episode]) -> np.ndarray:
    """The states in which actions were taken."""
    return np.concatenate([episode.observations[:-1] for episode in episodes])


class Task:
    """An environment that is passed in is copied, and so left as it was."""

    def __init__(self, env: Any, names: Sequence[str] | None = None, recorded: Any = None) -> None:
        self.make = env_maker(env, recorded)
        given = self.make()
        if not hasattr(given, "unwrapped"):
            raise InputError(f"env made a {type(given).__name__}. It must make a gymnasium.Env.")
        if given.unwrapped is self.make().unwrapped:  # an instance, or a maker that returns one
            self.make = lambda: copy.deepcopy(given)
        self._pool = [first := self.make()]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.identity = identify(str(first), first.spec)
        actions, seen = self.action_space, self.observation_space
        if type(actions).__name__ != "Discrete" or actions.start:
            raise InputError(
                f"Rules need discrete actions numbered from 0, and these are {actions}. "
                "Wrap the environment so that its actions are Discrete(n), and train on that."
            )
        self.is_discrete = type(seen).__name__ == "Discrete"
        if not (self.is_discrete or type(seen).__name__ == "Box"):
            raise InputError(
                f"Rules need Box or Discrete observations, and these are {seen}. "
                "Wrap the environment in gymnasium.wrappers.FlattenObservation."
            )
        self.actions, self.width = int(actions.n), math.prod(seen.shape)
        if self.width > MOST_VALUES or getattr(seen, "n", 0) > MOST_STATES:
            raise InputError(
                f"Rules take observations of up to {MOST_VALUES} numbers or {MOST_STATES:,} "
                f"states, and these are {seen}. Reduce them to a few named quantities."
            )
        self.names = tuple(names or self._usual_names())
        if len(self.names) != self.width:
            raise InputError(f"Got {len(self.names)} names for {self.width} observed numbers.")

    @property
    def config(self) -> dict[str, Any]:
        """What a record says of its environment."""
        spaces = {n: describe(getattr(self, n)) for n in ("observation_space", "action_space")}
        return {"env": self.identity, **spaces}

    def as_given(self, observations: np.ndarray) -> np.ndarray:
        """Rows of numbers, in the shape and type that the environment gives."""
        space = self.observation_space
        return observations.reshape(-1, *space.shape).astype(space.dtype)

    def play(
        self, policy: Policy, seeds: Sequence[int], openings: Sequence[Sequence[int]] | None = None
    ) -> list[Episode]:
        """One episode from each seed. It begins with the actions of its opening, if given."""
        openings = openings or [()] * len(seeds)
        episodes = []
        for start in range(0, len(seeds), SIDE_BY_SIDE):
            some = slice(start, start + SIDE_BY_SIDE)
            episodes += self._play(policy, seeds[some], openings[some])
        return episodes

    def sample(self, policy: Policy, seeds: Sequence[int], steps: int) -> list[Episode]:
        """Whole episodes from the first of these seeds, until they hold `steps` decisions."""
        episodes = self.play(policy, seeds[:10])
        while (held := sum(len(e.actions) for e in episodes)) < steps and seeds[len(episodes) :]:
            more = math.ceil((steps - held) * len(episodes) / held)
            episodes += self.play(policy, seeds[len(episodes) :][:more])
        return episodes

    def _play(
        self, policy: Policy, seeds: Sequence[int], openings: Sequence[Sequence[int]]
    ) -> list[Episode]:
        self._pool += [self.make() for _ in range(len(seeds) - len(self._pool))]
        envs = self._pool[: len(seeds)]
        now = np.empty((len(seeds), *self.observation_space.shape), np.float32)
        for i, (env, seed) in enumerate(zip(envs, seeds, strict=True)):
            now[i] = env.reset(seed=seed)[0]
        flat = now.reshape(len(seeds), -1)
        seen = [[row] for row in flat.copy()]
        taken: list[list[int]] = [[] for _ in seeds]
        earned: list[list[float]] = [[] for _ in seeds]
        endings, live = {}, list(range(len(seeds)))
        for time in range(LONGEST_EPISODE):
            for i, action in zip(live, policy(flat[live]).tolist(), strict=True):
                action = openings[i][time] if time < len(openings[i]) else action
                now[i], reward, terminated, truncated, _ = envs[i].step(action)
                taken[i].append(action)
                earned[i].append(reward)
                if terminated or truncated:
                    endings[i] = bool(terminated), bool(truncated)
            for i, row in zip(live, flat[live], strict=True):
                seen[i].append(row)
            if not (live := [i for i in live if i not in endings]):
                return [
                    Episode(seed, np.array(o), np.array(a), np.array(r, float), *endings[i])
                    for i, (seed, o, a, r) in enumerate(
                        zip(seeds, seen, taken, earned, strict=True)
                    )
                ]
        raise InputError(
            f"An episode went past {LONGEST_EPISODE:,} steps. Wrap the environment in "
            "gymnasium.wrappers.TimeLimit."
        )

    def _usual_names(self) -> Sequence[str]:
        known = _NAMES.get((self.identity["id"] or "").split("-")[0])
        if known and not self.identity["wrappers"]:
            return known
        return ["state"] if self.is_discrete else [f"obs[{i}]" for i in range(self.width)]


def random_policy(actions: int, seed: int = 0) -> Policy:
    rng = np.random.default_rng(seed)
    return lambda observations: rng.integers(actions, size=len(observations))


def with_noise(policy: Policy, actions: int, rate: float, seed: int = 0) -> Policy:
    """Replace this share of the actions with random ones."""
    rng = np.random.default_rng(seed)

    def act(observations: np.ndarray) -> np.ndarray:
        count = len(observations)
        noise = rng.integers(actions, size=count)
        return np.where(rng.random(count) < rate, noise, policy(observations))

    return act
