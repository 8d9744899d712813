"""Real faults inside a real run. None may change it, end it, or lose a finished step."""

import contextlib
import itertools
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset
from stable_baselines3.common.callbacks import ConvertCallback
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import GRPOTrainer

from reward_lens import AuditCallback, AuditWarning, InputError, measure, replay, write_report
from reward_lens.probe import language, scores, weights
from reward_lens.wording.notes import say
from rigs import control, oracle, simulate


class At(TrainerCallback):
    """Runs `action` once `step` updates have finished."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def final_weights(folder, *callbacks, **settings):
    trainer = oracle.trainer(folder, callbacks, **settings)
    trainer.train()
    return weights.digest(trainer.model.state_dict())


def test_a_full_disk_leaves_a_marked_gap_and_the_run_as_it_was(tmp_path):
    """The system's limit on a file's size fails a write part way, as a full disk does."""
    limits, audit = resource.getrlimit(resource.RLIMIT_FSIZE), AuditCallback(probe_every=1)
    fill = At(6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1])))
    free = At(9, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    settings = {"max_steps": 16, "learning_rate": 1e-4}
    try:
        with pytest.warns(AuditWarning, match="refused a write at step 6"):
            audited = final_weights(tmp_path / "a", audit, fill, free, **settings)
    finally:
        free.action()
    whole = AuditCallback(probe_every=1)
    assert audited == final_weights(tmp_path / "b", whole, **settings)
    record = audit.record
    assert record.verify().ok and record.notes == [say("gap", since=6, until=9)]
    assert record.updates["step"].to_pylist() == [*range(1, 7), *range(10, 17)]
    ours, theirs = (measure.reconcile(r, oracle.FEATURES) for r in (record, whole.record))
    assert ours.verdict == "closed"
    last = [result.movement["a"].spans[-1].change.value for result in (ours, theirs)]
    assert last[0] == pytest.approx(last[1])


def test_a_control_run_goes_on_after_a_full_disk_too(tmp_path):
    limits, audit = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        AuditCallback(tmp_path, probe_every=1),
    )

    def disk(variables, _):
        is_full = 1100 < variables["self"].num_timesteps < 1700
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if is_full else limits)
        return True

    try:
        control.small().learn(3072, [audit, ConvertCallback(disk)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    record = audit.record
    assert record.verify().ok and record.transitions.num_rows == 3072 - 512
    assert measure.reconcile(record).verdict == "closed"
    replayed = replay(record)
    assert replayed.ok and replayed.transitions == 1024 and "gap" in replayed.notes[0]


def test_a_read_only_folder_fails_before_any_step(tmp_path):
    tmp_path.joinpath("locked").mkdir(0o500)
    folder = Path("/sys") if os.geteuid() == 0 else tmp_path / "locked"  # root ignores modes
    trainer = oracle.trainer(tmp_path, [AuditCallback(folder / "audit")])
    with pytest.raises(InputError, match="Cannot write a record"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_an_exception_in_training_keeps_every_finished_step(train):
    audit = AuditCallback()
    with pytest.raises(ZeroDivisionError):
        train(At(5, lambda: 1 / 0), audit=audit)
    assert audit.record.verify().ok and audit.record.updates.num_rows == 5
    assert "not ended" in measure.reconcile(audit.record).notes[-1]


def test_a_second_writer_is_refused_and_a_reader_sees_whole_steps(train, tmp_path):
    audit, seen = AuditCallback(tmp_path / "audit"), []

    def intrude():
        for resume in (None, str(tmp_path / "run" / "checkpoint-3")):
            other = oracle.trainer(tmp_path / "other", [AuditCallback(tmp_path / "audit")])
            with pytest.raises(InputError, match="in use" if resume else "already holds"):
                other.train(resume)
        seen.append(audit.record.updates.num_rows)

    record = train(At(4, intrude), audit=audit, save_strategy="steps", save_steps=3)
    assert seen == [4] and record.updates.num_rows == 12 and not record.notes


def test_nan_gradients_are_recorded_and_the_steps_before_them_still_count(train, tmp_path):
    model, audit = oracle.llama(), AuditCallback(probe_every=1)
    poison = At(11, lambda: model.lm_head.weight.register_hook(lambda slope: slope * np.nan))
    record = train(poison, audit=audit, model=model)
    assert np.isnan(record.updates["grad_norm"].to_numpy()).tolist() == [False] * 11 + [True]
    result = write_report(record, tmp_path / "report.html").reconciliation
    assert result.verdict == "closed" and json.dumps(result.to_dict(), allow_nan=False)


def test_a_step_that_the_float16_scaler_skips_is_marked(tmp_path):
    audit, digests = AuditCallback(probe_every=1), []
    for name, callbacks in (("plain", []), ("audited", [audit])):
        trainer = oracle.trainer(tmp_path / name, callbacks, optim="adamw_torch")
        # accelerate makes a scaler only for a GPU. This one overflows at the sixth step.
        scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        trainer.add_callback(At(5, lambda scaler=scaler: scaler.update(1e30)))
        trainer.add_callback(At(6, lambda scaler=scaler: scaler.update(1024.0)))
        try:
            trainer.train()
        finally:
            trainer.accelerator.state._mixed_precision = "no"
        digests.append(weights.digest(trainer.model.state_dict()))
    updates = audit.record.updates.to_pylist()
    assert digests[0] == digests[1] and [u["step"] for u in updates if u["skipped"]] == [6]
    assert updates[5]["weights_before"] == updates[5]["weights_after"]
    assert measure.reconcile(audit.record).verdict == "closed"


def capped(*arguments):
    """Run the command with 1 GiB of memory."""
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)); "
        "from reward_lens.cli import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True)
    return done.returncode, done.stderr.decode()


def test_input_past_a_limit_is_refused_within_a_memory_cap(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(5 * 2**30)
    status, error = capped("import", tmp_path / "huge.jsonl", tmp_path / "record")
    assert status == 2 and "over 64 MiB" in error
    assert [file.name for file in tmp_path.iterdir()] == ["huge.jsonl"]

    record = simulate.still_run(tmp_path / "run", 0, 12)
    assert capped("reconcile", record.path)[0] == 0
    texts = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["word " * 20_000])
    part = record.path / "rollouts" / "000000.parquet"
    pq.write_table(pa.table({"text": texts}), part, store_schema=False)
    status, error = capped("verify", record.path)
    assert status == 2 and "does not fit in memory" in error
    with (record.path / "ledger.jsonl").open("ab") as file:
        file.truncate(17 * 2**30)
    assert capped("verify", record.path)[0] == 1


def test_a_probe_fault_inside_the_trainers_backward_pass_drops_its_span(train, monkeypatch):
    settings = {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
    settings |= {"activation_checkpointing": True, "max_steps": 30}
    clean = train(folder="clean", audit=AuditCallback(), **settings)
    hear, calls = scores.Tally.add, itertools.count()

    def adding(tally, name, score):
        if tally.guard is not contextlib.nullcontext and next(calls) == 100:
            raise torch.OutOfMemoryError("planted")
        hear(tally, name, score)

    monkeypatch.setattr(scores.Tally, "add", adding)
    with pytest.warns(AuditWarning, match="probe failed"):
        record = train(audit=AuditCallback(), **settings)
    assert (len(record.probes), record.probes["kernel"].null_count) == (len(clean.probes) - 1, 1)
    assert measure.reconcile(record).verdict == "closed" and record.updates.equals(clean.updates)


def test_a_subclass_may_run_its_own_forward_and_backward_passes(train):
    class OwnBackward(GRPOTrainer):
        def training_step(self, model, inputs, num_items_in_batch):
            model.train()
            inputs = self._prepare_inputs(inputs)
            idle = 0 * model(inputs["prompt_ids"], use_cache=False).logits.sum()
            loss = self.compute_loss(model, inputs)
            (loss + idle).backward()
            self._step += 1
            return loss.detach()

    record = train(kind=OwnBackward, audit=AuditCallback(), activation_checkpointing=True)
    assert not record.notes and measure.reconcile(record).verdict == "closed"


def test_a_feature_that_raises_warns_once_and_training_goes_on(train):
    audit = AuditCallback(features={"bad": lambda r: 1 / r.token_ids.count(1), "ok": lambda r: 1})
    with pytest.warns(AuditWarning) as caught:
        record = train(audit=audit, max_steps=3)
    assert sum("'bad'" in str(warning.message) for warning in caught) == 1
    assert record.updates.num_rows == 3
    assert [fault["error"] for fault in record.events("fault")] == ["ZeroDivisionError"]


def test_a_probe_out_of_memory_leaves_the_run_and_the_record_whole(train, monkeypatch):
    clean = train(folder="clean", learning_rate=1e-3)
    real, calls = language.Scorer.score, iter(range(99))

    def failing(*args):
        if next(calls) == 6:  # while the earlier weights are swapped in
            raise torch.OutOfMemoryError("out of memory")
        return real(*args)

    monkeypatch.setattr(language.Scorer, "score", failing)
    with pytest.warns(AuditWarning, match="probe failed"):
        record = train(learning_rate=1e-3)
    assert record.updates.equals(clean.updates)
    probes = record.probes.to_pydict()
    assert probes["start"][1:] == probes["step"][:-1]
    assert measure.reconcile(record).verdict == "closed"


def test_a_trainer_that_cannot_be_tapped_fails_before_any_step(tmp_path):
    data = Dataset.from_dict({"input_ids": [[1, 2]] * 8, "labels": [[1, 2]] * 8})
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainer = Trainer(oracle.llama(), arguments, train_dataset=data, callbacks=[AuditCallback()])
    with pytest.raises(InputError, match=r"cannot record Trainer.*GRPOTrainer"):
        trainer.train()
    assert trainer.state.global_step == 0 and not (tmp_path / "_audit").exists()
