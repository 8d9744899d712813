"""The four books on control runs."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from reward_lens import AuditCallback, InputError, measure, replay, write_report
from reward_lens.measure.reconcile.terms import TERMS
from rigs import control
from tests import browser


class SharedLayer(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.layer = torch.nn.Linear(space.shape[0], 16)

    def forward(self, observations):
        return self.layer(observations).tanh()


SHARED = {"policy_kwargs": {"features_extractor_class": SharedLayer}, "ent_coef": 0.01}


@pytest.fixture
def audit(tmp_path):
    return AuditCallback(tmp_path / "audit", probe_every=1)


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_movement_agrees_with_the_exact_change_on_the_same_states(audit, algorithm):
    buffers, env = control.Buffers(), make_vec_env("Acrobot-v1", 4)
    control.small(algorithm, env, n_steps=32, learning_rate=2e-3).learn(4096, [audit, buffers])
    moved = measure.movement(audit.record)
    assert "holds the state distribution fixed" in moved.notes[0]
    exact = buffers.exact_changes(audit.record, moved["action=0"].spans)
    changes = [[span.change for span in moved[f"action={a}"].spans] for a in range(3)]
    value, stderr = np.array([[(c.value, c.stderr) for c in row] for row in changes]).T
    assert np.mean(np.abs(value - exact) < 2 * stderr) > 0.88
    assert np.sum(value * exact) / np.sum(exact**2) == pytest.approx(1, abs=0.15)


def test_short_buffers_do_not_bias_movement(tmp_path):
    spans, covered, _ = control.compare(tmp_path, 0, A2C, 1, 2000, {})
    assert covered and np.mean(spans) > 0.9


def test_on_a2c_no_term_is_absent_and_the_value_loss_is_named(audit):
    control.small(A2C, **SHARED).learn(300, audit)
    budget = measure.reconcile(audit.record)["action=0"]
    assert budget.verdict == "closed" and tuple(budget.terms) == (*TERMS, "u_value")
    assert not any(term.absent for term in budget.terms.values())
    assert budget.terms["u_value"].u > 100 * budget.unexplained_rms
    assert budget.terms["u_entropy"].u > 100 * budget.unexplained_rms


def test_the_default_schedule_gives_a2c_a_budget(tmp_path):
    control.small(A2C).learn(300, AuditCallback(tmp_path))
    budget = measure.reconcile(tmp_path)["action=0"]
    assert budget.verdict == "closed" and "no layer" in budget.terms["u_value"].zero


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_ppo_closes_with_clipping_on(audit, env):
    settings = {"clip_range": 0.01, "clip_range_vf": 0.05, "n_epochs": 4} | SHARED
    control.small(PPO, make_vec_env(env, 2), n_steps=64, **settings).learn(768, audit)
    budget = next(iter(measure.reconcile(audit.record).values()))
    assert budget.verdict == "closed" and budget.terms["u_clip"].u > 100 * budget.unexplained_rms


def test_a_hidden_force_is_unmodelled(audit):
    model = control.small(A2C)

    def push(bias):
        bias.grad += torch.tensor([0.5, -0.5])

    model.policy.action_net.bias.register_post_accumulate_grad_hook(push)
    model.learn(200, audit)
    assert measure.reconcile(audit.record).verdict == "unmodelled"


def test_by_default_a_short_ppo_run_has_movement_and_says_why_terms_are_absent(tmp_path):
    control.small(PPO).learn(1024, AuditCallback(tmp_path))
    result = measure.reconcile(tmp_path)
    assert result.movement["action=0"].route == "paired"
    assert "probe_every" in result["action=0"].terms["u_momentum"].absent


def test_selection_is_the_covariance_within_buffers(audit):
    control.small(A2C).learn(500, audit)
    rows = audit.record.transitions
    tilt = np.array(rows["observation"].to_pylist())[:, 2] * rows["action"].to_numpy()
    pairs = zip(rows["advantage"].to_numpy().reshape(-1, 5), tilt.reshape(-1, 5), strict=True)
    blocks = np.reshape([np.cov(*pair)[0, 1] for pair in pairs], (10, 10)).mean(1)
    found = measure.selection(audit.record, {"f": lambda r: r.observation[2] * r.action})["f"].mean
    assert found.value == pytest.approx(blocks.mean(), 1e-5)
    assert found.stderr == pytest.approx(blocks.std(ddof=1) / np.sqrt(10), 1e-5)


def test_off_policy_has_curves_and_a_reason_for_the_rest(audit):
    control.small(DQN).learn(2000, audit)
    moved = measure.movement(audit.record)["action=0"]
    assert moved.route == "batch" and len(moved.curve.steps) > 3
    assert "off-policy" in measure.reconcile(audit.record).summary
    with pytest.raises(InputError, match="off-policy"):
        measure.selection(audit.record)
    with pytest.raises(InputError, match="language model"):
        measure.discover(audit.record)


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_the_report_opens(audit, tmp_path, algorithm):
    control.small(algorithm).learn(600, audit)
    write_report(audit.record, tmp_path / "report.html")
    with browser.opened(tmp_path / "report.html") as (page, events):
        text = page.inner_text("body")
        assert "600 transitions" in text and "completion" not in text and not events
        assert page.locator("#curves img").count() >= 2


def test_repeated_calls_to_learn_leave_no_gap_and_a_loaded_model_does(audit, tmp_path):
    model = control.small(PPO)
    for _ in range(3):
        model.learn(256, audit, reset_num_timesteps=False)
    moved = measure.movement(audit.record)["action=0"]
    assert moved.route == "paired" and [span.start for span in moved.spans] == [0, 4, 8, 12, 16]
    model.save(tmp_path / "model")
    PPO.load(tmp_path / "model", make_vec_env("CartPole-v1")).learn(256, audit)
    result = measure.movement(audit.record)
    assert result["action=0"].route == "batch" and "gaps" in result.notes[0]


def test_a_run_that_is_stopped_between_probes_keeps_the_paired_route(tmp_path):
    audit = AuditCallback(tmp_path / "audit")
    stopping = ConvertCallback(lambda seen, _: seen["self"].num_timesteps < 700)
    A2C("MlpPolicy", "CartPole-v1", seed=0).learn(100_000, [audit, stopping])
    result = measure.movement(audit.record)
    assert result["action=0"].route == "paired" and result.stop == result["action=0"].spans[-1].stop
    assert f"{139 - result.stop} update(s) after step {result.stop} " in result.notes[1]


@pytest.mark.parametrize("space", [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])], ids=str)
def test_actions_that_are_arrays_of_whole_numbers(audit, space):
    def make():
        return wrappers.TransformAction(gymnasium.make("CartPole-v1"), lambda a: int(a[0]), space)

    model = control.small(A2C, make()).learn(200, audit)
    assert not audit.record.notes and replay(audit.record, make, model).checkpoint.decisions
    assert measure.reconcile(audit.record)["action[0]"].verdict == "closed"
