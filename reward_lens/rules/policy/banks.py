"""A bank: one actor's rules, each a cell and the action that the actor mostly takes there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from reward_lens.errors import InputError
from reward_lens.result import Result, table

LEAST_SUPPORT, LEAST_CONFIDENCE = 8, 0.7
Labels = Literal["sampled", "greedy"]


@dataclass(frozen=True)
class Rule:
    """`entries` are the hashes of the ledger entries whose transitions give it its support."""

    source: str
    cell: int
    action: int
    support: int
    confidence: float
    reward: float
    entries: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Bank(Result):
    """`symbolizer` is the hash of the map that numbers its cells. `head` names its record."""

    source: str
    symbolizer: str
    labels: Labels
    head: str
    rules: tuple[Rule, ...]

    def __call__(self, cells: np.ndarray) -> np.ndarray:
        """The bank's action in each cell, or −1 where it has no rule."""
        return np.array([self.action_in.get(cell, -1) for cell in cells.tolist()], int)

    @cached_property
    def action_in(self) -> dict[int, int]:
        return {rule.cell: rule.action for rule in self.rules}

    def __str__(self) -> str:
        rows = [(r.cell, r.action, r.support, f"{r.confidence:.2f}") for r in self.rules]
        return table(("cell", "action", "support", "confidence"), rows)


def admit(
    source: str,
    cells: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    least_confidence: float = LEAST_CONFIDENCE,
    entries: tuple[np.ndarray, Sequence[str]] | None = None,
) -> tuple[Rule, ...]:
    """Admit c → a when n(c, a) ≥ 8 and n(c, a) / n(c) is at least `least_confidence`.

    With a `least_confidence` of 0, every cell that was visited gets its commonest action.

    Args:
        entries: Each decision's place in a list of ledger entries, and their hashes.
    """
    distinct, cell = np.unique(cells, return_inverse=True)
    shape = len(distinct), int(actions.max(initial=0)) + 1
    pair = np.ravel_multi_index((cell, actions), shape)
    counts, earned = (
        np.bincount(pair, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (None, rewards)
    )
    best, support = counts.argmax(1), counts.max(1)
    confidence = support / counts.sum(1)
    cited: list[list[str]] = [[] for _ in distinct]
    if entries:
        places, hashes = entries
        for key in np.unique((cell * len(hashes) + places)[actions == best[cell]]).tolist():
            cited[key // len(hashes)].append(hashes[key % len(hashes)])
    is_admitted = (support >= LEAST_SUPPORT) & (confidence >= least_confidence)
    return tuple(
        Rule(
            source,
            int(distinct[i]),
            int(best[i]),
            int(support[i]),
            float(confidence[i]),
            float(earned[i, best[i]] / support[i]),
            tuple(cited[i]),
        )
        for i in np.flatnonzero(is_admitted | (least_confidence == 0))
    )


def require_one_symbolizer(banks: Sequence[Bank], *others: str) -> None:
    if len(hashes := {*others, *(bank.symbolizer for bank in banks)}) > 1:
        listed = ", ".join(sorted(digest[:8] for digest in hashes))
        raise InputError(
            f"These banks come from different symbolizers ({listed}), so their cells mean "
            "different things. Induce them all with one."
        )
