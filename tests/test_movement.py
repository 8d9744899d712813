"""Movement against made-up runs whose exact change is known, and under a stand-in for vLLM."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_lens import measure
from reward_lens.measure.frame.run import Run
from reward_lens.record.settings import Settings
from reward_lens.wording.notes import say
from rigs import oracle, paired_route, simulate
from rigs.moving import SHAPES, Moving, classical, holds, movement


def width(estimate):
    return estimate.high - estimate.low


def coverage(runs):
    """Over pairs of a made-up run and its `Run`."""
    return np.mean(
        [holds(f.total, made.exact[n]) for made, run in runs for n, f in movement(run).items()]
    )


def test_a_climb_among_unequal_prompts_is_seen_whenever_a_t_test_plainly_sees_it():
    """From about 0.47 to 0.81."""
    runs = [Moving(s, "straight", 2.6, 46, 2, start=-0.2, unequal=2.0) for s in range(40)]
    plain = [made for made in runs if classical(made.features["correct"], 0.005)[0]]
    assert len(plain) > 5
    assert all(movement(made.run())["correct"].total.low > 0 for made in plain)


@pytest.mark.parametrize("shape", ["no change", "straight", "S-shaped", "sudden"])
def test_the_interval_holds_the_change_from_the_first_batch_to_the_last(shape):
    runs = [Moving(seed, shape, 3.0, steps=20, groups=4) for seed in range(40)]
    assert coverage((made, made.run()) for made in runs) > 0.87


def test_a_collapse_in_the_last_steps_is_not_smoothed_away():
    made = Moving(0, "straight", 4.0, steps=300, groups=4)
    made.features["correct"][-3 * made.batch :] = 0
    moved = movement(made.run())["correct"]
    assert moved.curve.level[-1] < 0.15 and max(moved.curve.level) > 0.85 and moved.total.high < 0


def test_one_outlier_in_the_last_batch_is_not_movement():
    made = Moving(0, "no change", 0.0, steps=100, groups=1)
    made.features["length"][-1] = 500
    assert not movement(made.run())["length"].total.excludes_zero()


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from(list(SHAPES)),
    rise=st.sampled_from([0.0, 1e-5, 0.5, -3.0, 20.0]),
    steps=st.integers(2, 90),
    groups=st.integers(1, 3),
    start=st.sampled_from([-8.0, 0.0, 8.0]),
    stride=st.sampled_from([1, 7]),
    chance=st.sampled_from([1.0, 0.02]),
)
def test_a_curve_keeps_to_its_range_and_ends_on_its_total(stride, chance, **design):
    made = Moving(**design)
    probes = made.probes(stride, chance, elsewhere=1e-3)
    for name, moved in movement(made.run(probes)).items():
        curve, total, values = moved.curve, moved.total, made.features[name]
        assert values.min() <= min(curve.level) <= max(curve.level) <= values.max()
        assert (curve.steps[0], curve.steps[-1]) == (0, made.steps - 1)
        assert curve.level[-1] - curve.level[0] == pytest.approx(total.value, abs=1e-9)
        assert (curve.change_low[-1], curve.change_high[-1]) == (total.low, total.high)
        assert total.low <= total.value <= total.high
        assert width(total) <= width(moved.batch) or moved.route == "disputed"


@pytest.mark.parametrize(
    ("probing", "rounding"),
    [({"chance": 0.02}, None), ({"sketch": 4.0}, None), ({"stride": 10}, None), ({}, 1.0)],
    ids=str,
)
def test_probes_see_a_tiny_change_and_count_their_errors(probing, rounding):
    made = [Moving(seed, "straight", 0.01, steps=24, groups=4) for seed in range(25)]
    runs = [each.run(each.probes(**probing), rounding) for each in made]
    assert coverage(zip(made, runs, strict=True)) > 0.85
    assert all(width(f.total) < width(f.batch) / 20 for f in movement(runs[0]).values())


def test_a_span_with_nothing_scored_does_not_look_exact():
    made = Moving(0, "straight", 0.01, steps=80, groups=1, start=4.0)
    run = made.run(made.probes(chance=0.02))
    spans = movement(run)["length"].spans
    unscored = [s.change for s, p in zip(spans, run.probes, strict=True) if not p.is_scored.any()]
    assert len(unscored) > 40 and all(holds(each, made.exact["length"] / 79) for each in unscored)


def test_the_bias_of_long_first_order_spans_does_not_average_out():
    made = Moving(0, "straight", 3.0, steps=8, groups=2000, unequal=0.1)
    paired = movement(made.run(made.probes()))["length"].paired
    noise = np.sqrt(7) * 3 / 7 * made.features["length"].std() / np.sqrt(made.batch)
    assert abs(paired.value - made.exact["length"]) > 3 * noise
    assert holds(paired, made.exact["length"])


def test_a_sampler_that_cannot_be_weighted_for_leaves_the_batch_route_as_it_was():
    made = Moving(0, "straight", 2.0, steps=100, groups=4)
    moved, plain = movement(made.run(made.probes(), rounding=2.5)), movement(made.run())
    assert all(moved[name].total == plain[name].total for name in plain)
    assert say("sampler_too_far") in moved.notes


def test_a_sampler_without_probabilities_is_disclosed():
    frame = Moving(0, "straight", 2.0, steps=10, groups=1).run().frame
    run = Run(frame._replace(settings={0: Settings(sampled_apart=True)}))
    assert say("sampler_unknown") in movement(run).notes


def test_under_a_skewed_sampler_movement_is_that_of_the_trainers_policy(tmp_path):
    record, exact = paired_route.with_sampler(tmp_path, 0, skew=1.0, steps=20)
    moved = measure.movement(record, oracle.FEATURES)
    assert say("sampler_weighted") in moved.notes
    assert abs(moved["a"].total.value - exact["a"]) < 3 * moved["a"].total.stderr < abs(exact["a"])

    policy = oracle.Exact()
    level = policy.means(policy.logits(oracle.llama().state_dict()))[0].item()
    sampled = np.mean([ids.count(1) for ids in record.rollouts["token_ids"].to_pylist()])
    assert abs(moved["a"].curve.level[0] - level) < (sampled - level) / 3


def test_the_last_batchs_update_is_not_remarked_on(tmp_path):
    notes = measure.movement(simulate.still_run(tmp_path, 0, 12)).notes
    assert not any("unmeasured" in note for note in notes)
