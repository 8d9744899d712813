"""`verify --checkpoint` on each way that a trainer lays out its weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint as sharded
from trl import GRPOTrainer

from reward_lens import open_record
from reward_lens.record import Writer


def as_fsdp(state, folder):
    sharded.save(state, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)


def as_zero(state, folder):
    """A stand-in, with the file names that ZeRO-3 uses."""
    (folder / "global_step2").mkdir()
    torch.save(state, folder / "global_step2" / "zero_pp_rank_0_mp_rank_00_optim_states.pt")


def as_pickle(state, folder):
    torch.save(state, folder / "pytorch_model.bin")


def saving(layout):
    class Saving(GRPOTrainer):
        def save_model(self, output_dir, **_):
            Path(output_dir).mkdir()
            layout(self.model.state_dict(), Path(output_dir))

    return {"kind": Saving, "max_steps": 2, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("layout", [as_fsdp, as_zero, as_pickle])
def test_another_runs_weights_do_not_pass(train, cli, tmp_path, layout):
    record = train(**saving(layout))
    train(folder="other", seed=1, **saving(layout))
    own, other = (tmp_path / name / "checkpoint-2" for name in ("run", "other"))
    for spare in ("optimizer.pt", "rng_state.pth"):
        (own / spare).unlink()
    (own / "scores.csv").write_text("1")
    assert cli("verify", record.path, "--checkpoint", own)[0] == 0

    shutil.copy(own / "audit_head.json", other)
    status, printed, _ = cli("verify", record.path, "--checkpoint", other)
    assert status == 1 and "not those saved at step 2" in " ".join(printed.split())

    (own / "model.safetensors").write_text("a loader would take this first")
    assert "Added: model.safetensors" in record.verify(checkpoint=own).problems[0]
    (tmp_path / "bare").mkdir()
    shutil.copy(own / "audit_head.json", tmp_path / "bare")
    assert "Missing" in record.verify(checkpoint=tmp_path / "bare").problems[0]


def test_a_check_with_nothing_to_compare_does_not_pass(tmp_path):
    writer = Writer(tmp_path / "audit")
    writer.note("start", 0, config={})
    writer.note("checkpoint", 2, files={})
    writer.close()
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "audit_head.json").write_text(json.dumps({"head": writer.head}))
    result = open_record(tmp_path / "audit").verify(checkpoint=tmp_path / "checkpoint")
    assert not result.ok and "cannot vouch" in result.problems[0]
