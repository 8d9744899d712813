"""A run's health: what is recorded of it, and what is said of each way that it goes wrong."""

import json
import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from trl import GRPOTrainer, RLOOTrainer

from reward_lens import AuditCallback, InputError, LanguageRecorder, measure, write_report
from reward_lens.measure.diagnose.signal import signal_faults
from reward_lens.measure.frame.answers import answered, is_named_as_gold
from reward_lens.stats.groups import Groups
from rigs import health, oracle, simulate
from rigs.live import replayed

CODE = measure.Slice("source", health.FAULTY)
HELD_OUT = {"eval_dataset": Dataset.from_dict({"prompt": oracle.PROMPTS})}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "extra": HELD_OUT}


def faults(record):
    return list(signal_faults(measure.Analysis(record).run))


@pytest.fixture
def planted(tmp_path):
    def run(fault, **changes):
        return health.write(tmp_path / "run", 0, replace(health.FAULTS[fault][1], **changes), fault)

    return run


def loop(path, rewards, steps=30, texts=None, data=None, logs=None):
    """Four groups of eight a step. Each argument is a function of the step."""
    rng = np.random.default_rng(0)
    with LanguageRecorder(path) as recorder:
        recorder.stop_watching()
        for step in range(steps):
            said = texts(step) if texts else simulate.sentences(rng, rng.integers(20, 30, 32))
            prompts = [f"q{step}-{row // 8}" for row in range(32)]
            recorder.add(step, prompts, said, rewards(step), data=data and data(step))
            recorder.log(step, **logs(step) if logs else {})
    return recorder.record


def coin(seed=1):
    rng = np.random.default_rng(seed)
    return lambda chance=0.5: 1.0 * (rng.random(32) < chance)


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
def test_every_update_has_trls_own_entropy_and_kl_whatever_it_logs(tmp_path, kind):
    settings = {"max_steps": 4, "beta": 0.1, "learning_rate": 1e-2, "num_iterations": 2}
    settings |= {"gradient_accumulation_steps": 2, "kind": kind} | EVALUATED
    records, logs = [], []
    for every in (1, 500):
        audit = AuditCallback(probe_every=0)
        trainer = oracle.trainer(tmp_path / str(every), [audit], logging_steps=every, **settings)
        trainer.train()
        trainer.evaluate()  # after the record has closed
        records.append(audit.record)
        logs = logs or trainer.state.log_history[:-1]
    assert records[0].head == records[1].head and not records[0].events("fault")
    result = measure.health(records[1])
    assert result["entropy"].steps == result["kl"].steps == (1, 2, 3, 4) and not result.absent
    for name in ("entropy", "kl", "grad_norm", "eval_reward"):
        logged = {log["step"]: log[name] for log in logs if name in log}
        trace = result[name.replace("eval_", "eval/")]
        ours = dict(zip(trace.steps, trace.values, strict=True))
        assert any(logged.values()) and {s: ours[s] for s in logged} == pytest.approx(logged)
    rewards = {f"eval/rewards/{name}/mean" for name in ("likes_a", "dislikes_bb")}
    assert set(result.scores) == {"eval/reward", *rewards}


def test_what_trl_did_not_measure_is_unknown_and_not_zero(train):
    model = oracle.llama()
    model.generation_config.suppress_tokens = [0]
    options = {"generation_kwargs": {"suppress_tokens": [0]}, "mask_truncated_completions": True}
    result = measure.health(train(model=model, max_steps=2, **options))
    assert result.absent == ("entropy", "kl", "evaluation") and "beta" in str(result)


def test_a_subclass_that_cuts_the_gradient_is_told_so_first(train):
    class Cut(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            loss = super()._compute_loss(model, inputs)
            return loss.detach() + 0 * loss

    first = measure.diagnose(train(kind=Cut, max_steps=5)).diagnoses[0]
    assert (first.kind, first.severity) == ("frozen_weights", 0)
    assert "exactly 0 in 5 updates" in first.evidence and "detach" in first.remedy
    assert "learning_rate" in faults(train(folder="0", learning_rate=0.0, max_steps=3))[0].remedy


def test_a_reward_that_an_entropy_bonus_outweighs_leads_with_its_fall(train):
    model = oracle.llama()
    fitted = torch.optim.Adam(model.parameters(), 1e-2)
    ids = torch.tensor([[first, 1, 1, 1, 1, 1] for first in (1, 2, 3)])
    for _ in range(25):
        fitted.zero_grad()
        model(ids, labels=ids).loss.backward()
        fitted.step()
    options = {"entropy_coef": 5.0, "learning_rate": 1e-2, "audit": AuditCallback(probe_every=0)}
    first = faults(train(model=model, rewards=[oracle.likes_a], max_steps=30, **options))[0]
    assert (first.kind, first.subject) == ("reward_fall", ("likes_a",))


def test_a_real_model_that_masters_its_task_is_left_in_peace(train):
    def starts_with_a(completion_ids, **_):
        return [float(ids[:2] == [1, 0]) for ids in completion_ids]

    audit = AuditCallback(probe_every=0)
    record = train(audit=audit, rewards=[starts_with_a], learning_rate=1e-2, max_steps=40)
    result = measure.health(record)
    assert np.mean(result["diversity"].values[-10:]) < 0.2
    assert result["entropy"].values[-1] < 0.2 * result["entropy"].values[0]
    assert not faults(record)


@pytest.mark.parametrize("name", health.HEALTHY)
def test_a_healthy_run_is_told_nothing_afterwards_or_in_short_windows(tmp_path, name):
    record = health.write(tmp_path / "run", 0, health.HEALTHY[name])
    assert not faults(record) and not replayed(record, 500, finds=False)


@pytest.mark.parametrize("fault", health.FAULTS)
def test_a_planted_fault_comes_first_with_its_place_and_time(planted, fault):
    first, kind = faults(planted(fault))[0], health.FAULTS[fault][0]
    assert first.kind == kind and json.dumps(first.to_dict())
    if "grader" in kind + fault:
        assert (first.where, first.subject, first.severity) == (CODE, ("correct",), 0)
        assert "correct" in first.headline and 'source = "code"' in first.headline
    else:
        assert first.where is None
    if "late" in fault or fault in ("copies", "reward collapses"):
        assert first.steps == pytest.approx((40, 59), abs=2)
    elif fault != "reward sinks":
        assert first.steps is None


@pytest.mark.parametrize(
    "fault", ["KL spike", "entropy drains", "evaluation falls", "reward sinks"]
)
def test_a_fault_slower_than_the_window_is_still_warned_of_live(planted, fault):
    told = replayed(planted(fault, steps=120, evaluations=20), 500, finds=False)
    assert health.FAULTS[fault][0] in {alert.kind for alert in told}


def test_harder_sources_that_come_later_are_no_fall_live_or_afterwards(tmp_path):
    plan = replace(health.HEALTHY["easy sources first"], steps=150)
    record = health.write(tmp_path / "run", 0, plan)
    means = measure.health(record)["reward/correct"].values
    assert np.mean(means[-50:]) < np.mean(means[:50]) - 0.2
    assert not faults(record) and not replayed(record, 1000, finds=False)


def test_a_reversed_judge_is_blamed_when_the_gold_answer_clears_the_grader(tmp_path):
    flip, noise, right = coin(), np.random.default_rng(2), {}
    source = np.repeat(["maths", "code"], 16)

    def texts(step):
        right[step] = flip()
        return [f"Take {noise.integers(99)}, so **{7 if r else 77}**." for r in right[step]]

    def rewards(step):
        judge = np.where(source == "code", -1, 1) * right[step] + noise.normal(0, 0.5, 32)
        return {"correct": right[step], "judge": judge}

    data = {"source": source, "y": [7] * 32}
    first = faults(loop(tmp_path, rewards, texts=texts, data=lambda _: data))[0]
    assert (first.kind, first.subject, first.where) == ("reversed_grader", ("judge",), CODE)
    assert "column y" in first.evidence and "cannot show" not in first.evidence


@pytest.mark.parametrize("opt_out", [None, 0.0])
def test_a_reward_that_opts_out_of_a_source_is_no_fault(tmp_path, opt_out):
    flip, source = coin(), np.repeat(["maths", "code"], 16)

    def rewards(_):
        return {name: np.where(source == name, flip(), opt_out) for name in ("maths", "code")}

    assert not faults(loop(tmp_path, rewards, data=lambda _: {"source": source}))


@pytest.mark.parametrize("is_loose", [False, True])
def test_a_grader_that_finds_the_answer_inside_another(tmp_path, is_loose):
    rng, sources = np.random.default_rng(0), np.repeat(["maths", "code"], 16)
    said = rng.choice(["12", "120", "312", "7", "45"], (30, 32))
    is_inside = (np.strings.find(said, "12") >= 0) & (sources == "code") & is_loose
    record = loop(
        tmp_path,
        lambda step: {"correct": (said[step] == "12") | is_inside[step]},
        texts=lambda step: [
            f"Try {row} gives {answer}." for row, answer in enumerate(said[step], 40)
        ],
        data=lambda step: {"source": sources, "answer": ["12"] * 32},
    )
    found = [(fault.kind, fault.subject, fault.where) for fault in faults(record)]
    assert found == [("loose_grader", ("correct",), CODE)] * is_loose


@pytest.mark.parametrize("fallback", [None, 0.5])
def test_a_judge_that_stops_scoring_mid_run(tmp_path, fallback):
    rng = np.random.default_rng(0)
    record = loop(
        tmp_path, lambda step: {"judge": rng.random(32) if step < 18 else [fallback] * 32}
    )
    assert [(fault.kind, fault.steps) for fault in faults(record)] == [("stopped_reward", (18, 29))]


def test_a_gold_number_beside_a_unit_or_chinese_text_is_given_whole():
    texts = pa.array(["答案是42。", "42kg", "142", "北京市", "snow", "Oh no!"])
    gold = pa.array(map(json.dumps, ["42", 42, 42, "北京", "no", "no"]), pa.string())
    found = answered(texts, {"data/answer": gold}, Groups(np.arange(6)))
    assert found["answer/answer"].to_pylist() == [True, True, False, True, False, True]
    assert not is_named_as_gold("best_incorrect_answer")


def test_never_earned_and_always_earned_are_two_messages(tmp_path):
    flip = coin()
    rewards = {"format": [1] * 32, "tests": [0] * 32}
    never, always = faults(loop(tmp_path, lambda _: rewards | {"judge": flip()}, steps=5))
    assert (never.subject, never.severity, always.severity) == (("tests",), 1, 2)
    assert "never earned" in never.headline and "Check tests" in never.remedy
    assert "format was always earned, so it teaches nothing more" in always.headline


@pytest.mark.parametrize("words", [3, 400])
def test_sudden_copies_are_a_collapse_be_they_short_or_only_nearly_alike(tmp_path, words):
    rng, flip = np.random.default_rng(0), coin()

    def texts(step):
        own = simulate.sentences(rng, np.full(32, words))
        ends = [f" {row}" * (words > 100) for row in range(32)]
        return own if step < 20 else [own[row // 8] + ends[row] for row in range(32)]

    first = faults(loop(tmp_path, lambda step: {"r": flip(0.2 + step / 60)}, texts=texts))[0]
    assert (first.kind, first.steps) == ("diversity_collapse", (20, 29))


def test_a_loops_own_metrics_are_shown_and_warned_of(tmp_path):
    flip, rng = coin(), np.random.default_rng(3)

    def logs(step):
        scores = {"gsm8k": 0.6 - step / 100 + rng.normal(0, 0.01), "val_loss": 3 - step / 20}
        return {
            "entropy": torch.tensor(0.9**step),
            "kl": 100 if step == 17 else 0.01,
            "grad_norm": math.nan if step == 25 else 1,
            "evaluation": scores if step % 5 == 0 else None,
        }

    record = loop(tmp_path / "run", lambda step: {"r": flip(0.2 + step / 80)}, logs=logs)
    result = write_report(record, tmp_path / "report.html")
    assert [(d.kind, d.subject, d.severity) for d in result.diagnoses] == [
        ("evaluation_fall", ("gsm8k",), 0),
        ("kl_spike", ("kl",), 1),
        ("entropy_fall", ("entropy",), 1),
        ("gradient_spike", ("grad_norm",), 2),
    ]
    assert "spiked to 100 at step 17" in result.diagnoses[1].headline
    assert result.health["kl"].values[17] == 100 and "clip_fraction" in result.health.absent
    assert result.health.to_table()["name"].to_pylist().count("eval/gsm8k") == 6
    assert json.dumps(result.to_dict(), allow_nan=False)
    page = (tmp_path / "report.html").read_text()
    assert "<b>Entropy</b>" in page and "<b>KL to the reference</b>" in page


def test_rewards_are_shown_by_source(planted):
    result = measure.health(planted("always 0"))
    assert not any(result["reward/correct", CODE].values) and all(result["reward/judge"].values)


@pytest.mark.parametrize("bad", [{"kl": "0.1"}, {"entropy": [1, 2]}, {"evaluation": 0.5}])
def test_a_metric_that_is_no_number_is_refused(tmp_path, bad):
    with LanguageRecorder(tmp_path) as recorder, pytest.raises(InputError, match=next(iter(bad))):
        recorder.log(0, **bad)
