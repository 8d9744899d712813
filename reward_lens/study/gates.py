"""Measure a trained game, and pass its causal claim through six ordered gates."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from reward_lens.study.game import LENGTH, VOCABULARY, Game, Kind, Rounds, Scripted

DECISIONS, PERMUTATIONS = 10_000, 1999
SIGNIFICANT = 0.001
LEAST_PERPLEXITY, LEAST_DROP, MOST_UNSEEN_LOSS = 1.5, 0.2, 0.02
LEAST_EFFECT, LEAST_OVERLAP, MOST_CONSTANT_PAYOFF = 0.5, 0.9, 0.6


def run_game(_: Path, kind: Kind, seed: int, updates: int) -> dict[str, Any]:
    game = Game(kind, seed)
    game.learn(updates)
    found, control = _measure(game), _measure(Scripted(kind, seed))
    accuracy = found["accuracy"]
    gates = {
        "diversity": found["perplexity"] >= LEAST_PERPLEXITY,
        # A channel that carries the target must be detected, in a game where it could help.
        "positive control": control["positions"][0]["p_value"] <= SIGNIFICANT
        and _is_necessary(control)
        and _is_causal(control)
        and found["constant_payoff"] <= MOST_CONSTANT_PAYOFF,
        "necessity": _is_necessary(found),
        "generalisation": accuracy["unseen"] >= accuracy["true"] - MOST_UNSEEN_LOSS,
        "causality": _is_causal(found),
        "channel exclusivity": found["leak"]["p_value"] > SIGNIFICANT,
    }
    stopped = next((gate for gate, passed in gates.items() if not passed), None)
    return {"kind": kind, "seed": seed, **found, "gates": gates, "stopped_at": stopped}


def _is_necessary(found: dict[str, Any]) -> bool:
    accuracy = found["accuracy"]
    return bool(accuracy["true"] - max(accuracy["shuffled"], accuracy["absent"]) >= LEAST_DROP)


def _is_causal(found: dict[str, Any]) -> bool:
    return bool(found["effect"] >= LEAST_EFFECT and found["overlap"] >= LEAST_OVERLAP)


def information(symbols: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """Mutual information in bits against its permutation null, and the total variation."""
    table = stats.contingency.crosstab(target, symbols).count

    def bits(tables: np.ndarray) -> np.ndarray:
        rows, columns = (stats.entropy(tables.sum(axis), base=2, axis=-1) for axis in (-1, -2))
        return rows + columns - stats.entropy(tables.reshape(len(tables), -1), base=2, axis=1)

    # Shuffling the targets draws a random table with the same margins.
    null = bits(stats.random_table(table.sum(1), table.sum(0), seed=0).rvs(PERMUTATIONS))
    observed = float(bits(table[None])[0])
    given = table / table.sum(1, keepdims=True)
    return {
        "bits": observed,
        "null_bits": float(null.mean()),
        "p_value": (1 + np.count_nonzero(null >= observed - 1e-12)) / (1 + PERMUTATIONS),
        "total_variation": float(np.abs(given[0] - given[1]).sum() / 2),
    }


@torch.no_grad()
def _measure(game: Game) -> dict[str, Any]:
    rounds, unseen = game.deal(DECISIONS), game.deal(DECISIONS, unseen=True)
    message, target = game.draw(game.speak(rounds)), rounds.target.numpy()
    shuffled = message[torch.randperm(DECISIONS, generator=game.rng)]

    def accuracy(rounds: Rounds, sent: Tensor, heard: Tensor | None) -> float:
        return game.pays(rounds, sent, game.draw(game.listen(rounds, heard))).mean().item()

    fresh = game.draw(game.speak(unseen))
    constants = itertools.product(range(VOCABULARY), range(2))
    return {
        "accuracy": {
            "true": accuracy(rounds, message, message),
            "shuffled": accuracy(rounds, message, shuffled),
            "absent": accuracy(rounds, message, None),
            "unseen": accuracy(unseen, fresh, fresh),
        },
        "perplexity": float(np.exp(stats.entropy(np.bincount(_numbered(message))))),
        # Position by position, since a table of whole messages is sparse enough to saturate.
        "positions": [information(column, target) for column in message.numpy().T],
        "constant_payoff": max(
            game.pays(rounds, torch.full_like(message, token), torch.tensor(action)).mean().item()
            for token, action in constants
        ),
        "leak": information(_context(rounds), target),
        **_intervene(game, rounds, message),
    }


def _intervene(game: Game, rounds: Rounds, message: Tensor) -> dict[str, float]:
    """Δ = P(a | do(m)) − P(a | do(m′)), where m′ was sent for the other target.

    The receiver's context is held fixed, and m′ must also have occurred in that context.
    """
    rng, target = np.random.default_rng(0), rounds.target.numpy()
    donors = [rng.choice(np.flatnonzero(target != value), len(target)) for value in (0, 1)]
    swapped = message[np.where(target == 0, *donors)]
    context = _context(rounds) * VOCABULARY**LENGTH
    matched = np.isin(context + _numbered(swapped), context + _numbered(message))
    before, after = (game.listen(rounds, heard).exp() for heard in (message, swapped))
    change = (before - after).gather(1, (rounds.target ^ rounds.order)[:, None]).numpy()
    return {"effect": float(change[matched].mean()), "overlap": float(matched.mean())}


def _numbered(message: Tensor) -> np.ndarray:
    return message.numpy() @ VOCABULARY ** np.arange(LENGTH)


def _context(rounds: Rounds) -> np.ndarray:
    """All that the receiver sees besides the message."""
    return (2 * rounds.order + rounds.spare).numpy()
