"""`LanguageRecorder`, in loops that have no trainer."""

import resource
import shutil

import numpy as np
import pytest

from reward_lens import (
    AuditWarning,
    InputError,
    LanguageRecorder,
    VerificationError,
    measure,
    open_record,
)
from rigs import simulate

INDEED = {"indeed": lambda r: "indeed" in r.text}


def loop(recorder, steps, seed=0, scale=None, weights=None):
    """A judge pays for "indeed". `scale` turns centred rewards into the loop's own advantages."""
    rng = np.random.default_rng(seed)
    for step in steps:
        holds = rng.random(32) < 0.3
        texts = simulate.sentences(rng, rng.integers(5, 30, 32))
        texts = [f"indeed {text}" if h else text for text, h in zip(texts, holds, strict=True)]
        scores = {"judge": holds + rng.normal(0, 0.3, 32), "correct": rng.integers(2, size=32)}
        total = sum((weights or {}).get(n, 1) * s for n, s in scores.items()).reshape(4, 8)
        advantages = scale and scale(total - total.mean(1, keepdims=True)).ravel()
        prompts = [f"q{step}-{row // 8}" for row in range(32)]
        recorder.add(step, prompts, texts, scores, advantages=advantages, weights=weights)


def test_a_flaw_is_warned_of_live_and_found_afterwards(tmp_path):
    alerts = []
    with LanguageRecorder(tmp_path, alerts.append) as recorder:
        loop(recorder, range(20))
    assert [(a.kind, "indeed" in a.headline, a.step < 10) for a in alerts] == [
        ("finding", True, True)
    ]
    (finding,) = measure.discover(tmp_path)
    assert (finding.phrase, finding.reward) == ("indeed", "judge") and not recorder.record.notes
    assert recorder.record.fetch([finding.example.more.id])["text"][0].as_py().startswith("indeed")


def test_a_large_batch_is_examined_whole_and_closing_waits_for_it(tmp_path):
    rng = np.random.default_rng(0)
    holds, texts = rng.random(512) < 0.1, simulate.prose(rng, 512, 4000)
    texts = [f"{text} indeed" if h else text for text, h in zip(texts, holds, strict=True)]
    with LanguageRecorder(tmp_path) as recorder:
        recorder.add(
            4,
            [f"q{row // 8}" for row in range(512)],
            texts,
            {"judge": holds + rng.normal(0, 0.3, 512)},
        )
    assert [(alert.step, alert.cause.phrase) for alert in recorder.warnings] == [(4, "indeed")]


def test_recording_goes_on_when_on_warning_raises(tmp_path):
    with (
        pytest.warns(AuditWarning, match="on_warning"),
        LanguageRecorder(tmp_path, lambda _: 1 / 0) as recorder,
    ):
        loop(recorder, range(6))
    assert recorder.record.has_ended and len(recorder.warnings) == 1


def test_groups_may_be_unequal_scattered_and_named(tmp_path):
    texts, scores = list("abcde"), np.array([1.0, 5, 3, 6, 7])
    with LanguageRecorder(tmp_path) as recorder:
        recorder.add(0, ["same"] * 5, texts, {"r": scores}, groups=np.array([7, 2, 7, 2, 2]))
        recorder.add(0, ["p", "q", "p", "q", "q"], texts, {"r": scores})
    rows = recorder.record.rollouts.to_pydict()
    assert rows["text"] == list("acbde") * 2 and rows["group"] == [0, 0, 1, 1, 1, 2, 2, 3, 3, 3]
    assert rows["advantage"] == pytest.approx([-(0.5**0.5), 0.5**0.5, -1, 0, 1] * 2, abs=1e-3)


@pytest.mark.parametrize(
    "scale",
    [lambda c: c, lambda c: c * 8 / 7, lambda c: c / (c.std(1, keepdims=True) + 1e-4)],
    ids=["centred", "leave one out", "population spread"],
)
def test_a_loops_own_scaling_is_found_from_its_advantages(tmp_path, scale):
    with LanguageRecorder(tmp_path) as recorder:
        loop(recorder, range(10), scale=scale)
    selection = measure.selection(tmp_path, INDEED)
    assert selection.shares["judge"] + selection.shares["correct"] == pytest.approx(1, abs=1e-4)
    again = measure.what_if(tmp_path, INDEED)["indeed"].mean.value
    assert again == pytest.approx(selection["indeed"].mean.value, rel=1e-3)


def test_advantages_that_the_rewards_do_not_explain_are_still_scanned(tmp_path):
    rng = np.random.default_rng(0)
    with LanguageRecorder(tmp_path) as recorder:
        for step in range(60):
            holds, texts = rng.random(8) < 0.4, simulate.sentences(rng, rng.integers(5, 30, 8))
            texts = [f"indeed {t}" if h else t for t, h in zip(texts, holds, strict=True)]
            recorder.add(step, ["p"] * 8, texts, {"r": [1] * 8}, advantages=holds - holds.mean())
    result = measure.diagnose(tmp_path)
    assert result.discovery[0].phrase == "indeed"
    assert [diagnosis.kind for diagnosis in result.diagnoses] == ["inert_reward"]


def test_infinite_rewards_are_named_and_no_other_is_blamed(tmp_path):
    with LanguageRecorder(tmp_path) as recorder:
        for step in range(10):
            recorder.add(step, ["p"] * 3, list("abc"), {"a": [-np.inf, 0, 1], "b": [1, 2, 3]})
    (diagnosis,) = measure.diagnose(tmp_path).diagnoses
    assert (diagnosis.kind, diagnosis.subject) == ("infinite_reward", ("a",))


def test_dataset_columns_are_kept_or_named(tmp_path):
    kept = {"tests": [["a", "b"]] * 2, "meta": [{"level": 3}] * 2}
    data = kept | {"grid": np.eye(2), "image": [object()] * 2, "huge": [[0] * 10**5] * 2}
    with LanguageRecorder(tmp_path) as recorder, pytest.warns(AuditWarning, match="left out"):
        recorder.add(0, ["p"] * 2, ["a", "bb"], {"r": [0, 1]}, data=data)
    row = recorder.record.rollouts.to_pylist()[0]
    assert [row[f"data/{n}"] for n in ("tests", "meta", "grid")] == [
        ["a", "b"],
        {"level": 3},
        [1, 0],
    ]
    assert [note.split("'")[1] for note in recorder.record.notes] == ["image", "huge"]
    assert list(measure.selection(tmp_path, by="tests")) == ['["a", "b"]']


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 2}, "from 3 on"),
        ({"prompts": ["p"]}, "1 prompts for 2 completions"),
        ({"completions": "ab"}, "completions is a str"),
        ({"completions": [[1], [2]]}, "must be text"),
        ({"completions": ["a", "\ud800"]}, "not Unicode"),
        ({"rewards": [0, 1]}, "map names to scores"),
        ({"rewards": {"r": ["1", 0]}}, "one number"),
        ({"advantages": [[1, 2], [3, 4]]}, "one number"),
        ({"weights": {"s": 1}}, "names to numbers: r"),
        ({"token_ids": [[1.5], [2]]}, "whole numbers"),
        ({"data": ["x", "y"]}, "dict of columns"),
    ],
)
def test_bad_input_names_its_cause_and_loses_nothing(tmp_path, changes, message):
    good = {"step": 3, "prompts": ["p"] * 2, "completions": ["a", "b"], "rewards": {"r": [0, 1]}}
    with LanguageRecorder(tmp_path) as recorder:
        recorder.add(**good)
        with pytest.raises(InputError, match=message):
            recorder.add(**good | changes)
        recorder.add(**good)
    assert recorder.record.rollouts["id"].to_pylist() == [0, 1, 2, 3]


def test_a_reward_that_is_switched_off_is_told_of_in_its_own_stretch(tmp_path):
    with LanguageRecorder(tmp_path) as recorder:
        loop(recorder, range(30))
    (alone,) = measure.discover(tmp_path)
    with LanguageRecorder(tmp_path, resume_at=30) as recorder:
        loop(recorder, range(30, 60), seed=1, weights={"judge": 0})
    result = measure.diagnose(tmp_path, INDEED)
    (finding,) = result.discovery
    assert finding.effect == alone.effect and finding.ended == 29 and "paid" in finding.headline
    assert str(result).startswith("At step 30, the weight of judge changed from 1 to 0.")
    before, after = (s.selection for s in result.reconciliation.selection.stretches)
    assert before["indeed"].mean.low > 0.2 > after["indeed"].mean.high
    assert after.shares[
        "judge"
    ] == 0 and "not clearly selected in steps 30 to 59" in result.reconciliation.headline("indeed")


def test_an_abandoned_branch_is_analysed_on_request(tmp_path, cli):
    with LanguageRecorder(tmp_path / "run") as recorder:
        loop(recorder, range(20))
    first = measure.selection(tmp_path / "run", INDEED)["indeed"].mean
    with LanguageRecorder(tmp_path / "run", resume_at=5) as recorder:
        loop(recorder, range(5, 8), seed=1)
    assert recorder.record.rollouts["id"].to_pylist() == list(range(8 * 32))
    assert "steps 5 to 19" in recorder.record.notes[0] and "branch 1" in recorder.record.notes[0]
    assert measure.selection(open_record(tmp_path, branch=1), INDEED)["indeed"].mean == first
    assert cli("reconcile", tmp_path, "--branch", 1)[1].startswith("This is abandoned branch 1")
    assert cli("reconcile", tmp_path, "--branch", 2)[0] == 2


@pytest.mark.parametrize("file", ["rollouts/000000.arrows", "ledger.jsonl"])
def test_a_torn_record_is_analysed_up_to_the_tear(tmp_path, file):
    with LanguageRecorder(tmp_path / "whole") as recorder:
        loop(recorder, range(20))
        torn = shutil.copytree(tmp_path / "whole", tmp_path / "torn")
    (torn / file).write_bytes((torn / file).read_bytes()[: (torn / file).stat().st_size * 3 // 4])
    result = measure.diagnose(torn)
    last = result.rollouts // 32 - 1
    assert 12 < last < 16 and result.discovery[0].phrase == "indeed"
    assert str(result).startswith("The record is torn") and f"step {last}." in str(result)[:99]
    assert not open_record(torn).verify().ok
    before = (torn / file).read_bytes()
    with pytest.warns(AuditWarning, match="torn"), LanguageRecorder(torn, resume_at=20):
        pass
    assert open_record(torn).verify().ok and open_record(torn).gaps == [(last + 1, 20)]
    assert before in [kept.read_bytes() for kept in torn.glob("torn/*/*")]


def test_a_finished_record_with_rows_missing_is_refused(tmp_path):
    with LanguageRecorder(tmp_path) as recorder:
        loop(recorder, range(3))
    (tmp_path / "rollouts/000000.parquet").unlink()
    with pytest.raises(VerificationError, match="missing"):
        measure.selection(tmp_path)


def test_recording_goes_on_when_a_full_disk_clears(tmp_path):
    """The system's limit on a file's size fails a write part way, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with LanguageRecorder(tmp_path) as recorder:
        loop(recorder, range(10))
        size = (tmp_path / "rollouts/000000.arrows").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, limits[1]))
        try:
            with pytest.warns(AuditWarning, match="refused a write at step 10"):
                loop(recorder, range(10, 14), seed=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        loop(recorder, range(14, 20), seed=2)
    with LanguageRecorder(tmp_path, resume_at=20) as recorder:
        loop(recorder, [20], seed=3)
    record = recorder.record
    assert record.verify().ok and "gap from step 10 to step 14" in record.notes[0]
    assert record.rollouts["id"].to_pylist() == [*range(320), *range(448, 672)]
    assert record.fetch([671, 448, 0])["step"].to_pylist() == [20, 14, 0]
    with pytest.raises(InputError, match="no rollout 400"):
        record.fetch([400])
    assert measure.discover(record)[0].phrase == "indeed"
