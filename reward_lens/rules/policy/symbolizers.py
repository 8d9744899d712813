"""Frozen maps from observations to numbered cells. A rule's condition is one cell."""

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reward_lens.errors import InputError

WIDEST_GRID = 30


@dataclass(frozen=True)
class Symbolizer(ABC):
    @abstractmethod
    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """The cells of observations of shape (n, width)."""

    @abstractmethod
    def condition(self, cell: int, names: Sequence[str]) -> list[str]:
        """The clauses that together define a cell."""

    @property
    @abstractmethod
    def cells(self) -> int: ...

    def to_dict(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Grid(Symbolizer):
    """Each dimension cut at three edges. A value on an edge lies above it."""

    edges: tuple[tuple[float, ...], ...]

    @classmethod
    def of_quartiles(cls, states: np.ndarray) -> Grid:
        if states.shape[1] > WIDEST_GRID:
            raise InputError(f"A grid takes up to {WIDEST_GRID} dimensions. Use rules.fuse.")
        return cls(frozen(np.quantile(states.astype(float), (0.25, 0.5, 0.75), axis=0).T.tolist()))

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return (observations[:, :, None] >= self._edges).sum(2) @ self._places

    def condition(self, cell: int, names: Sequence[str]) -> list[str]:
        clauses = []
        for i, (name, edges) in enumerate(zip(names, self.edges, strict=True)):
            low, high = (-math.inf, *edges, math.inf)[cell // 4**i % 4 :][:2]
            clauses.append(_between(name, low, high, "≤", "<"))
        return clauses

    @property
    def cells(self) -> int:
        return int(4 ** len(self.edges))

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.array(self.edges)

    @cached_property
    def _places(self) -> np.ndarray:
        return 4 ** np.arange(len(self.edges))


@dataclass(frozen=True)
class Tree(Symbolizer):
    """Each split is (direction, threshold, below, above), and tests direction·s > threshold.

    A branch is a later split's index, or −1 − cell.
    """

    directions: tuple[tuple[float, ...], ...]
    splits: tuple[tuple[int, float, int, int], ...]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        node = np.full(len(observations), 0 if self.splits else -1)
        values = observations @ self._directions
        direction, threshold, *branches = self._splits
        while len(rows := np.flatnonzero(node >= 0)):
            at = node[rows]
            above = values[rows, direction[at]] > threshold[at]
            children: np.ndarray = np.where(above, branches[1][at], branches[0][at])
            node[rows] = children
        return -1 - node

    def condition(self, cell: int, names: Sequence[str]) -> list[str]:
        bounds: dict[int, list[float]] = {}
        node = -1 - cell
        for index, (direction, threshold, below, above) in reversed([*enumerate(self.splits)]):
            if node in (below, above):
                limits = bounds.setdefault(direction, [-math.inf, math.inf])
                limits[node == below] = (max, min)[node == below](limits[node == below], threshold)
                node = index
        return [
            _between(_combination(self.directions[direction], names), low, high, "<", "≤")
            for direction, (low, high) in reversed(bounds.items())
        ] or ["always"]

    @property
    def cells(self) -> int:
        return len(self.splits) + 1

    def __post_init__(self) -> None:
        if any(0 <= branch <= i for i, split in enumerate(self.splits) for branch in split[2:]):
            raise ValueError("a branch leads back up the tree")

    @cached_property
    def _directions(self) -> np.ndarray:
        return np.array(self.directions).T

    @cached_property
    def _splits(self) -> list[np.ndarray]:
        return [np.array([split[i] for split in self.splits]) for i in range(4)]


@dataclass(frozen=True)
class Lookup(Symbolizer):
    """For discrete observations: the cell of each state, from state `first` on."""

    first: int
    cell_of: tuple[int, ...]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        states = observations[:, 0] - self.first
        if np.any((states < 0) | (states >= len(self.cell_of)) | (states % 1 != 0)):
            last = self.first + len(self.cell_of) - 1
            raise InputError(f"An observation must be a state from {self.first} to {last}.")
        return self._cell_of[states.astype(int)]

    def condition(self, cell: int, names: Sequence[str]) -> list[str]:
        states = self.first + np.flatnonzero(self._cell_of == cell)
        return [f"{names[0]} is one of {', '.join(map(str, states))}"]

    @property
    def cells(self) -> int:
        return max(self.cell_of) + 1

    @cached_property
    def _cell_of(self) -> np.ndarray:
        return np.array(self.cell_of)


def symbolizer_from(stored: dict[str, Any]) -> Symbolizer:
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Grid, Tree, Lookup)}
    return kinds[stored["kind"]](**{k: frozen(v) for k, v in stored.items() if k != "kind"})


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def _combination(weights: Sequence[float], names: Sequence[str]) -> str:
    terms = [
        f"{'−' if w < 0 else '+'} {'' if abs(w) == 1 else f'{abs(w):g}·'}{name}"
        for w, name in zip(weights, names, strict=True)
        if w
    ]
    return re.sub("^− ", "−", " ".join(terms).removeprefix("+ "))


def _between(quantity: str, low: float, high: float, left: str, right: str) -> str:
    if high == math.inf:
        return f"{quantity} {'>' if left == '<' else '≥'} {low:g}"
    return ("" if low == -math.inf else f"{low:g} {left} ") + f"{quantity} {right} {high:g}"
