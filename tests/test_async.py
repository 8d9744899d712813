"""AsyncGRPO: its real trainer, queue and scoring process."""

import asyncio
import pickle
import queue
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import TrainerCallback
from trl.trainer import async_grpo_trainer as trl

from reward_lens import AuditCallback, AuditWarning, InputError, measure
from reward_lens.measure import Analysis
from reward_lens.probe import weights
from reward_lens.tap.trl import scorer
from rigs import asynchronous, oracle


@pytest.fixture(autouse=True, scope="module")
def _standing_in():
    with asynchronous.standing_in():
        yield


class Truth(TrainerCallback):
    """The samples that reached the trainer, and the groups in each update."""

    def __init__(self, trainer):
        self.trainer, self.samples, self.updates = trainer, [], []

    def on_train_begin(self, *_, **__):
        get, step = self.trainer.rollout_queue.get, self.trainer.training_step

        def watched_get(*args, **kwargs):
            self.samples.append(get(*args, **kwargs))
            return self.samples[-1]

        def watched_step(model, inputs, count):
            self.updates.append(inputs["global_group_ids"][0].tolist())
            return step(model, inputs, count)

        self.trainer.rollout_queue.get, self.trainer.training_step = watched_get, watched_step


@pytest.fixture(scope="module")
def run(tmp_path_factory, _standing_in):
    folder, audit = tmp_path_factory.mktemp("async"), AuditCallback()
    plain = asynchronous.trainer(folder / "plain", weight_sync_steps=2)
    plain.train()
    settings = {"weight_sync_steps": 2, "save_strategy": "steps", "save_steps": 6}
    audited = asynchronous.trainer(folder / "audited", [audit], **settings)
    audited.add_callback(truth := Truth(audited))
    with pytest.warns(AuditWarning, match="can have rollouts.*no paired movement.*older weights"):
        audited.train()
    return SimpleNamespace(plain=plain, audited=audited, record=audit.record, truth=truth)


def test_the_run_is_unchanged_and_digested(run):
    plain, audited = (weights.digest(t.model.state_dict()) for t in (run.plain, run.audited))
    assert plain == audited != weights.digest(oracle.llama().state_dict())
    record = run.record
    assert not record.events("fault") and not record.notes
    assert record.updates["weights_after"][-1].as_py() == plain
    assert record.verify(checkpoint=f"{run.audited.args.output_dir}/checkpoint-6").ok
    logs = run.audited.state.log_history[:12]
    for name in ("learning_rate", "grad_norm"):
        assert record.updates[name].to_pylist() == pytest.approx([log[name] for log in logs])
    assert any("audit/tied_groups" in log for log in logs)


def test_each_group_is_recorded_once_with_each_rewards_scores(run):
    rows, analysed = run.record.rollouts.to_pylist(), Analysis(run.record).run
    samples = [sample for sample in run.truth.samples if not isinstance(sample, int)]
    is_tied = analysed.tied[analysed.groups.index]
    assert analysed.tied.sum() == len(run.truth.samples) - len(samples) >= len(analysed.tied) / 3
    trained = [row for row, tied in zip(rows, is_tied, strict=True) if not tied]
    # The queue may have handed over only a part of the last group.
    assert 0 <= len(trained) - len(samples) < asynchronous.GROUP
    for row, sample in zip(trained, samples, strict=False):
        assert row["prompt_token_ids"] + row["token_ids"] == sample.input_ids.tolist()
        assert (row["advantage"], row["text"]) == (
            sample.advantage,
            sample.completion[0]["content"],
        )
        assert row["reward/likes_a"] == row["token_ids"].count(1)
        assert (row["reward/patchy"] is None) == (row["token_ids"][0] == 3)
    selection = measure.selection(run.record, oracle.FEATURES)
    assert list(selection.shares) == ["likes_a", "patchy"] and selection["a"].mean.low > 0
    assert selection["a"].length_bias is None


def test_staleness_counts_updates_and_not_syncs(run):
    versions = {s.group_id: s.model_version for s in run.truth.samples if not isinstance(s, int)}
    # Version 1 is synced before the first update, and another after every second one.
    ages = [
        step - 2 * (min(map(versions.get, groups)) - 1)
        for step, groups in enumerate(run.truth.updates)
    ]
    assert run.record.updates["staleness"].to_pylist() == ages and max(ages) > 2
    assert "is not known" in measure.reconcile(run.record).lande.absent


def test_a_callback_that_comes_after_the_worker_is_told_where_to_go(tmp_path):
    trainer = asynchronous.trainer(tmp_path)
    trainer.add_callback(AuditCallback())
    with pytest.raises(InputError, match=r"AsyncGRPOTrainer\(callbacks="):
        trainer.train()


def scored(tmp_path, turns, **data):
    """What the loop queues for a group of two rollouts, the first of which has these turns."""
    worker = asynchronous.trainer(tmp_path).rollout_worker
    shared = dict.fromkeys(("model_version_value", "token_allowance", "heartbeat_value"))
    shared |= dict.fromkeys(("failed_event", "exception_info_queue", "metrics_queue"))
    loop = scorer.reporting_loop(
        asynchronous.Loop, **worker._loop_kwargs, **shared, rollout_buffer=queue.Queue()
    )
    chats = [[asynchronous.turn(*turn) for turn in c] for c in (turns, [([1], [0])])]
    rollouts = [
        trl.Rollout([], [i for t in chat for i in t.output_ids], chat, 0, 0) for chat in chats
    ]
    group = trl.RolloutGroup(
        prompts=[[]] * 2,
        reward_kwargs={"is_hard": [False] * 2, **data},
        completions=[[]] * 2,
        completions_ids=[rollout.completion_ids for rollout in rollouts],
        completions_sequences=[trl._chain_to_sequences(rollout)[0] for rollout in rollouts],
        **dict.fromkeys(("tool_call_counts", "tool_failure_counts"), (0, 0)),
        **dict.fromkeys(("model_version", "group_id", "row_index"), 0),
        **dict.fromkeys(("env_rewards", "rollout_rewards"), (None, None)),
    )
    sample, *_ = asyncio.run(loop._score_group(group))
    loop._put_in_buffer(sample)
    parcel = loop.rollout_buffer.get_nowait()
    assert parcel.item is sample
    return parcel.group


def test_what_a_tool_wrote_is_masked(tmp_path):
    seen = pickle.loads(scored(tmp_path, [([4], [1, 1]), ([4, 1, 1, 3, 3], [2, 0])])).generation
    assert seen.prompt_ids == [[4], [1]] and seen.token_ids == [[1, 1, 3, 3, 2, 0], [0]]
    assert seen.model_masks == [[1, 1, 0, 0, 1, 1], None]
    assert np.array_equal(seen.rewards[:2], [[2, 0], [-0.5, 0]])


def test_a_rewritten_chat_keeps_only_the_models_tokens(tmp_path):
    seen = pickle.loads(scored(tmp_path, [([4], [1, 1]), ([4, 3], [2, 0])])).generation
    assert seen.prompt_ids[0] is None and seen.token_ids[0] == [1, 1, 2, 0]


def test_a_group_that_cannot_be_sent_costs_the_trainer_nothing(tmp_path):
    assert "in the scoring process" in scored(tmp_path, [([4], [1])], check=[lambda: 0] * 2)
