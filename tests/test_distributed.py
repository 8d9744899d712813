"""Two real CPU processes, under DDP and under FSDP2."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from reward_lens import measure, open_record
from reward_lens.probe import weights
from rigs import models, oracle
from tests import two_ranks


@pytest.fixture(scope="module", params=["ddp", "fsdp"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    oracle.llama().save_pretrained(folder / "model")
    models.tiny("qwen3_moe", num_hidden_layers=1).save_pretrained(folder / "mixture")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--local-addr=127.0.0.1", "-m", "tests.two_ranks", folder, request.param]
    subprocess.run([*launch, *options], check=True, timeout=900)
    return folder, request.param


@pytest.mark.parametrize("case", ["clean", *two_ranks.FAULTS])
def test_training_is_bit_identical_whatever_fails_on_one_rank(run, case):
    folder, _ = run
    plain, audited = (torch.load(folder / f"{name}.pt") for name in ("plain", case))
    assert weights.digest(plain[-1]) == weights.digest(audited[-1]) != weights.digest(plain[0])
    record = open_record(folder / case)
    assert record.verify().ok and bool(record.events("fault")) != (case == "clean")
    clean = open_record(folder / "clean")
    if case in ("rows", "disk"):
        count = record.updates.num_rows
        assert count >= 3 and record.updates.equals(clean.updates.slice(0, count))
    else:
        assert record.updates.equals(clean.updates)
        assert record.probes["start"][1:].equals(record.probes["step"][:-1])
        assert measure.reconcile(record).verdict != "unmodelled"


def test_one_record_holds_whole_groups_and_binds_the_checkpoint(run):
    folder, _ = run
    record = open_record(folder / "clean")
    groups = np.reshape(record.rollouts["prompt"].to_pylist(), (-1, 8))
    assert (groups == groups[:, :1]).all() and len(groups) == 48
    assert list(measure.selection(record).shares) == ["likes_a", "dislikes_bb"]
    assert record.verify(checkpoint=folder / "clean-out" / "checkpoint-10").ok and not record.notes
    history = torch.load(folder / "clean.pt")
    moved = weights.norm(history[5][name] - history[4][name] for name in history[0])
    assert record.updates["update_norm"][4].as_py() == pytest.approx(moved, rel=1e-4)


def test_stop_when_ends_both_ranks_at_one_checkpoint(run):
    folder, _ = run
    record, (checkpoint,) = open_record(folder / "stopped"), (folder / "stopped-out").glob("check*")
    step = record.updates.num_rows
    assert step <= 3 and checkpoint.name == f"checkpoint-{step}" and record.has_ended
    assert record.verify(checkpoint=checkpoint).ok and not record.events("fault")


def test_the_probes_scores_are_the_exact_log_ratios(run):
    folder, _ = run
    record, history, exact = (
        open_record(folder / "clean"),
        torch.load(folder / "clean.pt"),
        oracle.Exact(),
    )
    probe = [row for row in record.probes.to_pylist() if row["log_ratio"]][2]
    before, after = (
        exact.token_log_probabilities(exact.logits(history[probe[end]])).sum(-1)
        for end in ("start", "step")
    )
    rows = record.rollouts.slice(probe["first_row"], len(probe["log_ratio"])).to_pylist()
    ratios = [(after - before)[oracle.place(row)].item() for row in rows]
    assert probe["log_ratio"] == pytest.approx(ratios, abs=1e-7)
    result = measure.reconcile(record, oracle.FEATURES)
    assert result.movement["a"].route == "combined" and result.movement["a"].total.low > 0
    budget = result["a"]
    assert budget.verdict == "closed" and budget.unexplained_rms < 1e-3 * budget.predicted_rms
    assert budget.terms["u_MC"].u < 1e-3 * budget.predicted_rms


def test_a_loss_with_more_terms_is_unchanged_and_closes(run):
    folder, _ = run
    plain, audited = (torch.load(folder / f"{name}.pt")[-1] for name in ("plain-terms", "terms"))
    budget = measure.reconcile(open_record(folder / "terms"), oracle.FEATURES)["a"]
    assert weights.digest(plain) == weights.digest(audited) and budget.verdict == "closed"
    assert budget.terms["u_KL"].u > 0 and budget.terms["u_clip"].u > 0


def test_a_mixture_of_experts_that_vllm_samples_is_unchanged_and_closes(run):
    folder, _ = run
    plain, audited = (torch.load(folder / f"{name}.pt") for name in ("plain-experts", "experts"))
    assert weights.digest(plain[-1]) == weights.digest(audited[-1]) != weights.digest(plain[0])
    record = open_record(folder / "experts")
    assert not record.events("fault") and not record.updates["sampler_weights"].null_count
    assert measure.reconcile(record).verdict == "closed"


@pytest.mark.parametrize("run", ["fsdp"], indirect=True)
def test_tensor_parallel_ranks_share_their_rollouts_and_each_is_recorded_once(run):
    folder, _ = run
    plain, audited = (torch.load(folder / f"{name}.pt") for name in ("plain-tensor", "tensor"))
    assert weights.digest(plain[-1]) == weights.digest(audited[-1]) != weights.digest(plain[0])
    record = open_record(folder / "tensor")
    assert not record.events("fault") and record.rollouts["id"].to_pylist() == [*range(4 * 16)]
    assert list(measure.selection(record).shares) == ["likes_a", "dislikes_bb"]
    first, tokens = record.updates.to_pylist()[0], sum(record.rollouts["tokens"][:16].to_pylist())
    assert sorted(first["rollout_ids"]) == [*range(16)] and first["grad_norm"] > 0
    assert first["loss_weights"] == pytest.approx([1 / tokens] * 16)


def test_a_hidden_loss_term_is_caught(run):
    assert measure.reconcile(open_record(run[0] / "hidden")).verdict == "unmodelled"


def test_a_path_in_use_stops_every_rank_before_training(run):
    folder, _ = run
    assert all("already holds" in (folder / f"refused-{rank}.json").read_text() for rank in (0, 1))
