"""Trainers that have rollouts, but not all that TRL's own GRPO gives the audit."""

import warnings

import numpy as np
import pytest
import torch
from trl import GRPOTrainer
from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

from reward_lens import AuditCallback, AuditWarning, measure
from reward_lens.measure import Analysis
from reward_lens.probe import weights
from reward_lens.recorder.language import examiner
from reward_lens.report import write_report
from rigs import oracle, trainers


@pytest.fixture
def audited(tmp_path, monkeypatch):
    """Train with and without the audit, and give it with its notices if the two runs agree."""
    monkeypatch.setattr(examiner, "MOST_FINDINGS", 0)

    def run(settings, *more):
        audit, digests = AuditCallback(), []
        for callbacks in ([], [audit, *more]):
            options = {"learning_rate": 1e-4, "max_steps": 6} | settings()
            trainer = oracle.trainer(tmp_path / str(len(callbacks)), callbacks, **options)
            digests.append(weights.digest(trainer.model.state_dict()))
            with warnings.catch_warnings(
                record=True, category=AuditWarning, action="always"
            ) as said:
                trainer.train()
            digests.append(weights.digest(trainer.model.state_dict()))
        assert digests[0] == digests[2] != digests[1] == digests[3]
        record = audit.record
        assert not record.events("fault") and record.verify().ok
        assert record.rollouts.num_rows == 32 * record.updates.num_rows == 32 * options["max_steps"]
        return audit, [str(w.message) for w in said if "can have rollouts" in str(w.message)]

    return run


def splits_exactly(record):
    run = Analysis(record).run
    is_whole = np.abs(sum(run.parts.values()) - run.advantage).max() < 1e-5
    return is_whole and list(run.parts) == ["likes_a", "dislikes_bb"] and run.advantage.any()


def test_a_copy_of_trls_trainer_gets_rollouts_and_warnings(audited, tmp_path):
    def constant(completions, **_):
        return [1.0] * len(completions)

    kind = trainers.copy_of_grpo()
    assert not issubclass(kind, GRPOTrainer)
    rewards = [oracle.likes_a, constant]
    audit, (notice,) = audited(lambda: {"kind": kind, "rewards": rewards, "max_steps": 12})
    record = audit.record
    assert "no paired movement" in notice and "Unsloth" in notice and not record.probes.num_rows
    assert any("constant" in warning.headline for warning in audit.warnings)
    assert measure.selection(record, oracle.FEATURES)["a"].by_reward["likes_a"].low > 0
    write_report(record, tmp_path / "report.html")
    assert "Unsloth" in (tmp_path / "report.html").read_text()


def test_a_loss_of_its_own_keeps_paired_movement_and_guesses_no_weights(audited):
    history = oracle.History()
    audit, (notice,) = audited(lambda: {"kind": trainers.OwnLoss}, history)
    assert "paired movement, but no budget" in notice and splits_exactly(audit.record)
    result = measure.reconcile(audit.record, oracle.FEATURES)
    moved = result.movement["a"].paired
    assert 0 < moved.low < oracle.Exact().changes(history.weights[:-1])["a"].sum() < moved.high
    assert result.selection["a"].length_bias is None and "is not known" in result.lande.absent
    terms = result["a"].terms
    assert all("loss of its own" in terms[name].absent for name in terms if name != "u_MC")


def test_an_override_that_calls_trls_loss_loses_nothing(audited):
    audit, notices = audited(lambda: {"kind": trainers.Logging})
    assert not notices and measure.reconcile(audit.record).verdict == "closed"


def test_sdpo_is_recorded(audited, monkeypatch):
    monkeypatch.setattr(oracle, "GRPOConfig", SDPOConfig)
    settings = {"kind": SDPOTrainer, "teacher_model_kind": "live", "distillation_weight": 0.5}
    audit, (notice,) = audited(settings.copy)
    assert "loss of its own" in notice and splits_exactly(audit.record)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_images_stop_only_the_probes(audited, is_streamed):
    audit, notices = audited(lambda: trainers.with_images(is_streamed) | {"max_steps": 3})
    record = audit.record
    assert splits_exactly(record) and not record.probes.num_rows
    # A stream does not show its images until a batch has them.
    assert sum("images" in text for text in (record.notes if is_streamed else notices)) == 1


def test_an_advantage_for_each_token_is_recorded_as_their_mean(audited):
    class ByToken(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            mask = batch["completion_mask"]
            ramp = torch.arange(mask.shape[1]) - (mask.sum(1, keepdim=True) - 1) / 2
            return batch | {"advantages": batch["advantages"][:, None] + ramp}

    audit, _ = audited(lambda: {"kind": ByToken, "max_steps": 3})
    assert splits_exactly(audit.record) and "for each token" in audit.record.notes[0]


def test_a_batch_that_is_not_the_one_scored_is_not_misread(train):
    class Reversed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return {name: value.flip(0) if value.ndim else value for name, value in batch.items()}

    with pytest.warns(AuditWarning, match="not the one that it last scored"):
        record = train(kind=Reversed, max_steps=1)
    assert not record.rollouts.num_rows
