"""What a trainer sends to the Hub. A stand-in for the Hub's API applies its real filter."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import CommitScheduler
from huggingface_hub.utils import filter_repo_objects

from reward_lens import AuditCallback
from rigs import oracle

PUSHING = {
    "push_to_hub": True,
    "save_strategy": "steps",
    "save_steps": 2,
    "max_steps": 4,
    "per_device_train_batch_size": 8,
}


class Hub:
    def __init__(self):
        self.files = set()

    def create_repo(self, repo_id, **_):
        return SimpleNamespace(repo_id=repo_id)

    def upload_folder(self, *, folder_path, ignore_patterns=None, **_):
        folder, done = Path(folder_path), Future()
        names = [f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file()]
        kept = filter_repo_objects(names, ignore_patterns=ignore_patterns)
        self.files |= {folder / name for name in kept}
        done.set_result(None)
        return done

    def run_as_future(self, function):
        done = Future()
        done.set_result(function())
        return done

    def create_commit(self, *, operations, **_):
        self.files |= {Path(operation.path_in_repo) for operation in operations}

    def holds_a_record(self):
        names = {"record.json", "ledger.jsonl", ".lock", "rollouts", "updates", "probes"}
        return any(names & {file.name, file.parent.name} for file in self.files)


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    return hub


@pytest.mark.parametrize("place", [None, "audit", "logs/run [1]/mine"])
def test_no_record_is_uploaded_during_training_or_after_it(tmp_path, hub, place):
    audit = AuditCallback(place and tmp_path / place)
    trainer = oracle.trainer(tmp_path, [audit], hub_strategy="checkpoint", **PUSHING)
    trainer.train()
    assert tmp_path / "checkpoint-2" / "model.safetensors" in hub.files
    trainer.push_to_hub()
    assert tmp_path / "README.md" in hub.files and not hub.holds_a_record()
    assert audit.record.verify().ok


def test_earlier_records_are_withheld_though_nothing_is_trained(tmp_path, hub, monkeypatch):
    for name in ("audit", "audit-2"):
        oracle.trainer(tmp_path, [AuditCallback(tmp_path / name)], max_steps=1).train()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)  # as in a new process
    trainer = oracle.trainer(tmp_path)
    trainer.add_callback(AuditCallback())
    trainer.push_to_hub()
    assert hub.files and not hub.holds_a_record()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    oracle.trainer(tmp_path).push_to_hub()  # the stand-in would have shown them
    assert hub.holds_a_record()


def test_a_trainer_without_the_callback_does_not_upload_the_default_folder(
    tmp_path, hub, monkeypatch
):
    for _ in range(2):
        oracle.trainer(tmp_path, [AuditCallback()], max_steps=1).train()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)  # as in a new process
    oracle.trainer(tmp_path).push_to_hub()
    assert hub.files and not hub.holds_a_record()


def test_a_record_among_trls_completion_logs_is_not_sent_with_them(tmp_path, hub):
    logs = tmp_path / "completions"
    trainer = oracle.trainer(tmp_path, log_completions=True, max_steps=2, logging_steps=1)
    trainer.add_callback(AuditCallback(logs / "audit"))
    with CommitScheduler(
        repo_id="logs", folder_path=logs, allow_patterns=["*.parquet"], hf_api=hub
    ) as trainer.commit_scheduler:
        trainer.train()
    assert hub.files and not hub.holds_a_record()
