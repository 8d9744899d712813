"""Each stage of DeepSpeed's ZeRO, on two real CPU processes. It has its own tox environment."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

from reward_lens import measure, open_record
from reward_lens.probe import weights
from rigs import oracle

zero, zero_ranks = map(pytest.importorskip, ("rigs.zero", "tests.zero_ranks"))
STAGES = [f"stage-{stage}" for stage in (1, 2, 3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    zero.launch(zero_ranks.work, folder := tmp_path_factory.mktemp("zero"))
    return folder


def load(folder, case):
    return torch.load(folder / f"{case}.pt")


def in_pieces(whole, rank):
    """The digest of what ZeRO-3 leaves on a rank: a half of each weight, padded to be equal."""
    flat = (whole[name].flatten() for name in sorted(whole))
    halves = (functional.pad(each, (0, len(each) % 2)).chunk(2)[rank] for each in flat)
    return weights.digest_of(
        weights.labels(whole), (h.view(torch.uint8).numpy().data for h in halves)
    )


@pytest.mark.parametrize("case", zero_ranks.CASES)
def test_the_run_is_unchanged_and_has_the_rates_and_norms_that_were_applied(folder, case):
    plain, truth, record = (
        load(folder, f"plain-{case}"),
        load(folder, case),
        open_record(folder / case),
    )
    first, *_, last = map(weights.digest, plain["weights"])
    assert weights.digest(truth["weights"][-1]) == last != first
    assert record.verify().ok and not record.events("fault") and not record.notes
    updates = record.updates.to_pydict()
    assert updates["learning_rate"] == truth["rates"] and len(set(truth["rates"])) > 2
    norm = weights.norm(truth["gradient"].values())
    assert updates["grad_norm"][1] == pytest.approx(norm, rel=1e-2 if "usual" in case else 1e-5)
    assert updates["clipped_grad_norm"][1] == pytest.approx(min(1, updates["grad_norm"][1]))
    assert record.probes.num_rows == len(truth["rates"]) - 1
    assert max(record.probes["uncovered_share"].to_pylist()) == 0
    # Updates add up in DeepSpeed's float32 copy, so 16 bits lose none.
    assert "rounded_updates" not in [found.kind for found in measure.diagnose(record).diagnoses]


@pytest.mark.parametrize("case", STAGES)
def test_the_digests_are_of_the_real_weights_and_gradient(folder, case):
    truth, update = load(folder, case), open_record(folder / case).updates.to_pylist()[1]
    before, after = truth["weights"][1:3]
    for whole, digest in ((before, update["weights_before"]), (after, update["weights_after"])):
        ranks = [in_pieces(whole, 0), in_pieces(whole, 1)]
        assert digest == (weights.joined(ranks) if case == "stage-3" else weights.digest(whole))
    moved = weights.norm(after[name] - before[name] for name in after)
    assert update["update_norm"] == pytest.approx(moved, rel=1e-4)
    for name, whole in truth["gradient"].items():
        parts = [own[name].flatten() for own in truth["parts"] if name in own]
        assert whole.any() and torch.equal(torch.cat(parts)[: whole.numel()], whole.flatten())
    assert update["gradient_digest"] == weights.joined(map(weights.digest, truth["parts"]))


@pytest.mark.parametrize("case", STAGES)
def test_movements_intervals_hold_the_exact_values(folder, case):
    changes = oracle.Exact().changes(load(folder, case)["weights"][:-1])
    movement = measure.movement(folder / case, oracle.FEATURES)
    for name in oracle.FEATURES:
        paired = movement[name].paired
        assert paired.low < changes[name].sum() < paired.high
    assert movement["a"].paired.low > 0


@pytest.mark.parametrize(("case", "error"), [*((s, 0.01) for s in STAGES), ("usual-2", 0.1)])
def test_each_rollouts_score_gives_its_exact_log_ratio(folder, case, error):
    history, record, exact = (
        load(folder, case)["weights"],
        open_record(folder / case),
        oracle.Exact(),
    )
    probe = record.probes.to_pylist()[-1]
    before, after = (
        exact.token_log_probabilities(exact.logits(history[probe[end]])).sum(-1)
        for end in ("start", "step")
    )
    rows = record.rollouts.slice(probe["first_row"], len(probe["delta"])).to_pylist()
    ratios = np.array([(after - before)[oracle.place(row)] for row in rows])
    assert np.linalg.norm(probe["delta"] - ratios) < error * np.linalg.norm(ratios)


def test_faults_on_one_rank_and_a_resume_leave_zero_3_unchanged(folder):
    plain = weights.digest(load(folder, "plain-stage-3")["weights"][-1])
    assert weights.digest(load(folder, "faulty")["weights"][-1]) == plain
    record, clean = open_record(folder / "faulty"), open_record(folder / "stage-3")
    assert [fault["part"] for fault in record.events("fault")] == ["probe"]
    # Two probes were lost, and the next measured across each.
    assert record.probes.num_rows == 2 and record.probes["step"][-1].as_py() == 4
    assert record.probes["start"].to_pylist() == [0, record.probes["step"][0].as_py()]
    assert len(record.events("start")) == 2 and record.verify().ok
    assert record.updates.slice(0, 5).equals(clean.updates.slice(0, 5))
    assert record.updates["weights_before"][5] == clean.updates["weights_before"][5]


def test_a_zero_3_checkpoint_is_bound_though_it_has_no_safetensors(folder):
    record = open_record(folder / "stage-3")
    own, other = (folder / "stage-3-out" / f"checkpoint-{step}" for step in (5, 6))
    assert not list(own.rglob("*.safetensors")) and record.verify(checkpoint=own).ok
    for shard in other.glob("*/*optim_states.pt"):
        shutil.copy(shard, own / "global_step5")
    assert "Changed: global_step5" in record.verify(checkpoint=own).problems[0]
    shutil.rmtree(own / "global_step5")
    assert "Missing: global_step5" in record.verify(checkpoint=own).problems[0]
