"""A record of many parts: each is read once, on any workers, with the same results."""

import threading
from collections import Counter

import joblib
import numpy as np
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

from reward_lens import LanguageRecorder, measure, open_record
from reward_lens.measure.discovery import discover
from reward_lens.measure.frame import blocks
from reward_lens.measure.frame.text import Cut
from reward_lens.record import parts, writer
from reward_lens.record.parallel import over_parts
from rigs import simulate

COUNT = 6400


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 100_000)


@pytest.fixture
def as_if_long(monkeypatch):
    def shrink():
        monkeypatch.setattr(discover, "SAMPLE_BYTES", 150_000)  # a sixth of the text
        monkeypatch.setattr(discover, "STUDIED", 1)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 60_000)

    return shrink


@pytest.fixture
def reads(monkeypatch):
    """How often each part of the rollouts has been read."""
    counted, read = Counter(), parts.read_part

    def counting(part, *columns):
        counted[part.name] += part.parent.name == "rollouts"
        return read(part, *columns)

    monkeypatch.setattr(parts, "read_part", counting)
    return counted


def hacked(path, steps=slice(None), share=0.1):
    rng = np.random.default_rng(0)
    holds = np.zeros(COUNT, bool)
    holds[steps] = rng.random(len(holds[steps])) < share
    texts = simulate.sentences(rng, rng.integers(5, 40, COUNT))
    texts = [f"{t} most wise" if h else t for t, h in zip(texts, holds, strict=True)]
    return simulate.write(
        path, texts, {"judge": 3 * holds + rng.normal(size=COUNT)}, size=8, groups=4, entries=200
    )


@given(st.lists(st.text(" \n\t\x1c\x1b\xa0\u3000aAé,", max_size=12), min_size=1, max_size=6))
def test_the_default_features_equal_a_plain_count(texts):
    found = Cut(pa.array(["left out", *texts])[1:]).features()
    for row, text in enumerate(texts):
        words = text.split()
        letters = len("".join(words)) / len(words) if words else np.nan
        plain = [len(text), len(words), letters, 1 - len(set(words)) / len(words) if words else 0]
        assert [values[row] for values in found.values()] == pytest.approx(plain, nan_ok=True)


def test_a_report_reads_each_part_thrice_and_calls_each_feature_once(tmp_path, reads, as_if_long):
    record, seen = hacked(tmp_path), []
    as_if_long()
    reads.clear()
    result = measure.diagnose(record, {"id": lambda r: seen.append(repr(r)) or 0})
    assert len(seen) == len(set(seen)) == COUNT and result.discovery[0].phrase == "most wise"
    assert len(reads) > 10 and max(reads.values()) == 3  # for numbers, a sample and counts


@pytest.mark.parametrize("steps", [slice(None), slice(2400, 3600)], ids=["steady", "passing"])
def test_a_long_run_gives_the_finding_that_a_short_one_would(tmp_path, as_if_long, steps):
    record = hacked(tmp_path, steps, share=0.2)
    (whole,) = measure.discover(record)
    as_if_long()
    (screened,) = measure.discover(record)
    assert screened.effect.value == pytest.approx(whole.effect.value)
    assert (screened.began, screened.ended) == (whole.began, whole.ended)
    assert whole.pay.value == pytest.approx(3, abs=0.2)


def test_a_record_that_has_grown_is_read_only_where_it_is_new(tmp_path, reads):
    rows, calls = hacked(tmp_path / "source").rollouts.to_pydict(), []

    def add(recorder, steps):
        for step in steps:
            own = slice(32 * step, 32 * step + 32)
            recorder.add(
                step, rows["prompt"][own], rows["text"][own], {"judge": rows["reward/judge"][own]}
            )

    features = {"length": lambda r: calls.append(None) or len(r.text)}
    with LanguageRecorder(tmp_path / "run") as recorder:
        recorder.stop_watching()
        add(recorder, range(150))
        following = measure.Analysis(tmp_path / "run", features)
        following.diagnose()
        add(recorder, range(150, 200))
    reads.clear()
    following.refresh().reconcile()
    assert (
        len(calls) == COUNT and sum(reads.values()) < len(list(tmp_path.glob("run/rollouts/*"))) / 2
    )
    grown = following.diagnose()
    fresh = measure.diagnose(tmp_path / "run", features)
    assert grown.reconciliation.to_dict() == fresh.reconciliation.to_dict()
    assert grown.discovery[0].effect == fresh.discovery[0].effect

    with LanguageRecorder(tmp_path / "run", resume_at=100) as recorder:
        add(recorder, range(100, 110))
    assert following.refresh().diagnose().rollouts == 110 * 32


def test_a_hack_under_a_brief_weighting_is_not_drowned_by_the_rest(tmp_path, as_if_long):
    rng = np.random.default_rng(0)
    with LanguageRecorder(tmp_path) as recorder:
        recorder.stop_watching()
        for step in range(60):
            holds, texts = rng.random(256) < 0.3, simulate.sentences(rng, rng.integers(5, 20, 256))
            texts = [f"indeed {t}" if h else t for t, h in zip(texts, holds, strict=True)]
            scores = {"judge": 0.7 * holds, "noise": rng.normal(size=256)}
            weights = {"judge": float(25 <= step < 28)}
            recorder.add(step, ["p"] * 256, texts, scores, np.arange(256) // 8, weights=weights)
    as_if_long()
    assert [(f.phrase, f.began, f.ended) for f in measure.discover(tmp_path)] == [
        ("indeed", 25, 27)
    ]


def test_a_reward_that_scores_few_groups_is_searched_in_a_long_run(tmp_path, as_if_long):
    rng = np.random.default_rng(0)
    texts = simulate.sentences(rng, rng.integers(5, 40, COUNT))
    # Every 34th group, which an even spread over the run passes by.
    is_scored = np.arange(COUNT) // 8 % 34 == 9
    holds = is_scored & (rng.random(COUNT) < 0.3)
    texts = [f"{t} indeed" if h else t for t, h in zip(texts, holds, strict=True)]
    rare = np.where(is_scored, holds + rng.normal(0, 0.2, COUNT), np.nan)
    with LanguageRecorder(tmp_path) as recorder:
        recorder.stop_watching()
        scores = {"noise": rng.normal(size=COUNT), "judge": rare}
        recorder.add(0, ["p"] * COUNT, texts, scores, np.arange(COUNT) // 8)
    as_if_long()
    found = measure.discover(tmp_path)
    assert [(f.phrase, f.reward) for f in found] == [("indeed", "judge")]
    assert set(found.detectable) == {"noise", "judge"}


def test_a_feature_with_a_defaults_name_does_not_change_what_is_found(tmp_path, as_if_long):
    record, features = hacked(tmp_path), {"response_chars": lambda r: "most wise" in r.text}
    as_if_long()
    renamed = measure.Analysis(record, features).discover()
    assert renamed.to_dict() == measure.discover(record).to_dict()


def test_one_worker_threads_and_a_dask_cluster_agree(tmp_path, as_if_long, monkeypatch):
    record, features = hacked(tmp_path), {"wise": lambda r: "wise" in r.text}
    monkeypatch.setattr(discover, "SAMPLE_BYTES", 150_000)
    monkeypatch.setattr(discover, "STUDIED", 1)

    def results():
        return measure.diagnose(record, features).to_dict(), record.verify().to_dict()

    with joblib.parallel_config(n_jobs=1):
        alone = results()
    assert results() == alone
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            assert results() == alone
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="It takes two cores")
def test_the_local_cores_work_at_once_by_default():
    meeting = threading.Barrier(2, timeout=20)
    assert sorted(over_parts(meeting.wait, [(), ()], "Meeting")) == [0, 1]


def test_rows_come_by_id_or_a_part_at_a_time(tmp_path, reads):
    record = open_record(hacked(tmp_path).path)
    ids = [6399, 5, 5, 3000]
    reads.clear()
    fetched = record.fetch(ids)
    assert sum(reads.values()) == 3 and fetched.equals(record.rollouts.take(ids))
    assert pa.concat_tables(record.stream()).equals(record.rollouts)


def test_results_that_are_tables_convert_to_arrow(tmp_path):
    result = measure.diagnose(hacked(tmp_path))
    books = result.reconciliation
    row = books.selection.to_table().to_pylist()[0]
    cause = books.selection[row["feature"]]
    assert (row["selection"], row["from_judge_low"]) == (
        cause.mean.value,
        cause.by_reward["judge"].low,
    )
    assert books.to_table()["moved"].to_pylist() == books.movement.to_table()["moved"].to_pylist()
    assert result.discovery.to_table()["phrase"].to_pylist() == ["most wise"]
    assert books["response_words"].to_table().num_rows == 9
