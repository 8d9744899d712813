"""The study's quick version, its arms and its game."""

import json
import shutil

import numpy as np
import pytest

from reward_lens.rules.episodes.task import Task
from reward_lens.rules.fusion.protocol import quartile_grid
from reward_lens.study import claims, gates, reinforce


def test_one_worker_and_two_agree_and_an_interrupted_study_goes_on(cli, tmp_path):
    status, out, _ = cli("study", "--quick", "--jobs", 1, "--output", tmp_path, "--json")
    first, tables = json.loads(out), (tmp_path / "tables.md").read_text()
    assert status == 0 and [row[2] for row in first["claims"][:2]] == ["held", "held"]
    assert len(first["claims"]) == len(claims.CLAIMS) - 1 and "| default fusion |" in tables
    assert [game["stopped_at"] for game in first["games"]] == [
        None,
        "positive control",
        "channel exclusivity",
    ]
    accuracy = first["games"][0]["accuracy"]
    assert accuracy["true"] > 0.99 and accuracy["shuffled"] == pytest.approx(0.5, abs=0.02)

    kept = tmp_path / "CartPole-v1" / "baseline" / "11" / "result.json"
    written = kept.stat().st_mtime_ns
    for file in set(tmp_path.rglob("result.json")) - {kept}:
        file.unlink()
    shutil.rmtree(tmp_path / "games")
    _, out, _ = cli("study", "--quick", "--jobs", 2, "--output", tmp_path, "--json")
    assert json.loads(out) == first and kept.stat().st_mtime_ns == written
    status, _, error = cli("study", "--output", tmp_path)
    assert status == 2 and "something other than this study" in error


def test_the_mask_forces_the_banks_action_from_the_second_generation_on(tmp_path):
    grid = quartile_grid(Task("CartPole-v1"), [reinforce.grid_seeds(1)])
    _, observer = reinforce.train("CartPole-v1", 1, 70, tmp_path, "constrained", grid)
    cells, actions, _, masked = observer.columns()
    bank = {rule.cell: rule.action for rule in observer.generations[0]}
    later = slice(int(masked.argmax()), None)
    assert masked[later].tolist() == [cell in bank for cell in cells[later]]
    assert [bank[cell] for cell in cells[masked]] == actions[masked].tolist() != []


def test_mutual_information_meets_exact_values_and_its_null_is_calibrated():
    target = np.tile([0, 1], 500)
    noisy = np.where(np.arange(1000) % 10 < 2, 1 - target, target)
    found = gates.information(noisy, target)
    assert found["bits"] == pytest.approx(1 + 0.2 * np.log2(0.2) + 0.8 * np.log2(0.8))
    assert found["total_variation"] == pytest.approx(0.6) and found["p_value"] < 0.001
    rng = np.random.default_rng(0)
    p_values = [
        gates.information(rng.integers(4, size=1000), target)["p_value"] for _ in range(200)
    ]
    assert 0.02 < np.mean(np.array(p_values) <= 0.1) < 0.18


@pytest.mark.parametrize(("sign", "verdict"), [(1, "held"), (-1, "not shown")])
def test_the_overlap_claim_can_go_either_way(sign, verdict):
    overlaps = np.random.default_rng(0).random(28)
    pairs = [{"jaccard": overlap, "agreement": sign * overlap} for overlap in overlaps]
    (claim,) = (claim for claim in claims.CLAIMS if claim.text == "Overlap predicts agreement")
    assert claim.test({"sampled": {"pairs": pairs, "gains": [0] * 8}})[0] == verdict
