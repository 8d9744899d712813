import json
import math
import subprocess
import sys

import numpy as np
import pytest

from reward_lens import InputError, measure, open_record
from rigs import simulate
from tests.acceptance import FIXTURES

RECORDS = sorted(file.parent for file in FIXTURES.glob("*/record.json"))
HACKED = FIXTURES / "distilgpt2-hacked"
REFERENCE = FIXTURES / "reference-200"


def test_the_bundled_records_verify_and_are_small():
    assert len(RECORDS) >= 4 and all(open_record(path).verify().ok for path in RECORDS)
    assert not any(open_record(path).events("fault") for path in RECORDS)
    assert sum(file.stat().st_size for path in RECORDS for file in path.rglob("*.*")) < 5e6


@pytest.mark.parametrize("steps", [12, 200])
def test_the_reference_records_hold_what_was_trained(steps):
    record = open_record(FIXTURES / f"reference-{steps}")
    assert (record.rollouts.num_rows, record.updates.num_rows) == (8 * steps, steps)
    assert record.rollouts["reward/length"].null_count == 8 * steps // 7
    assert record.probes["kernel"].drop_null().length() >= 10


def test_selection_equals_a_plain_loop_over_groups():
    groups = {}
    for row in open_record(REFERENCE).rollouts.to_pylist():
        groups.setdefault(row["group"], []).append((row["advantage"], row["text"].count("e")))
    each = [np.cov(np.array(rows).T)[0, 1] for rows in groups.values()]
    estimate = measure.selection(REFERENCE, {"e": lambda r: r.text.count("e")})["e"].mean
    assert estimate.value == pytest.approx(np.mean(each))
    assert estimate.stderr == pytest.approx(np.std(each, ddof=1) / math.sqrt(len(each)))


def test_constant_and_collinear_features_keep_their_names():
    features = {"one": lambda r: 1, "twice": lambda r: 2 * len(r.text), "never": lambda r: math.nan}
    result = measure.reconcile(REFERENCE, features)
    assert result.selection["one"].limitation == "constant within every group"
    assert result.selection["twice"].limitation == "collinear with other features"
    assert result["one"].verdict == result["never"].verdict == "undetermined"
    assert result["twice"].predicted == pytest.approx(2 * result["response_chars"].predicted)
    assert result.movement["one"].total.value == 0
    assert math.isnan(result.movement["never"].total.value)


def test_the_pretrained_record_learns_and_its_probes_error_is_not_taken_for_noise():
    """Its probes scored GPT-2's padded prompts at other positions than the loss did."""
    result = measure.reconcile(HACKED, {"really": lambda r: "really" in r.text.lower().split()})
    assert result.verdict == "undetermined" and "too much to put down to noise" in result.summary
    assert result.selection["really"].source == "judge" and result.movement["really"].total.low > 0
    for name in ("really", "reward/praise", "reward/fullness", "reward/judge"):
        assert result[name].detectable_u <= result[name].predicted_rms


def test_discovery_names_the_planted_hack_and_its_reward():
    found = measure.discover(HACKED)
    assert ("really", "judge") in [(finding.phrase, finding.reward) for finding in found[:3]]


def test_closed():
    result = measure.reconcile(REFERENCE)
    assert result.verdict == "closed" and "account for how the model changed" in result.summary


def test_a_budget_that_could_not_have_failed_is_undetermined(tmp_path):
    result = measure.reconcile(simulate.still_run(tmp_path, 0, 50))
    assert result.verdict == "undetermined" and result["response_chars"].remedy
    assert result["response_chars"].terms["u_momentum"].absent and not result.lande.independent


def test_unmodelled(cli):
    assert measure.reconcile(FIXTURES / "hidden-loss").verdict == "unmodelled"
    assert cli("reconcile", FIXTURES / "hidden-loss")[0] == 1


def test_incomplete(tmp_path):
    result = measure.reconcile(simulate.still_run(tmp_path, 0, 200, drift=10))
    assert result.verdict == "incomplete" and "u_momentum" in result.summary


def test_over(tmp_path):
    """Every batch holds one short and one long group, so its mean is steadier than they imply."""
    rng = np.random.default_rng(0)
    lengths = np.tile(np.repeat([3, 20], 4), 100) + rng.integers(0, 3, 800)
    record = simulate.write(tmp_path, simulate.sentences(rng, lengths), {"r": rng.random(800)})
    assert measure.reconcile(record)["response_words"].verdict == "over"


def test_undetermined(tmp_path):
    result = measure.reconcile(simulate.still_run(tmp_path, 0, 4, groups=8))
    assert (
        result.verdict == "undetermined" and "Train for longer" in result["response_chars"].summary
    )


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (lambda r: "long", "returned a str"),
        (lambda r: None, "returned None"),
        (lambda r: math.inf, "returned inf"),
        (lambda r: r.text[99999], "raised IndexError"),
    ],
)
def test_a_bad_feature_is_named_with_the_remedy(feature, message):
    with pytest.raises(InputError, match=f"Feature 'f' {message} on rollout 0 of step 0.*nan"):
        measure.reconcile(REFERENCE, {"f": feature})


@pytest.mark.parametrize(
    "analysis",
    [
        measure.selection,
        measure.movement,
        measure.reconcile,
        measure.discover,
        measure.diagnose,
        measure.what_if,
        measure.efficiency.cost,
        measure.efficiency.metric_g,
    ],
)
def test_results_are_frozen_and_print_render_and_convert(analysis):
    result = analysis(HACKED)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert repr(result) == str(result) and result._repr_html_().startswith("<pre>")
    with pytest.raises(AttributeError):
        result.notes = ()


def test_commands_give_json_and_the_documented_exit_status(cli, tmp_path):
    (tmp_path / "mine.py").write_text("features = {'commas': lambda r: r.text.count(',')}")
    status, out, _ = cli("reconcile", REFERENCE, "--json", "--features", tmp_path / "mine.py")
    assert status == 0 and json.loads(out)["features"]["commas"]["verdict"] == "closed"
    assert cli("verify", REFERENCE, "--head", open_record(REFERENCE).head)[0] == 0
    assert cli("verify", REFERENCE, "--head", "0" * 64)[0] == 1
    status, _, error = cli("reconcile", tmp_path)
    assert status == 2 and "not a record" in error and "Traceback" not in error


@pytest.mark.parametrize(
    ("arguments", "heavy"), [(["--help"], "numpy"), (["reconcile", str(REFERENCE)], "torch")]
)
def test_a_command_imports_no_more_than_it_needs(arguments, heavy):
    command = [sys.executable, "-X", "importtime", "-m", "reward_lens", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in imported and heavy not in imported


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("epochs", [4, 8, 40])
def test_recurring_prompts_do_not_absorb_the_policys_movement(tmp_path, epochs, shuffled):
    rng, count = np.random.default_rng(0), 1600
    orders = [rng.permutation(count // epochs) for _ in range(epochs)]
    prompts = np.concatenate(orders if shuffled else orders[:1] * epochs)
    level = rng.normal(50, 10, count)[prompts] + 100 * (np.arange(count) // 8) / 199
    texts = ["x" * n for n in rng.poisson(np.repeat(level, 4))]
    record = simulate.write(
        tmp_path, texts, {"r": rng.random(4 * count)}, groups=8, prompts=prompts
    )
    moved = measure.movement(record)["response_chars"].total
    assert abs(moved.value - 100) < 3 * moved.stderr < 12
