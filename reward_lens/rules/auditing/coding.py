"""Code a trace's decisions with the grammar, and compare the result with gzip."""

import gzip
import hashlib
from dataclasses import dataclass

import numpy as np

from reward_lens.record.schema import LEDGER
from reward_lens.result import Result, bullets
from reward_lens.rules.auditing import codec
from reward_lens.rules.episodes.traces import Trace
from reward_lens.rules.policy.symbolizers import Symbolizer

EPISODES_A_PREFIX, PREFIXES = 50, 6
END_OF_EPISODE = 0


@dataclass(frozen=True, repr=False)
class Coding(Result):
    """Sizes in bytes. `raw` holds the tokens at the fewest whole bytes that fit every one.

    Attributes:
        two_part: The grammar's two-part length. It is a length achieved, not the least possible.
        grammar_gzip: The terminals, productions and sequence, stored as `raw` is and gzipped.
        provenance: The ledger, which is counted in none of the others.
        prefix_ratios: `two_part` over `raw` for the first 50, 100, … episodes.
    """

    is_lossless: bool
    tokens: int
    raw: int
    gzip: int
    two_part: int
    grammar_gzip: int
    provenance: int
    prefix_ratios: tuple[float, ...]

    def __str__(self) -> str:
        return bullets(
            [
                f"{self.tokens:,} tokens take {self.raw:,} bytes raw, {self.gzip:,} gzipped, "
                f"{self.two_part:,} as a grammar and {self.grammar_gzip:,} as a gzipped grammar."
            ]
        )


def code_trace(trace: Trace, symbolizer: Symbolizer, prefixes: int = PREFIXES) -> Coding:
    """One token for each step's (cell, action), and one after each episode."""
    order = np.argsort(trace.episode, kind="stable")
    _, cells = np.unique(symbolizer(trace.observations), return_inverse=True)
    steps = (1 + cells * (trace.actions.max() + 1) + trace.actions)[order]
    ends = np.cumsum(np.bincount(trace.episode))
    tokens = np.insert(steps, ends, END_OF_EPISODE)
    grammar, raw = codec.encode(tokens), _packed(tokens)
    stops = (ends + np.arange(1, len(ends) + 1))[EPISODES_A_PREFIX - 1 :: EPISODES_A_PREFIX]
    symbols = np.concatenate([np.ravel(grammar.productions), grammar.sequence]).astype(int)
    return Coding(
        hashlib.sha256(_packed(grammar.decode())).digest() == hashlib.sha256(raw).digest(),
        len(tokens),
        len(raw),
        len(gzip.compress(raw)),
        -(-grammar.bits // 8),
        len(gzip.compress(_packed(np.array(grammar.terminals)) + _packed(symbols))),
        (trace.record.path / LEDGER).stat().st_size,
        tuple(
            codec.encode(tokens[:n]).bits / 8 / len(_packed(tokens[:n])) for n in stops[:prefixes]
        ),
    )


def _packed(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.min_scalar_type(tokens.max())).tobytes()
