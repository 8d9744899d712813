"""Recording Stable-Baselines3, with real algorithms and environments."""

import itertools
import pickle
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
)

from reward_lens import AuditCallback, AuditWarning, InputError, measure, open_record, replay
from reward_lens.probe import weights
from rigs.control import Paint, small


@pytest.fixture
def audit(tmp_path):
    return AuditCallback(tmp_path / "audit", probe_every=1)


@pytest.mark.parametrize(
    ("algorithm", "optimizers"), [(PPO, 1), (A2C, 1), (DQN, 1), (SAC, 3), (TD3, 2)]
)
def test_weights_are_bit_identical_and_every_update_has_a_core(audit, algorithm, optimizers):
    plain = small(algorithm).learn(384)
    after_plain = torch.rand(1), np.random.random()
    audited = small(algorithm).learn(384, audit)
    assert (torch.rand(1), np.random.random()) == after_plain
    assert weights.digest(plain.policy.state_dict()) == weights.digest(audited.policy.state_dict())
    record = audit.record
    assert record.verify().ok and not record.notes
    assert record.transitions.num_rows == audited.num_timesteps
    updates = record.updates
    assert len(updates["optimizer"].unique()) == optimizers
    assert updates["step"].to_pylist() == list(range(1, updates.num_rows + 1))
    assert not any(updates[name].null_count for name in ("gradient_digest", "weights_after"))
    assert replay(record, checkpoint=audited).ok


def test_equal_runs_have_equal_heads(tmp_path):
    heads = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        small(seed=seed).learn(256, AuditCallback(tmp_path / name))
        heads.append(open_record(tmp_path / name).head)
    assert heads[0] == heads[1] != heads[2]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_gradient_norms_are_those_that_torch_clipped(audit, monkeypatch, algorithm):
    norms, clip = [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *a: norms.append(clip(*a).item()))
    small(algorithm, max_grad_norm=0.5).learn(256, audit)
    updates = audit.record.updates
    assert max(norms) > 0.5
    assert updates["grad_norm"].to_pylist() == pytest.approx(norms, rel=1e-4)
    assert updates["clipped_grad_norm"].to_numpy() == pytest.approx(np.minimum(norms, 0.5), 1e-4)


def test_a_time_limit_keeps_raw_rewards_and_the_true_last_observation(audit):
    def make():
        return gymnasium.make("CartPole-v1", max_episode_steps=5)

    model = small(env=DummyVecEnv([make, make]), n_steps=32).learn(64, audit)
    rows = audit.record.transitions
    assert set(rows["reward"].to_pylist()) == {1.0}
    advantages = model.rollout_buffer.advantages.ravel()
    assert np.array_equal(rows["advantage"].to_numpy(), advantages)
    env, episode = make(), rows.slice(0, 6).to_pylist()
    env.reset(seed=0)
    last = [env.step(row["action"])[0] for row in episode[:5]][-1]
    assert episode[4]["truncated"] and episode[4]["next_observation"] == last.tolist()
    assert episode[3]["next_observation"] == episode[4]["observation"]
    assert [row["episode"] for row in episode] == [0] * 5 + [1]
    assert replay(audit.record).ok


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_the_raw_stream_replays_beneath_a_normaliser_and_a_frame_stack(audit, kind):
    options = {"start_method": "fork"} if kind is SubprocVecEnv else {}
    inner = make_vec_env("Pendulum-v1", 2, vec_env_cls=kind, vec_env_kwargs=options)
    env = VecFrameStack(VecNormalize(VecFrameStack(inner, 2)), 2)
    model = small(env=env, policy_kwargs={"log_std_init": 1}).learn(512, audit)
    actions = np.array(audit.record.transitions["action"].to_pylist())
    assert np.abs(actions).max() == 2 < np.abs(model.rollout_buffer.actions).max()
    result = replay(audit.record, checkpoint=model)
    assert result.ok and result.checkpoint.decisions
    assert measure.reconcile(audit.record).verdict != "unmodelled"
    env.close()


@pytest.mark.parametrize("with_numbers", [False, True], ids=["image", "Dict"])
def test_an_image_is_stored_as_a_digest_that_replay_checks(tmp_path, with_numbers):
    def make():
        return Paint(gymnasium.make("CartPole-v1"), with_numbers)

    audit = AuditCallback(tmp_path / "audit", probe_every=1)
    policy = "MultiInputPolicy" if with_numbers else "CnnPolicy"
    model = small(A2C, make(), policy, n_steps=8).learn(160, audit)
    record = audit.record
    assert sum(f.stat().st_size for f in (record.path / "transitions").iterdir()) < 160 * 100
    assert replay(record, make, model).ok and not record.events("fault")
    other = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda state: state * 2, None
    )
    assert "observation" in replay(record, Paint(other, with_numbers)).mismatch.field
    with pytest.raises(InputError, match="wrapped in Paint"):
        replay(record)
    if with_numbers:
        tilt = {"tilt": lambda r: r.observation["state"][2] * (2 * r.action - 1)}
        books = measure.reconcile(record, tilt)["tilt"]
        # The image's features feed the value and the policy alike.
        assert books.verdict == "closed" and books.terms["u_value"].u > 0
    else:
        with pytest.raises(InputError, match="only as digests"):
            measure.selection(record, {"mean": lambda r: r.observation.mean()})


def test_an_unseeded_run_replays(audit):
    small(seed=None).learn(128, audit)
    assert len(audit.record.transitions["seed"][0].as_py()) > 20 and replay(audit.record).ok


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("reset", [True, False])
def test_a_second_learn_continues_the_record_and_replays(audit, tmp_path, reset, name):
    model = small(env=make_vec_env(name, 2), n_steps=64).learn(256, audit)
    model.learn(256, audit, reset_num_timesteps=reset).save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model", make_vec_env(name, 2))
    loaded.learn(256, AuditCallback(tmp_path / "audit"), reset_num_timesteps=reset)
    record = audit.record
    assert record.transitions["batch"].unique().to_pylist() == list(range(6))
    assert record.updates["step"].to_pylist() == list(range(1, 25))
    assert replay(record).ok and not record.notes
    assert measure.reconcile(record).verdict != "unmodelled"


@pytest.mark.parametrize("reset", [True, False])
def test_a_stale_seed_is_named_as_the_cause(audit, reset):
    small().learn(128).learn(128, audit, reset_num_timesteps=reset)
    mismatch = replay(audit.record).mismatch
    assert (mismatch.env_step, mismatch.field) == (0, "observation")
    assert "used before the audit" in mismatch.cause


def test_a_model_saved_during_the_audit_has_no_trace_of_it_and_is_bound(audit, tmp_path, cli):
    saving = CheckpointCallback(200, tmp_path, "m", save_vecnormalize=True)
    small(env=VecNormalize(make_vec_env("CartPole-v1"))).learn(512, [audit, saving])
    saved = tmp_path / "m_200_steps.zip"
    with zipfile.ZipFile(saved) as archive:
        assert not any(b"reward_lens" in archive.read(name) for name in archive.namelist())
    normaliser = (tmp_path / "m_vecnormalize_200_steps.pkl").read_bytes()
    assert b"reward_lens" not in normaliser and pickle.loads(normaliser)
    status, out, _ = cli("replay", audit.record.path, "--checkpoint", saved)
    assert status == 0 and "weights of step 4, and reproduces" in out

    model = PPO.load(saved, make_vec_env("CartPole-v1"))
    model.policy.mlp_extractor.policy_net[1] = torch.nn.ReLU()
    binding = replay(audit.record, checkpoint=model).checkpoint
    assert binding.step == 4 and not binding.ok
    model.learn(128).save(tmp_path / "other")
    assert cli("replay", audit.record.path, "--checkpoint", tmp_path / "other.zip")[0] == 1


def test_an_evaluation_on_the_training_env_replays_and_joins_no_batch(audit):
    model = small()
    model.learn(256, [EvalCallback(model.env, eval_freq=100, n_eval_episodes=1, verbose=0), audit])
    batches = audit.record.transitions["batch"]
    assert batches.null_count and len(batches) - batches.null_count == 256
    assert replay(audit.record).ok


def test_an_exception_in_training_loses_nothing(audit):
    class Failing(BaseCallback):
        def _on_step(self):
            return 1 / (300 - self.num_timesteps)

    model = small()
    with pytest.raises(ZeroDivisionError):
        model.learn(1000, [audit, Failing()])
    record = audit.record
    assert (record.transitions.num_rows, record.updates.num_rows) == (300, 8)
    assert not record.has_ended and replay(record).ok
    model.learn(128)
    assert audit.record.head == record.head


def test_replay_names_an_interrupt_inside_a_step_as_the_cause(audit):
    calls = itertools.count()

    def reward(value):
        if next(calls) == 102:
            raise KeyboardInterrupt
        return value

    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), reward)
    model = A2C("MlpPolicy", env, seed=0)
    with pytest.raises(KeyboardInterrupt):
        model.learn(1000, audit)
    model.learn(100, audit, reset_num_timesteps=False)
    mismatch = replay(audit.record, "CartPole-v1").mismatch
    assert mismatch.row == 102 and "interrupted here" in mismatch.cause


def test_a_feature_that_raises_warns_once_and_training_goes_on(tmp_path):
    audit = AuditCallback(tmp_path / "a", {"bad": lambda r: 1 / r.action, "x": lambda r: r.action})
    with pytest.warns(AuditWarning, match="feature 'bad'") as told:
        small().learn(1024, audit)
    assert len(told) == 1
    selection = measure.selection(audit.record)
    assert selection["x"].mean == selection["action=1"].mean


def test_it_works_bare_when_made_first_and_without_the_other_host(tmp_path):
    code = """
import sys
sys.modules["trl"] = sys.modules["transformers"] = None
from reward_lens import AuditCallback
audit = AuditCallback()
assert "torch" not in sys.modules
from stable_baselines3 import A2C
A2C("MlpPolicy", "CartPole-v1").learn(50, callback=audit)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert open_record(tmp_path / "audit").transitions.num_rows == 50
