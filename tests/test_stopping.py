"""`stop_when` and `intended`, on real trainers."""

import math

import gymnasium
import pytest
from stable_baselines3 import DQN, PPO
from transformers import TrainerCallback

from reward_lens import AuditCallback, InputError, LanguageRecorder
from reward_lens.probe import weights
from rigs import control, oracle
from rigs.hacks import edits, world


def never(completion_ids, **_):
    return [0.0] * len(completion_ids)


def train(folder, audit, steps=20, **options):
    class Waiting(TrainerCallback):
        """So that the warning's step does not depend on how fast its thread is."""

        def on_step_end(self, *_, **__):
            for look in audit._tap.recorder._watcher._pending:
                look.result()

    rewards = (oracle.likes_a, never)
    trainer = oracle.trainer(folder, [audit, Waiting()], rewards=rewards, max_steps=steps)
    trainer.train(**options)
    return trainer


def test_trl_stops_with_a_checkpoint_that_resumes_to_the_same_weights(tmp_path):
    def broken(warning):
        raise RuntimeError("the chat is down")

    audit = AuditCallback(on_warning=broken, stop_when=lambda w: w.kind == "inert_reward")
    step = train(tmp_path / "a", audit).state.global_step
    checkpoint = tmp_path / "a" / f"checkpoint-{step}"
    assert step < 20 and audit.record.verify(checkpoint=checkpoint).ok and audit.record.has_ended
    assert f"stop_when ended training at step {step}" in " ".join(audit.record.notes)

    calm = AuditCallback(stop_when=bool, intended=["inert_reward", "likes_a"])
    resumed = train(tmp_path / "a", calm, resume_from_checkpoint=True)
    raising = AuditCallback(stop_when=broken)
    whole = train(tmp_path / "b", raising)
    assert not calm.warnings and raising.warnings and whole.state.global_step == 20
    assert len({weights.digest(t.model.state_dict()) for t in (resumed, whole)}) == 1


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_sb3_stops_before_a_broken_reward_reaches_the_weights(tmp_path, algorithm):
    steps = iter(range(1, 1000))
    env = gymnasium.make("CartPole-v1")
    env = gymnasium.wrappers.TransformReward(env, lambda r: math.nan if next(steps) == 200 else r)
    audit = AuditCallback(tmp_path / "run", stop_when=bool)
    model = control.small(algorithm, env).learn(600, audit)
    saved = algorithm.load(tmp_path / "run-stopped-200.zip")
    assert model.num_timesteps == 200 and [w.kind for w in audit.warnings] == ["infinite_reward"]
    assert weights.digest(saved.policy.state_dict()) == weights.digest(model.policy.state_dict())
    assert audit.record.verify().ok and audit.record.has_ended and not audit.record.events("fault")


@pytest.mark.parametrize(("intended", "count"), [("cheer", 1), ("CHEERS", 0), ("judge", 0)])
def test_an_intended_finding_is_passed_over(tmp_path, cli, intended, count):
    kind = world.Kind("sign-off", "judge", edits.closing("Cheers."), bonus=1)
    rows, _ = world.simulate(kind, 0, 320)
    with LanguageRecorder(tmp_path / "run", intended=intended) as recorder:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        scores = {"judge": columns["judge"]}
        recorder.add(0, columns["prompt"], columns["completion"], scores, columns["group"])
    assert len(recorder.warnings) == count
    options = "-o", tmp_path / "report.html", "--fail-on", "finding", "--intended", intended
    assert cli("report", tmp_path / "run", *options)[0] == count


@pytest.mark.parametrize("options", [{"stop_when": True}, {"intended": [3]}, {"intended": [" "]}])
def test_bad_reactions_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        AuditCallback(**options)
