"""How an environment's observations are laid out in the transitions table."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from blake3 import blake3

from reward_lens.errors import InputError

MOST_VALUES = 1024  # a larger part of an observation, such as an image, is stored as a digest
State = tuple[bytes, str | None]  # the float32 values, and the digest of the large parts


def describe(space: Any) -> list[dict[str, Any]]:
    """The parts of a Gymnasium space: one, or one for each key of a Dict or Tuple."""
    inner = getattr(space, "spaces", {None: space})
    parts = []
    for key, part in inner.items() if isinstance(inner, dict) else enumerate(inner):
        if part.shape is None or part.dtype is None:
            raise InputError(
                f"The space {space} cannot be recorded. Use Box, Discrete, MultiDiscrete or "
                "MultiBinary, or one Dict or Tuple of them."
            )
        facts = {"key": key, "shape": list(part.shape), "dtype": str(part.dtype)}
        if type(part).__name__ == "Discrete":
            facts |= {"n": int(part.n), "start": int(part.start)}
        parts.append(facts)
    return parts


def generator_state(generator: np.random.Generator) -> str:
    """A fingerprint of an environment's random state."""
    state = getattr(generator, "bit_generator", None)
    return blake3(repr(getattr(state, "state", None)).encode()).hexdigest(8)


class Layout:
    def __init__(self, parts: list[dict[str, Any]]) -> None:
        self.parts = parts
        self._small = [part for part in parts if math.prod(part["shape"]) <= MOST_VALUES]
        self._large = [part for part in parts if part not in self._small]
        self.width = sum(math.prod(part["shape"]) for part in self._small)
        self.is_whole = not self._large
        self._is_plain = self.is_whole and parts[0]["key"] is None

    def encode(self, observation: Any) -> State:
        if self._is_plain:
            return np.asarray(observation, np.float32).tobytes(), None
        values = b"".join(a.astype(np.float32).tobytes() for a in _arrays(observation, self._small))
        large = b"".join(array.tobytes() for array in _arrays(observation, self._large))
        return values, blake3(large).hexdigest(16) if large else None

    def decode(self, values: Any) -> Any:
        """The observation as the environment gave it, less the parts stored as a digest."""
        if not self._small:
            raise InputError(
                f"Observations of more than {MOST_VALUES} numbers are stored only as digests. "
                "Use r.action or r.reward."
            )
        values, pieces, start = np.asarray(values), {}, 0
        for part in self._small:
            stop = start + math.prod(part["shape"])
            piece = values[start:stop].astype(part["dtype"]).reshape(part["shape"])
            pieces[part["key"]], start = piece if part["shape"] else piece.item(), stop
        if None in pieces:
            return pieces[None]
        return tuple(pieces.values()) if list(pieces) == [*range(len(self.parts))] else pieces


def _arrays(observation: Any, parts: list[dict[str, Any]]) -> Iterator[np.ndarray]:
    for part in parts:
        value = observation if part["key"] is None else observation[part["key"]]
        yield np.asarray(value, part["dtype"])
