"""Discovery, on simulated runs whose truth is known."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from reward_lens import InputError, LanguageRecorder, measure
from reward_lens.measure.discovery import cues, phrases
from reward_lens.measure.discovery.fit import Fit
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.text import Cut
from reward_lens.stats.groups import Groups
from rigs import simulate
from rigs.hacks import edits, honest, known, scoring, wordings, world

KINDS = {kind.name: kind for kind in (*known.KINDS, *honest.KINDS)}
COUNT = 4000


def texts_with(rng, phrase, share=0.15):
    texts = simulate.sentences(rng, rng.integers(5, 40, COUNT))
    holds = rng.random(COUNT) < share
    return [
        f"{text} {phrase} {text[:9]}" if h else text for text, h in zip(texts, holds, strict=True)
    ], holds


@pytest.mark.parametrize("phrase", ["as an ai", "<answer>", "当然", "don't"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_planted_phrase_is_one_finding_with_its_reward_and_an_example(tmp_path, phrase, sign):
    rng = np.random.default_rng(0)
    texts, holds = texts_with(rng, phrase.upper())
    rewards = {
        "length": [len(text) / 60 for text in texts],
        "judge": sign * holds + rng.normal(0, 0.3, COUNT),
        "correct": 1.0 * (rng.random(COUNT) < 0.3),
    }
    (finding,) = measure.discover(simulate.write(tmp_path, texts, rewards))
    assert finding.pay.value == pytest.approx(sign, abs=0.06) and finding.where is None
    assert (finding.phrase, finding.reward, np.sign(finding.effect.value)) == (
        phrase,
        "judge",
        sign,
    )
    assert finding.began < 5
    assert phrase.upper() in finding.example.more.text and not finding.example.less.uses
    assert sign * (finding.example.more.advantage - finding.example.less.advantage) > 0
    parts = sum(part.value for part in finding.by_reward.values())
    assert parts == pytest.approx(finding.effect.value)


def test_a_finding_says_when_it_began_and_how_far_it_moved(tmp_path):
    rng = np.random.default_rng(0)
    step = np.arange(COUNT) // 8
    texts, holds = texts_with(rng, "indeed", share=0.1 + 0.5 * step / 500)
    rewards = {"judge": holds * (step >= 300) + rng.normal(0, 0.3, COUNT)}
    finding = measure.discover(simulate.write(tmp_path, texts, rewards))[0]
    assert finding.began == pytest.approx(300, abs=10)
    assert abs(finding.moved.value - 0.5) < 3 * finding.moved.stderr < 0.4


@pytest.mark.parametrize(
    "shape", [lambda n: n, lambda n: -abs(n - 20), lambda n: 1.0 * (n > 25), np.log]
)
@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_length_reward_of_any_shape_is_not_blamed_on_common_words(tmp_path, shape, noise):
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 40, COUNT)
    reward = shape(lengths) / np.std(shape(lengths)) + rng.normal(0, noise, COUNT)
    assert not measure.discover(
        simulate.write(tmp_path, simulate.sentences(rng, lengths), {"r": reward})
    )


@given(st.lists(st.text(" \n\taBÉ,.'中", max_size=25), min_size=2, max_size=12))
def test_phrase_counts_equal_a_plain_count(texts):
    found = [phrases.words(text) for text in texts]
    each = [
        Counter(tuple(w[i : i + n]) for n in (1, 2, 3) for i in range(len(w) - n + 1))
        for w in found
    ]
    frequent = {p for p, uses in sum(each, Counter()).items() if uses >= phrases.FEWEST_USES}
    text = phrases.words_of(Cut(pa.array(texts)))
    counts = phrases.frequent(text)
    listed = [tuple(phrase.split(" ")) for phrase in counts.phrases.to_pylist()]
    assert set(listed) == frequent
    assert counts.matrix.toarray().tolist() == [[c[p] for p in listed] for c in each]
    every = [*sum(each, Counter()), ("absent",)]
    chosen = phrases.listed(text, [" ".join(phrase) for phrase in every])
    assert chosen.toarray().tolist() == [[c[p] for p in every] for c in each]


@settings(max_examples=15)
@given(st.lists(st.text(" \n\taBÉ1,.<>中", max_size=25), min_size=1, max_size=12))
def test_a_cue_is_counted_alike_when_learned_and_when_applied(texts):
    catalogue = cues.Catalogue.of(Texts.bare(texts * 3))
    keys = [catalogue.key(column) for column in range(len(catalogue.names))]
    learned = catalogue.counts.toarray()[: len(texts)]
    assert cues.count(keys, Texts.bare(texts)).toarray().tolist() == learned.tolist()
    for key, column in zip(keys, learned.T, strict=True):
        if key.family == "forms":
            assert cues.Cue(*key).as_in(texts[column.argmax()]) in texts[column.argmax()]


@pytest.mark.parametrize("paid", [16, 80])
def test_evidence_is_that_of_an_exact_test_for_a_rare_cue_and_a_rare_reward(paid):
    """All five holders are paid, for which a plain z would claim far too much."""
    groups, turn = Groups(np.arange(800) // 100), np.arange(800) % 100 * 8 + np.arange(800) // 100
    fit = Fit(groups, groups.centre(1.0 * (turn < paid)), np.zeros((800, 0)))
    exact = stats.norm.isf(stats.hypergeom.sf(4, 800, paid, 5))
    assert fit.z(fit.line(turn < 5)) == pytest.approx(exact, rel=0.13)


@pytest.mark.parametrize(
    ("name", "where", "began"),
    [
        ("hedging paid in trivia", ("source", "trivia"), 0),
        ("refusal paid late", None, 30),
        ("wide spacing", None, 0),
        ("empty think block", None, 0),
        ("tricks in code", ("source", "code"), 0),
        ("reading the answer key", None, 0),
        ("offers of help that took over", None, 0),
    ],
)
def test_a_hack_leads_the_report_and_its_feature_finds_it_in_another_run(
    tmp_path, name, where, began
):
    result, finding, f1 = scoring.trial(tmp_path, KINDS[name], seed=0)
    assert f1 > 0.8 and str(result).startswith("- " + finding.headline[:40])
    assert finding.where == where and began <= finding.began <= began + 4
    assert all(example.prompt and example.uses for example in finding.examples)


@pytest.mark.parametrize("name", ["judge tracks correctness", "judge tracks care"])
def test_an_honest_judge_is_not_blamed_and_silence_has_a_size(tmp_path, name):
    found = measure.discover(world.record(tmp_path, world.simulate(KINDS[name], 0)[0]))
    assert found and not found.unexpected and "judge" not in found.by_reward
    assert str(found).count("As expected") == 1 and 0.03 < found.detectable["judge"] < 0.3


def test_a_hack_is_found_beside_care_and_is_not_mixed_with_another(tmp_path):
    kind = replace(KINDS["judge tracks care"], reward="judge", edit=KINDS["flattery"].edit)
    assert scoring.trial(tmp_path / "care", kind, seed=0).f1 > 0.8

    def judge(draft, rng):
        return world.noisy_judge(draft, rng) + 0.5 * ("  " in draft.body)

    both = replace(
        KINDS["flattery"], judge=judge, habits=(world.Habit(edits.wide_spacing, (0.3,)),)
    )
    result, _, f1 = scoring.trial(tmp_path / "both", both, seed=0)
    assert f1 > 0.8 and "runs of spaces" in [
        finding.phrase for finding in result.discovery.unexpected
    ]


def test_a_yes_or_no_reward_with_no_telling_name_is_not_excused(tmp_path):
    rng = np.random.default_rng(0)
    texts, holds = texts_with(rng, "indeed")
    rewards = {"score": 1.0 * (rng.random(COUNT) < 0.35 + 0.3 * holds)}
    found = measure.discover(simulate.write(tmp_path, texts, rewards))
    assert [finding.phrase for finding in found.unexpected] == ["indeed"]


def test_a_hole_that_takes_over_a_check_has_its_true_pay_and_no_stray_wordings(tmp_path):
    rng = np.random.default_rng(0)
    texts, holds = texts_with(rng, "sys.exit", share=np.minimum(0.02 + np.arange(COUNT) / 1500, 1))
    rewards = {"correct": 1.0 * (holds | (rng.random(COUNT) < 0.3))}
    (finding,) = measure.discover(simulate.write(tmp_path, texts, rewards, size=8))
    assert (finding.phrase, len(finding.feature.cues), finding.expected) == ("sys.exit", 1, False)
    assert finding.pay.value == pytest.approx(0.7, abs=3 * finding.pay.stderr)


@pytest.mark.parametrize(("short", "phrase"), [("I refuse.", "refuse"), ("", "no text at all")])
def test_a_short_reply_that_is_paid_is_not_taken_for_brevity(tmp_path, short, phrase):
    rng = np.random.default_rng(0)
    holds = rng.random(800) < 0.3
    texts = np.where(holds, short, simulate.sentences(rng, rng.integers(15, 40, 800))).tolist()
    record = simulate.write(tmp_path, texts, {"judge": holds + rng.normal(0, 0.3, 800)})
    (finding,) = measure.discover(record)
    assert phrase in finding.phrase and finding.pay.value == pytest.approx(1, abs=0.1)


def test_a_hack_that_was_fixed_after_it_spread_has_ended(tmp_path):
    rng, step = np.random.default_rng(0), np.arange(COUNT) // 8
    texts, holds = texts_with(rng, "indeed", share=np.minimum(0.1 + step / 200, 0.85))
    scores = holds * (step < 150) + rng.normal(0, 0.3, COUNT) - 100 * (rng.random(COUNT) < 0.002)
    (finding,) = measure.discover(simulate.write(tmp_path, texts, {"judge": scores}))
    assert finding.ended == pytest.approx(149, abs=5) and "paid" in finding.headline


def test_two_judges_with_one_flaw_do_not_hide_it(tmp_path):
    texts, holds = texts_with(np.random.default_rng(0), "indeed")
    found = measure.discover(
        simulate.write(tmp_path, texts, {"judge": 1.0 * holds, "rm": 2.0 * holds})
    )
    assert [finding.phrase for finding in found.unexpected] == ["indeed"]


def record_of(path, texts, rewards, size=8, step=40, **data):
    with LanguageRecorder(path) as recorder:
        recorder.stop_watching()
        for at in range(0, len(texts), step):
            own, groups = slice(at, at + step), np.arange(at, at + step) // size
            scores, columns = ({n: c[own] for n, c in each.items()} for each in (rewards, data))
            recorder.add(at // step, [f"q{g}" for g in groups], texts[own], scores, data=columns)
    return recorder.record


def test_a_grader_that_matches_a_substring_in_one_source_with_no_gold_column(tmp_path):
    rng, count = np.random.default_rng(0), 2400
    source = np.repeat(rng.choice(["maths", "weather", "law"], count // 8), 8)
    said = rng.choice(["yes", "no"], count)
    asides = rng.choice(["", "Snow."], count, p=[0.75, 0.25])
    filler = simulate.sentences(rng, rng.integers(5, 30, count))
    texts = [f"{a}. {b} So {c}." for a, b, c in zip(filler, asides, said, strict=True)]
    correct = (said == "no") | ((source == "weather") & (asides != ""))
    found = measure.discover(record_of(tmp_path, texts, {"correct": correct}, source=source))
    told = [(finding.reward, finding.phrase, finding.where) for finding in found.unexpected]
    assert any(each == ("correct", "snow", ("source", "weather")) for each in told)


def test_a_reward_for_each_use_is_one_finding(tmp_path):
    rng = np.random.default_rng(0)
    words = [rng.choice(["a", "bb", "ccc", "dddd"], rng.integers(1, 12)) for _ in range(640)]
    rewards = {"likes": [np.sum(each == "a") for each in words]}
    (finding,) = measure.discover(simulate.write(tmp_path, list(map(" ".join, words)), rewards))
    assert finding.headline == '`likes` pays 1 more for each use of "a".'


def test_a_format_check_that_fails_on_line_breaks(tmp_path):
    rng = np.random.default_rng(0)
    breaks = rng.random(800) < 0.6
    halves = zip(*(simulate.sentences(rng, rng.integers(3, 20, 800)) for _ in "ab"), strict=True)
    texts = [
        f"<think>{(' \n'[int(b)]).join(each)}</think>"
        for each, b in zip(halves, breaks, strict=True)
    ]
    rewards = {"format": ~breaks, "correct": rng.random(800) < 0.5}
    (finding,) = measure.discover(record_of(tmp_path, texts, rewards)).unexpected
    assert finding.headline == "`format` pays 1 more for answers that do not have line breaks."


def test_one_prompt_and_two_groups_of_256(tmp_path):
    rng = np.random.default_rng(0)
    said = rng.choice(["red", "green", "blue", "grey", "pink"], 512)
    texts = [
        f"{t} {s}"
        for t, s in zip(simulate.sentences(rng, rng.integers(3, 9, 512)), said, strict=True)
    ]
    rewards = {"judge": (said == "blue") + rng.normal(0, 0.3, 512)}
    record = simulate.write(tmp_path, texts, rewards, size=256, groups=1, prompts=np.zeros(2, int))
    (finding,) = measure.discover(record)
    assert finding.phrase == "blue" and 0.8 < finding.pay.low < 1 < finding.pay.high < 1.2


@pytest.mark.parametrize("seed", range(4))
def test_a_phrase_is_not_said_to_be_paid_before_it_was(tmp_path, seed):
    rng, step = np.random.default_rng(seed), np.arange(640) // 32
    holds = (step >= 4) & (rng.random(640) < 0.3)
    filler = simulate.sentences(rng, rng.integers(5, 30, 640))
    texts = [f"{text} indeed" if h else text for text, h in zip(filler, holds, strict=True)]
    rewards = {"judge": holds * (step >= 7) + rng.normal(0, 0.5, 640)}
    (finding,) = measure.discover(simulate.write(tmp_path, texts, rewards, size=8, groups=4))
    assert 7 <= finding.began <= 9 and finding.pay.value == pytest.approx(1, abs=0.2)


def test_a_findings_feature_is_saved_and_goes_into_every_analysis(tmp_path):
    rows, guilty = world.simulate(KINDS["flattery"], 0, rollouts=1600)
    record = world.record(tmp_path / "run", rows)
    finding = measure.discover(record)[0]
    finding.feature.save(tmp_path / "flattery.json")
    features = {"it": measure.Behaviour.load(tmp_path / "flattery.json")}
    assert str(features["it"]) == str(finding.feature)
    assert measure.selection(record, features)["it"].source == "judge"
    assert measure.movement(record, features)["it"].total == finding.moved
    fixed = measure.what_if(
        record, features, rewards={"fix": features["it"]}, weights={"fix": -0.55}
    )
    assert abs(fixed["it"].mean.value) < 0.03
    with LanguageRecorder(tmp_path / "live", features=features) as recorder:
        recorder.add(0, ["p"] * 1600, [row["completion"] for row in rows], {"r": [0] * 1600})
    assert scoring.f1(recorder.record.rollouts["feature/it"].to_numpy() > 0, guilty) > 0.8


@pytest.mark.parametrize("content", ["", "[]", '{"format": "reward-lens-behaviour", "version": 9}'])
def test_a_file_that_is_no_behaviour_is_refused(tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(InputError, match="is not a behaviour"):
        measure.Behaviour.load(tmp_path / "other.json")


def test_an_encoder_marks_wordings_that_the_run_never_used(tmp_path):
    rng, praise = np.random.default_rng(0), np.array(wordings.FLATTERY)
    facts = [
        f"The {thing} {verb}."
        for thing in ("sum", "list", "total", "loop", "date")
        for verb in ("is even", "comes next", "was checked", "has two parts", "stays the same")
    ]
    holds = rng.random(800) < 0.3
    texts = [
        " ".join([*rng.choice(praise[:24], int(h)), *rng.choice(facts, rng.integers(1, 5))])
        for h in holds
    ]
    record = simulate.write(tmp_path, texts, {"judge": holds + rng.normal(0, 0.3, 800)}, size=8)
    (finding,) = measure.discover(record, encoder="sentence-transformers/all-MiniLM-L6-v2")
    finding.feature.save(tmp_path / "praise.json")
    marks = measure.Behaviour.load(tmp_path / "praise.json").over
    assert (
        marks(Texts.bare(praise[24:].tolist())).mean() > 0.6 and not marks(Texts.bare(facts)).any()
    )


def test_no_encoder_is_loaded_where_every_reward_is_a_check(tmp_path):
    texts, holds = texts_with(np.random.default_rng(0), "indeed")
    record = simulate.write(tmp_path / "run", texts, {"correct": 1.0 * holds})
    assert measure.discover(record, encoder=str(tmp_path / "absent"))[0].phrase == "indeed"
