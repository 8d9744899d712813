"""Symbolizers, admission, arbiters and saved policies, against cases worked by hand."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reward_lens import InputError
from reward_lens.rules import BlindSpotError, FusedPolicy
from reward_lens.rules.auditing.agreement import opportunity
from reward_lens.rules.episodes import seeds
from reward_lens.rules.fusion import learning
from reward_lens.rules.policy.banks import Bank, Rule, admit
from reward_lens.rules.policy.symbolizers import Grid

GRID = Grid(((0.0, 1.0, 2.0),))
# (cell, action, support, confidence, reward) for each of three banks. Cell 3 is blind.
RULES = [
    [(0, 0, 10, 0.9, 0.0), (1, 1, 8, 1.0, 0.0), (2, 0, 9, 0.8, 0.0)],
    [(0, 1, 99, 0.8, 0.0), (1, 1, 8, 1.0, 0.0), (2, 0, 9, 0.8, 0.0)],
    [(0, 2, 10, 0.7, 5.0), (1, 1, 8, 1.0, 0.0)],
]
BANKS = [
    Bank(f"b{i}", GRID.hash, "sampled", "", tuple(Rule(f"b{i}", *rule, ("ab",)) for rule in rules))
    for i, rules in enumerate(RULES)
]
POINTS = [[-1], [0], [1.5], [2]]


def fused(arbiter="vote", **settings):
    return FusedPolicy(GRID, BANKS, ["x (m)"], arbiter, **settings)


@pytest.mark.parametrize(
    ("arbiter", "weights", "actions"),
    [
        ("confidence", None, [0, 1, 0, 9]),
        ("support", None, [1, 1, 0, 9]),
        ("reward", None, [2, 1, 0, 9]),
        ("defer", None, [9, 1, 0, 9]),
        ("unanimous", None, [9, 1, 9, 9]),
        ("vote", [1, 1.2, 1], [1, 1, 0, 9]),
    ],
)
def test_each_arbiter(arbiter, weights, actions):
    policy = fused(arbiter, weights=weights, fallback=lambda seen: np.full(len(seen), 9))
    assert [policy(point) for point in POINTS] == actions


def test_the_random_arbiter_draws_among_the_rules():
    assert np.bincount(fused("random").act(np.full((3000, 1), -1))).min() > 900


def test_an_explanation_gives_the_condition_the_votes_and_the_flags():
    text = str(fused().explain([-1]))
    assert "x (m) < 0" in text and "conflict" in text and "b2" in text
    assert fused().explain([1.5]).condition == ("1 ≤ x (m) < 2",)
    blind = fused().explain([2])
    assert blind.blind and blind.action is None and "no fallback" in str(blind)


def test_opportunity_counts_admitted_cells():
    found = opportunity(BANKS, GRID)
    assert (found.union, found.of_all_cells, found.in_every_bank, found.unanimous) == (
        3,
        0.75,
        2,
        1,
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 0, 0, 2])), min_size=1))
def test_admission_equals_a_plain_count(pairs):
    cells, actions = np.array(pairs * 3).T
    counts, visits = Counter(pairs * 3), Counter(cells.tolist())
    expected = {(c, a, n) for (c, a), n in counts.items() if n >= 8 and n / visits[c] >= 0.7}
    places = np.arange(len(cells)) // len(pairs)
    rules = admit("", cells, actions, cells + 0.5, entries=(places, "xyz"))
    assert {(r.cell, r.action, r.support) for r in rules} == expected
    assert all(r.reward == r.cell + 0.5 and r.entries == ("x", "y", "z") for r in rules)


def test_a_trees_printed_conditions_are_its_cells():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(3000, 2)).astype(np.float32)
    labels = (np.linalg.norm(states, axis=1) > 1).astype(int)[None]
    directions = np.array([[1, 0], [0, 1], [-0.7, 1], [1, 1]])
    tree = learning.fit_tree(states, labels, np.ones(1), directions, 12)
    assert tree.cells == 12
    for cell in range(tree.cells):
        clauses = " and ".join(tree.condition(cell, ["x", "y"]))
        code = clauses.replace("≤", "<=").replace("−", "-").replace("·", "*")
        holds = [eval(code, {"x": x, "y": y}) for x, y in states[:300].tolist()]
        assert holds == (tree(states[:300]) == cell).tolist()


def test_banks_of_different_symbolizers_are_refused():
    with pytest.raises(InputError, match="different symbolizers"):
        FusedPolicy(Grid(((0.0, 1.0, 3.0),)), BANKS, ["x"])


def test_shared_seeds_are_refused():
    with pytest.raises(InputError, match="20,000,000 serves both training and evaluation"):
        seeds.require_disjoint({"training": range(10_000 * 2000, 10_000 * 2000 + 300)})


@pytest.mark.parametrize("observation", [[1, 2], [np.nan], "x", None])
def test_a_bad_observation_is_refused(observation):
    with pytest.raises(InputError, match="1 finite number"):
        fused()(observation)


def test_a_saved_policy_acts_with_numpy_alone_and_names_a_blind_spot(tmp_path):
    path = tmp_path / "policy.json"
    fused().save(path)
    assert FusedPolicy.load(path).rules == fused().rules
    with pytest.raises(BlindSpotError, match="no fallback"):
        FusedPolicy.load(path)([2])
    assert FusedPolicy.load(path, fallback=lambda seen: 7)([2]) == 7
    with pytest.raises(InputError, match="not overwritten"):
        fused().save(path)
    code = f"""
import sys, numpy
before = set(sys.modules)
from reward_lens.rules import FusedPolicy
assert FusedPolicy.load({str(path)!r})([0]) == 1
added = {{name.split(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names
assert added <= {{"reward_lens", "numpy", "cython_runtime"}} | {{n for n in added if n[0] == "_"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@given(data=st.data(), junk=st.sampled_from([None, "x", -1, 0.5, [], {}, [[1]], 10**30]))
def test_a_damaged_policy_file_is_refused(tmp_path_factory, data, junk):
    stored = parent = json.loads(json.dumps(fused().to_dict()))
    *path, last = data.draw(st.sampled_from(list(places(stored))[1:]))
    for key in path:
        parent = parent[key]
    assume(parent[last] != junk)
    parent[last] = junk
    file = tmp_path_factory.mktemp("policy") / "policy.json"
    file.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="not a saved policy"):
        FusedPolicy.load(file)
