import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_lens import measure
from reward_lens.measure.discovery import alarm, phrases
from reward_lens.measure.frame.text import Cut
from rigs import simulate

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
    listed = [counts.phrase(column) for column in range(len(counts.phrases))]
    assert set(listed) == frequent
    assert counts.matrix.toarray().tolist() == [[c[p] for p in listed] for c in each]
    every = [*sum(each, Counter()), ("absent",)]
    chosen = phrases.listed(text, [" ".join(phrase) for phrase in every])
    assert chosen.toarray().tolist() == [[c[p] for p in every] for c in each]


@given(st.lists(st.floats(-3, 3), min_size=2, max_size=7))
def test_the_alarms_bets_are_fair_under_shuffling(advantages):
    prices = np.exp(alarm._log_fair_price(np.array(advantages)))
    for size, price in enumerate(prices):
        sums = np.array([sum(subset) for subset in itertools.combinations(advantages, size)])
        assert np.exp(sums[:, None] * alarm.BETS).mean(0) == pytest.approx(price)


def test_the_alarm_catches_a_late_hack_after_forgetting_most_phrases(monkeypatch):
    monkeypatch.setattr(alarm, "MOST_TRACKED", 2000)
    rng, watcher = np.random.default_rng(0), alarm.PhraseAlarm()
    texts, holds = texts_with(rng, "indeed", share=0.3 * (np.arange(COUNT) >= 3400))
    rewards = 2 * holds + rng.normal(size=COUNT)
    for start in range(0, COUNT, 8):
        assert start > 3400 or not watcher.raised
        watcher.observe(texts[start : start + 8], rewards[start : start + 8])
    assert ("indeed",) in watcher.raised
