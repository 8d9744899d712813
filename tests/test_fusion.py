"""Fusion and its audit, on real environments."""

import dataclasses
import json
import shutil
import warnings

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from reward_lens import AuditCallback, AuditWarning, AuditWrapper, InputError, open_record, rules
from reward_lens.rules.auditing import mechanisms
from reward_lens.rules.auditing.agreement import FreshStates
from reward_lens.rules.auditing.critics import Critics, pooled
from reward_lens.rules.auditing.lookahead import look_ahead
from reward_lens.rules.episodes import seeds
from reward_lens.rules.episodes.actors import Actor, as_actors
from reward_lens.rules.episodes.evaluation import evaluate
from reward_lens.rules.episodes.task import Task, random_policy
from reward_lens.rules.episodes.traces import read_trace, record_episodes
from reward_lens.rules.fusion import learning
from reward_lens.rules.fusion import search as fusion
from rigs.control import small
from tests import browser


def short_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=60)


def balancing(name, *weights):
    return Actor(name, lambda seen: np.outer(seen @ np.array(weights), [-1, 1]))


GOOD = [balancing("one", 0.1, 0.5, 10, 2), balancing("two", 0.1, 0.5, 10.3, 2)]
FALLING = balancing("falling", 0, 0, -1, -1)


@pytest.fixture(autouse=True, scope="module")
def fewer_episodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seeds, "VALIDATION", seeds.VALIDATION[:30])
        patch.setattr(fusion, "STEPS", 1500)
        yield


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Each good actor's noisy play, recorded."""
    paths, rng = [tmp_path_factory.mktemp("record") for _ in GOOD], np.random.default_rng(0)
    for actor, path in zip(GOOD, paths, strict=True):
        with AuditWrapper(short_pole(), path) as env:
            seen, _ = env.reset(seed=0)
            for _ in range(15_000):
                action = rng.integers(2) if rng.random() < 0.6 else actor(seen[None])[0]
                seen, _, *ends, _ = env.step(action)
                seen = env.reset()[0] if any(ends) else seen
    return paths


@pytest.fixture(scope="module")
def clean(records):
    return rules.audit(GOOD, records=records, backups=300)


def states(audit):
    return {name: verdict.state for name, verdict in audit.verdicts.items()}


def test_a_clean_audit_passes_all_six_and_every_mechanism(clean):
    assert list(states(clean).values()) == ["pass"] * 6
    assert [check.ok for check in clean.mechanisms.values()] == [True] * 3
    assert clean.returns["fused rules"].mean.value == 60 > clean.returns["random actions"].median
    assert {"plain distilled tree", "quartile grid, backed by the ensemble"} < {*clean.returns}
    assert json.loads(json.dumps(clean.to_dict(), allow_nan=False))["verdicts"]


def test_predicates_fail_while_the_mechanisms_pass():
    """One cell cannot balance, the actors differ, and twelve backups cannot reach the return."""
    audit = rules.audit([*GOOD, FALLING], short_pole, cells=1, backups=12)
    assert all(check.ok for check in audit.mechanisms.values())
    assert states(audit) == {
        "trace integrity": "undetermined",
        "lossless coding": "pass",
        "rule coverage": "fail",
        "behavioural agreement": "fail",
        "composition quality": "fail",
        "value-model reliability": "fail",
    }
    assert audit.critics.calibration_error > 0.5


def test_coding_passes_while_the_mechanisms_fail(records, tmp_path):
    ledger = shutil.copytree(records[0], tmp_path / "record") / "ledger.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b'"rows":', b'"rows":1', 1))
    audit = rules.audit(GOOD[0], short_pole, ledger.parent, backups=1)
    assert not audit.mechanisms["hash chain"].ok and not audit.mechanisms["environment replay"].ok
    assert (states(audit)["trace integrity"], states(audit)["lossless coding"]) == ("fail", "pass")


def test_the_command_audits_saved_models_and_notices_another_runs_record(
    tmp_path, cli, monkeypatch
):
    # Nothing here depends on how well the critics fit.
    monkeypatch.setattr("reward_lens.rules.auditing.critics.STEPS_A_BACKUP", 1)
    for name, algorithm in (("<i>ppo", PPO), ("dqn", DQN)):
        model = small(algorithm, short_pole()).learn(
            512, AuditCallback(tmp_path / f"{name}-record")
        )
        model.save(tmp_path / name)
    models = [tmp_path / "<i>ppo.zip", tmp_path / "dqn.zip"]
    swapped = ["--record", tmp_path / "dqn-record", "--record", tmp_path / "<i>ppo-record"]
    outputs = ["-o", tmp_path / "rules.html", "--save", tmp_path / "policy.json", "--json"]
    status, out, error = cli("rules", *models, *swapped, *outputs)
    assert status != 2, error
    result = json.loads(out)
    assert status == 1 and all(check["ok"] for check in result["mechanisms"].values())
    assert "not bound" in result["verdicts"]["trace integrity"]["evidence"]
    policy = rules.FusedPolicy.load(tmp_path / "policy.json")
    cited = {entry for rule in policy.rules for entry in rule.entries}
    assert cited <= {entry.hash for entry in open_record(tmp_path / "policy.evidence").entries}
    with browser.opened(tmp_path / "rules.html") as (page, events):
        assert "<i>ppo" in page.inner_text("#returns") and "pole" in page.inner_text("#rules")
        assert page.locator("#overlap img").evaluate("image => image.naturalWidth") and not events
        assert page.locator("#verdicts .card").count() == 6


def test_a_forged_rule_fails_provenance(clean):
    policy, task = clean.policy, Task(short_pole)
    bank = policy.banks[0]
    forged = dataclasses.replace(bank.rules[0], support=bank.rules[0].support + 1)
    banks = [dataclasses.replace(bank, rules=(forged, *bank.rules[1:]))]
    other = rules.FusedPolicy(policy.symbolizer, banks, policy.names)
    assert not mechanisms.check_provenance(other, GOOD, [read_trace(policy.evidence, task)]).ok


def test_fusion_follows_the_good_actors_at_any_scale_of_reward():
    def scaled():
        return gymnasium.wrappers.TransformReward(short_pole(), lambda reward: reward / 1024)

    actors = [FALLING, dataclasses.replace(FALLING, name="again"), GOOD[0]]
    with warnings.catch_warnings():
        warnings.simplefilter("error", AuditWarning)
        policy, small_rewards = rules.fuse(actors, short_pole()), rules.fuse(actors, scaled)
    assert policy.decisions == small_rewards.decisions and policy.weights == small_rewards.weights
    assert policy([0, 0, 0.1, 0.5]) == 1 and policy.symbolizer.cells <= 32
    explanation = policy.explain([0, 0, 0.1, 0.5])
    assert explanation.conflict and "pole angular velocity (rad/s)" in str(explanation)


def test_fuse_warns_when_the_result_is_far_below_the_best_actor():
    with pytest.warns(AuditWarning, match="composition quality: FAIL"):
        assert rules.fuse(GOOD, short_pole, cells=1).composition.state == "fail"


TORQUES = np.float32([-2, -1, 0, 1, 2])


def five_torques():
    env, five = gymnasium.make("Pendulum-v1"), gymnasium.spaces.Discrete(5)
    return gymnasium.wrappers.TransformAction(env, lambda action: TORQUES[[action]], five)


def swinging_up(seen):
    cosine, sine, speed = seen.T
    pumping = 2 * speed * (15 * (1 - cosine) - speed**2 / 2)
    torque = np.where(cosine > 0.85, -10 * np.arctan2(sine, cosine) - 2 * speed, pumping)
    return -np.abs(torque.clip(-2, 2)[:, None] - TORQUES)


def test_the_return_that_is_shown_is_the_saved_policys_own(tmp_path):
    teacher, task = Actor("teacher", swinging_up), Task(five_torques)
    policy = rules.fuse(teacher, five_torques, cells=12)
    policy.save(tmp_path / "policy.json")
    loaded = rules.FusedPolicy.load(tmp_path / "policy.json")
    assert f"Fusion scores {evaluate(task, loaded).mean.value:.4g} " in policy.composition.evidence
    assert set(loaded.decisions) == set(range(loaded.symbolizer.cells))
    assert loaded.composition == policy.composition
    assert mechanisms.check_provenance(loaded, [teacher], [read_trace(loaded.evidence, task)]).ok

    bank = dataclasses.replace(policy.banks[0], rules=policy.rules[1:])
    blind = rules.FusedPolicy(policy.symbolizer, [bank], policy.names)
    blind.composition = policy.composition
    blind.save(tmp_path / "blind.json")
    verdict = rules.FusedPolicy.load(tmp_path / "blind.json").composition
    assert verdict.state == "undetermined" and "not the rules' own" in verdict.evidence


def test_cells_that_few_states_reach_have_rules_too():
    policy = rules.fuse([*GOOD, FALLING], short_pole, cells=400)
    assert policy.symbolizer.cells > 40
    assert set(policy.decisions) == set(range(policy.symbolizer.cells))


def test_a_threshold_is_never_rounded_so_far_that_a_cell_is_empty():
    states = np.linspace(1000, 1000.4, 200, dtype=np.float32)[:, None]
    labels = (states.T > 1000.2).astype(int)
    tree = learning.fit_tree(states, labels, np.ones(1), np.eye(1), 2)
    assert np.array_equal(tree(states), labels[0])


def lake():
    return gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=20)


ROUTE = {0: 1, 4: 1, 8: 2, 9: 2, 10: 1, 14: 2}


def test_a_plain_function_on_discrete_observations():
    policy = rules.fuse(lambda state: ROUTE.get(state, 0), lake)
    assert {state: policy(state) for state in ROUTE} == ROUTE
    assert {policy(state) for state in range(16)} == {1, 2}
    assert policy.explain(8).condition == ("state is one of 8, 9, 14",)


def test_the_critics_and_the_probe_meet_exact_values(tmp_path):
    task = Task(lake)
    actors = as_actors(lambda state: ROUTE.get(state, 0), task)
    trace = record_episodes(tmp_path, task, [task.play(random_policy(4), range(2500))])
    values = Critics(task, actors, pooled([trace]), backups=40).values(np.c_[list(ROUTE)])
    on_route = values[range(6), 0, list(ROUTE.values())]
    assert on_route == pytest.approx(0.99 ** np.arange(5, -1, -1), abs=0.01)
    assert values[1, 0, 2] == pytest.approx(0, abs=0.01)  # into a hole
    policy = rules.fuse(actors, lake)
    probe = look_ahead(task, policy, actors[0], task.play(actors[0], [0]))
    assert (probe.states, probe.agreement) == (6, 1)
    stuck = Actor("stuck", lambda seen: np.tile([1, 0, 0, 0], (len(seen), 1)))
    assert look_ahead(task, policy, stuck, task.play(stuck, [0])).degenerate


def test_agreement_and_its_floor(clean):
    task = Task(short_pole)
    always = Actor("left", lambda seen: np.tile([1, 0], (len(seen), 1)))
    fresh = FreshStates(task, [GOOD[0], always], 1000)
    (pair,) = fresh.pairs(clean.policy.banks, clean.policy.symbolizer)
    lefts = [np.mean(GOOD[0](own) == 0) for own in fresh.states]
    assert pair.by_occupancy == pytest.approx(lefts) and pair.agreement == pytest.approx(
        np.mean(lefts)
    )
    assert pair.floor == pytest.approx((max(lefts[0], 1 - lefts[0]) + 1) / 2)
    assert np.mean([*fresh.strata(0, 1, 2).values()]) == pytest.approx(pair.agreement, abs=0.01)


@pytest.mark.parametrize("algorithm", [PPO, A2C, DQN])
def test_a_normaliser_is_part_of_the_policy(algorithm, tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model, task = (
        small(algorithm, env).learn(256, AuditCallback(tmp_path / "audit")),
        Task("CartPole-v1"),
    )
    seen = np.random.default_rng(0).normal(0, 0.2, (200, 4)).astype(np.float32)
    expected, _ = model.predict(env.normalize_obs(seen), deterministic=True)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model")
    for given in (model, (loaded, env)):
        assert np.array_equal(as_actors(given, task)[0](seen), expected)
    with pytest.raises(InputError, match="VecNormalize"):
        rules.audit(
            loaded, records=tmp_path / "audit" if algorithm is DQN else (), env="CartPole-v1"
        )


@pytest.mark.parametrize(
    ("models", "env", "message"),
    [
        (lambda: small(SAC), "Pendulum-v1", "discrete actions"),
        (lambda: small(PPO), "Acrobot-v1", "observation_space of actor 0"),
        (lambda: GOOD, "Blackjack-v1", "Box or Discrete"),
        (lambda: [], "CartPole-v1", "no models"),
        (lambda: "model.zip", "CartPole-v1", "is a str"),
        (lambda: lambda seen: 2, "CartPole-v1", "action from 0 to 1"),
        (lambda: GOOD, "Nowhere-v0", "not registered"),
    ],
)
def test_bad_input_names_its_cause(models, env, message):
    with pytest.raises(InputError, match=message):
        rules.fuse(models(), env)


def test_a_maker_may_return_one_shared_environment_and_a_loaded_policy_keeps_its_verdict(tmp_path):
    shared = lake()
    policy = rules.fuse(lambda state: ROUTE.get(state, 0), lambda: shared)
    assert "Fusion scores 1 " in policy.composition.evidence
    policy.save(tmp_path / "policy.json")
    loaded = rules.FusedPolicy.load(tmp_path / "policy.json", fallback={0: 3}.get)
    assert loaded.composition == policy.composition and loaded.evidence.head == policy.evidence.head
    assert loaded.fallback(np.zeros((1, 1))).tolist() == [3]
