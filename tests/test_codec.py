import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_lens import InputError
from reward_lens.rules.auditing import codec

TOKENS = st.lists(st.sampled_from([0, 0, 0, 1, 1, 7, 10**12]), max_size=300)


def replaced(sequence, pair, symbol):
    result, i = [], 0
    while i < len(sequence):
        hit = tuple(sequence[i : i + 2]) == pair
        result.append(symbol if hit else sequence[i])
        i += 1 + hit
    return result


def naive(tokens, most):
    terminals = sorted(set(tokens))
    sequence, productions = [terminals.index(token) for token in tokens], []
    while len(productions) < most:
        pairs = sorted(set(zip(sequence, sequence[1:], strict=False)))  # noqa: RUF007
        counts = Counter({p: len(sequence) - len(replaced(sequence, p, -1)) for p in pairs})
        if max(counts.values(), default=0) < 2:
            break
        productions.append(counts.most_common(1)[0][0])
        sequence = replaced(sequence, productions[-1], len(terminals) + len(productions) - 1)
    return productions, sequence


@given(TOKENS)
def test_decoding_restores_the_tokens(tokens):
    assert codec.encode(tokens).decode().tolist() == tokens


@given(TOKENS, st.integers(0, 20))
def test_it_agrees_with_a_naive_re_pair(tokens, most):
    grammar = codec.encode(tokens, most)
    assert (list(grammar.productions), grammar.sequence.tolist()) == naive(tokens, most)


def test_the_two_part_length_follows_its_formula():
    grammar = codec.encode([3, 5, 9] * 8)
    assert (len(grammar.productions), len(grammar.sequence)) == (4, 2)
    gammas = sum(2 * math.floor(math.log2(n + 1)) + 1 for n in (3, 4, 2, 3, 5, 9))
    assert grammar.bits == gammas + (2 * 4 + 2) * 3


@pytest.mark.parametrize("tokens", [[0.5], [-1], np.zeros((2, 2), int)])
def test_other_input_is_refused(tokens):
    with pytest.raises(InputError, match="whole numbers"):
        codec.encode(tokens)
