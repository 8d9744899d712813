"""Run the environment again from a record's seeds and actions, and compare every value."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.envs.binding import Binding, check_binding
from reward_lens.envs.making import env_maker
from reward_lens.errors import InputError
from reward_lens.progress import progress
from reward_lens.record import Record, RecordLike, open_record
from reward_lens.record.spaces import Layout, State, describe, generator_state
from reward_lens.record.transition import matrix
from reward_lens.result import Result, bullets, noted
from reward_lens.wording.notes import say

STRETCH = 1024  # transitions compared at once
_NOT_DETERMINED = (
    "Either the record was altered, or this is not the environment that it was made in, or the "
    "environment has randomness or state that its seed does not fix."
)
_INTERRUPTED = (
    "The record says that training was interrupted here, inside a step of the environment, and "
    "what that step did is unknown."
)


@dataclass(frozen=True, repr=False)
class Mismatch(Result):
    """`row` counts `record.transitions`, and `env_step` that environment's own, both from 0."""

    row: int
    env: int
    env_step: int
    step: int
    field: str
    recorded: Any
    replayed: Any
    cause: str

    def __str__(self) -> str:
        return (
            f"Step {self.env_step} of environment {self.env} (row {self.row}, after {self.step} "
            f"updates) differs in its {self.field}: recorded {self.recorded}, replayed "
            f"{self.replayed}. {self.cause}"
        )


@dataclass(frozen=True, repr=False)
class Replay(Result):
    """A match shows that the environment gives these results, not who chose the actions."""

    ok: bool
    transitions: int
    mismatch: Mismatch | None
    checkpoint: Binding | None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        title = "DOES NOT REPLAY" if self.mismatch else "replays exactly"
        details = bullets(filter(None, (self.mismatch, self.checkpoint)))
        return noted(self.notes, f"The record {title}: {self.transitions:,} transitions.", details)


def replay(record: RecordLike, env: Any = None, checkpoint: Any = None) -> Replay:
    """Demand exact float32 equality at every step, and name the first that differs.

    Args:
        env: A Gymnasium environment, a function that makes one, or a registered id, as it stood
            beneath any VecEnv wrappers. By default the record's own id, if it is registered.
        checkpoint: A model, or the file of an SB3 model, to check against the ledger.
    """
    record = open_record(record)
    rows = record.table("transitions")
    if not rows.num_rows:
        raise InputError(f"The record at {record.path} has no transitions to replay.")
    notes = list(record.superseded)
    for gap in record.events("gap")[:1]:
        places, _, counts = record.numbering("transitions")
        at = next(place for place in record.lineage if record.entries[place].core is gap)
        rows = rows[: int(counts[places < at].sum())]
        notes += [say("gap", **record.gaps[0]._asdict()), say("replayed_to_gap")]
    make, index = env_maker(env, record.config["env"]), rows["env"].to_numpy()
    mismatches = []
    for number in np.unique(index).tolist():
        places = np.flatnonzero(index == number)
        instance = make()
        _require_spaces(instance, record)
        stream = _Stream(rows if len(places) == len(index) else rows.take(places), record, instance)
        if found := stream.first_difference():
            at, *details = found
            step = rows["step"][places[at]].as_py()
            mismatches.append(Mismatch(int(places[at]), number, at, step, *details))
        if instance is not env:
            instance.close()
    first = min(mismatches, key=lambda mismatch: mismatch.env_step, default=None)
    if first and any(event["step"] == first.step for event in record.events("interrupted")):
        first = replace(first, cause=_INTERRUPTED)
    binding = None if checkpoint is None else check_binding(record, checkpoint)
    is_ok = not first and (binding is None or binding.ok)
    return Replay(is_ok and len(rows) > 0, rows.num_rows, first, binding, tuple(notes))


def _require_spaces(env: Any, record: Record) -> None:
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name) or describe(getattr(env, name)) != record.config[name]:
            raise InputError(
                f"The environment's {name} is {getattr(env, name, 'missing')}, which is not the "
                "record's. Pass the environment as it stood beneath any VecEnv wrappers."
            )


Difference = tuple[int, str, Any, Any, str]  # place, field, recorded, replayed, cause


class _Stream:
    """One environment's transitions, in order."""

    def __init__(self, rows: pa.Table, record: Record, env: Any) -> None:
        self.rows, self.env, self.is_sb3 = rows, env, record.config["host"] == "sb3"
        self.layout = Layout(record.config["observation_space"])
        self.values = matrix(rows["observation"])
        self.digests = None if self.layout.is_whole else rows["observation_digest"].to_pylist()
        self.outcomes = {n: rows[n].to_numpy() for n in ("reward", "terminated", "truncated")}
        (space,) = record.config["action_space"]
        actions = matrix(rows["action"]).reshape(-1, *space["shape"])
        self.actions = actions.tolist() if "n" in space else actions.copy()

    def first_difference(self) -> Difference | None:
        rows = self.rows
        # A stretch ends where the record stores a next observation, as it does before any reset.
        ends = rows["next_observation"].is_valid().to_numpy().copy()
        is_start = (rows["resets"].to_numpy() > 0) | rows["generator"].is_valid().to_numpy()
        bounds = np.union1d(np.flatnonzero(ends) + 1, np.flatnonzero(is_start))
        bounds = np.union1d(bounds, [*range(0, len(ends), STRETCH), len(ends)])
        starts = rows.select(["resets", "seed", "generator"]).take(bounds[:-1]).to_pylist()
        finals = rows.select(["next_observation", "next_observation_digest"]).take(bounds[1:] - 1)
        stretches = zip(pairwise(bounds.tolist()), starts, finals.to_pylist(), strict=True)
        state: State | None = None
        for (first, stop), start, final in progress(stretches, "Replaying", len(starts)):
            state = self._begin(first, state, **start)
            if state != self._state(first):
                return self._bad_start(first, state, start)
            states, difference = self._run(first, stop)
            if difference:
                return difference
            state = states[-1]
            values, digest = final.values()
            if values is not None and state != (np.float32(values).tobytes(), digest):  # type: ignore[comparison-overlap]
                recorded = digest or values
                return stop - 1, "next_observation", recorded, _shown(state), _NOT_DETERMINED
        return None

    def _state(self, row: int) -> State:
        return self.values[row].tobytes(), self.digests[row] if self.digests else None

    def _begin(
        self, row: int, state: State | None, resets: int, seed: str | None, generator: str | None
    ) -> State | None:
        if generator is not None and row:
            # The audit joined a running environment: the same one as before, or a new one.
            was_done = self.outcomes["terminated"][row - 1] or self.outcomes["truncated"][row - 1]
            state = self._reset(state, resets + int(was_done), None)
            if state == self._state(row) and generator == generator_state(self.env.np_random):
                return state
        return self._reset(state, max(resets, generator is not None), seed)

    def _reset(self, state: State | None, count: int, seed: str | None) -> State | None:
        for i in range(count):
            known = i == 0 and seed is not None and seed.isdecimal()
            state = self.layout.encode(self.env.reset(seed=int(seed or 0) if known else None)[0])
        return state

    def _bad_start(self, row: int, state: State | None, start: dict[str, Any]) -> Difference:
        cause = _NOT_DETERMINED
        if start["generator"] not in (None, generator_state(self.env.np_random)):
            cause = (
                "The environment had been used before the audit joined it, so its seed no longer "
                "gives its state. Call model.env.seed(n) just before learn(), or record the "
                "earlier learn() to the same path."
            )
        return row, "observation", _shown(self._state(row)), state and _shown(state), cause

    def _run(self, first: int, stop: int) -> tuple[list[State], Difference | None]:
        step, encode = self.env.step, self.layout.encode
        states, rewards, ended, cut, failure = [], [], False, False, None
        try:
            for action in self.actions[first:stop]:
                observation, reward, ended, cut, _ = step(action)
                states.append(encode(observation))
                rewards.append(float(reward))
                if ended or cut:
                    break
        except Exception as error:
            at = first + len(states)
            failure = at, "action", self.actions[at], repr(error), "The environment refused it."
        count = len(states)
        replayed = {name: np.zeros(count, bool) for name in ("terminated", "truncated")}
        replayed["terminated"][-1:], replayed["truncated"][-1:] = ended, cut
        # SB3 reports a termination that meets the time limit as a termination only.
        if ended and self.is_sb3 and not self.outcomes["truncated"][first + count - 1]:
            replayed["truncated"][-1] = False
        differences: list[Difference] = [failure] if failure else []
        for name, values in ({"reward": np.array(rewards, np.float32)} | replayed).items():
            recorded = self.outcomes[name][first : first + count]
            if recorded.tobytes() != values.tobytes():
                at = next(i for i in range(count) if recorded[i].tobytes() != values[i].tobytes())
                found = first + at, name, recorded[at].item(), values[at].item(), _NOT_DETERMINED
                differences.append(found)
        inner = states[: stop - first - 1]
        later = slice(first + 1, first + 1 + len(inner))
        if b"".join([values for values, _ in inner]) != self.values[later].tobytes() or (
            self.digests and [digest for _, digest in inner] != self.digests[later]
        ):
            at = next(i for i, state in enumerate(inner) if state != self._state(first + 1 + i))
            shown = _shown(self._state(first + 1 + at)), _shown(inner[at])
            differences.append((first + at, "next_observation", *shown, _NOT_DETERMINED))
        if not differences and count < stop - first:
            differences.append((first + count, "resets", 0, 1, "The episode had already ended."))
        return states, min(differences, key=lambda found: found[0], default=None)


def _shown(state: State) -> Any:
    return state[1] or np.frombuffer(state[0], np.float32).tolist()
