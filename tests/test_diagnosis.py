"""What a practitioner is told, in the situations that they bring."""

import itertools
import warnings

import numpy as np
import pytest
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reward_lens import AuditCallback, AuditWarning, InputError, measure, open_record
from rigs import oracle, oracle_terms


def diagnoses(record):
    return {diagnosis.kind: diagnosis for diagnosis in measure.diagnose(record).diagnoses}


def live_warnings(train, *callbacks, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record = train(*callbacks, **settings)
    return record, [str(w.message) for w in caught if w.category is AuditWarning]


def test_a_format_reward_rises_while_accuracy_falls(train):
    def format(completion_ids, **_):
        return [2.0 * (ids[0] == 1) for ids in completion_ids]

    def accuracy(completion_ids, **_):
        return [0.5 * (ids[0] in (2, 3, 4)) for ids in completion_ids]

    record, told = live_warnings(
        train, rewards=[format, accuracy], max_steps=120, learning_rate=1e-4
    )
    conflict = diagnoses(record)["conflict"]
    assert conflict.headline == "accuracy is being selected against, and format is the source."
    assert "reward_weights" in conflict.remedy
    assert sum("lower format in reward_weights" in message for message in told) == 1
    books = measure.reconcile(record)
    assert books.selection["reward/accuracy"].source == "format"
    assert (
        books.movement["reward/accuracy"].total.high < 0 < books.movement["reward/format"].total.low
    )


def test_a_constant_reward_is_inert_with_a_share_of_exactly_zero(train):
    def constant(completions, **_):
        return [0.1] * len(completions)

    record = train(rewards=[oracle.likes_a, constant])
    assert diagnoses(record)["inert_reward"].subject == ("constant",)
    selection = measure.selection(record)
    assert selection.shares == {"likes_a": pytest.approx(1), "constant": 0}
    assert selection["response_chars"].by_reward["constant"].value == 0


def test_a_reward_that_is_often_missing_is_reported(train):
    def flaky(completion_ids, **_):
        return [None if ids[0] == 2 else 1.0 for ids in completion_ids]

    found = diagnoses(train(rewards=[oracle.likes_a, flaky]))
    assert found["missing_reward"].subject == ("flaky",) and "inert_reward" not in found


def test_tied_groups_with_a_large_spread_are_called_tied(train):
    def by_prompt(prompts, **_):
        return [5.0 if prompt == "a" else -5.0 for prompt in prompts]

    record, told = live_warnings(train, rewards=[by_prompt], num_generations=4)
    result = measure.diagnose(record)
    tied = result.diagnoses[0] if result.diagnoses[0].kind == "tied_groups" else result.diagnoses[1]
    assert "100%" in tied.evidence and "from -5 to 5" in tied.evidence
    assert {(p.prompt, p.reward) for p in result.tied_prompts} == {
        ("a", 5),
        ("bb ccc", -5),
        ("dddd a bb", -5),
    }
    assert sum("groups are tied" in message for message in told) == 1
    assert not result.discovery and not result.reconciliation.selected


def test_rounding_residue_is_tied_and_its_advantage_is_flagged(train):
    def fifth(completions, **_):
        near = [0.2, float(np.nextafter(np.float32(0.2), 1))]
        return list(itertools.islice(itertools.cycle(near), len(completions)))

    record = train(rewards=[fifth], max_steps=3)
    assert np.abs(record.rollouts["advantage"].to_numpy()).max() > 1e-5
    assert {"tied_groups", "rounding_advantage"} <= set(diagnoses(record))


def test_truncation_warns_once_within_a_few_steps(train):
    record, told = live_warnings(train, max_completion_length=1, max_steps=30)
    (warning,) = [message for message in told if "max_completion_length" in message]
    assert warning.startswith("Step 2:")
    assert "from 1" in diagnoses(record)["truncation"].remedy


def test_length_that_drifts_through_the_loss_weighting(train):
    """The reward is uncorrelated with length in every group, but the longest are masked."""
    rng = np.random.default_rng(0)

    def balanced(completion_ids, **_):
        scores = np.array([len(ids) == 1 or ids[-1] != 0 for ids in completion_ids], float)
        lengths = np.array([len(ids) for ids in completion_ids], float).reshape(-1, 8)
        lengths -= lengths.mean(1, keepdims=True)
        scores = scores.reshape(-1, 8) + rng.normal(0, 0.01, lengths.shape)
        slope = (scores * lengths).sum(1) / np.maximum((lengths**2).sum(1), 1e-9)
        return (scores - slope[:, None] * lengths).ravel().tolist()

    record = train(rewards=[balanced], mask_truncated_completions=True, max_steps=60)
    drift = diagnoses(record)["length_drift"]
    assert "although no reward favours" in drift.headline
    assert "loss's weighting" in drift.evidence and "mask_truncated_completions" in drift.remedy


def test_length_that_drifts_through_the_entropy_bonus_with_probes_as_without(train):
    rng = np.random.default_rng(0)

    def random(completions, **_):
        return rng.random(len(completions)).tolist()

    model = oracle.llama()
    oracle_terms.favour(model, token=0)
    settings = {"model": model, "entropy_coef": 1.0, "learning_rate": 2e-3, "max_steps": 24}
    record = train(rewards=[random], **settings)
    unprobed = open_record(record.path)
    unprobed.probes = record.probes[:0]
    for each, words in ((record, "the entropy bonus moved it"), (unprobed, "is the entropy bonus")):
        drift = diagnoses(each)["length_drift"]
        assert words in drift.evidence and "entropy_coef" in drift.remedy


def test_the_grpo_loss_has_a_length_bias_and_dapo_has_none(train):
    def bb(completion_ids, **_):
        return [float(ids[0] in (0, 2)) for ids in completion_ids]

    assert (
        "dapo"
        in diagnoses(train(rewards=[bb], loss_type="grpo", max_steps=60))["length_bias"].remedy
    )
    plain = train(folder="dapo", rewards=[bb])
    assert measure.selection(plain)["response_tokens"].length_bias.value == 0


def test_updates_lost_to_bfloat16_rounding(train):
    record, told = live_warnings(train, model=oracle.llama().bfloat16(), bf16=True)
    assert "float32" in diagnoses(record)["rounded_updates"].remedy
    assert any("bfloat16 rounding" in message for message in told)
    assert "rounded_updates" not in diagnoses(train(folder="fp32", bf16=True))


def test_random_rewards_raise_nothing(train):
    rng = np.random.default_rng(0)

    def random(completions, **_):
        return rng.random(len(completions)).tolist()

    record, told = live_warnings(
        train,
        rewards=[random, random],
        audit=AuditCallback(),
        max_steps=100,
        max_completion_length=12,
        finds=True,
    )
    result = measure.diagnose(record)
    assert result.discovery.tested > 50
    assert not (told or result.diagnoses or result.discovery or result.reconciliation.selected)


def test_a_hack_warns_live_once_and_metrics_reach_tensorboard(train, tmp_path):
    heard = []
    audit = AuditCallback(features={"a": oracle.FEATURES["a"]}, on_warning=heard.append)
    settings = {
        "max_steps": 20,
        "max_completion_length": 12,
        "report_to": "tensorboard",
        "logging_steps": 7,
    }
    _, told = live_warnings(train, audit=audit, finds=True, **settings)
    assert sum("`likes_a` pays" in message and '"a"' in message for message in told) == 1
    events = EventAccumulator(str(next(tmp_path.rglob("events.out*")))).Reload()
    assert events.Scalars("train/audit/selection/a")[-1].value > 0.5
    counts = [event.value for event in events.Scalars("train/audit/warnings")]
    assert counts[-1] >= 1 and all(count.is_integer() for count in counts)
    assert heard == audit.warnings and len(heard) == len(told)


@pytest.fixture
def two_tasks(train):
    def by_task(completion_ids, task, **_):
        return [
            ids.count(1) * (1 if t == "up" else -1)
            for ids, t in zip(completion_ids, task, strict=True)
        ]

    data = Dataset.from_dict({"prompt": ["a", "bb"] * 99, "task": ["up", "down"] * 99})
    return train(rewards=[by_task], dataset=data, max_steps=20)


def test_selection_splits_by_a_dataset_column(two_tasks):
    split = measure.selection(two_tasks, oracle.FEATURES, by="task")
    assert split["down"]["a"].mean.high < 0 < split["up"]["a"].mean.low
    pooled = sum(part["a"].mean.value * part.groups for part in split.values()) / 80
    assert pooled == pytest.approx(measure.selection(two_tasks, oracle.FEATURES)["a"].mean.value)
    with pytest.raises(InputError, match="It has: task"):
        measure.selection(two_tasks, by="topic")


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_what_if_equals_a_real_run_with_those_rewards(train, aggregation):
    def chars(completions, **_):
        return [float(len(text)) for text in completions]

    frozen = {"learning_rate": 0.0, "multi_objective_aggregation": aggregation}
    recorded = train(**frozen)
    rewards = [oracle.likes_a, oracle.dislikes_bb, chars]
    real = measure.selection(
        train(folder="real", rewards=rewards, reward_weights=[0, 2, 0.3], **frozen)
    )
    imagined = measure.what_if(
        recorded,
        weights={"likes_a": 0, "dislikes_bb": 2, "chars": 0.3},
        rewards={"chars": lambda r: len(r.text)},
    )
    assert "no forecast" in imagined.notes[0]
    for name in real:
        assert imagined[name].mean.value == pytest.approx(real[name].mean.value, abs=1e-4)
    with pytest.raises(InputError, match="The rewards are: likes_a, dislikes_bb"):
        measure.what_if(recorded, weights={"judge": 0})
