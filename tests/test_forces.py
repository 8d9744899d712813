"""Which force moved what, and when the books may say that nothing is hidden."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from reward_lens import AuditCallback, AuditWarning, measure, open_record
from reward_lens.measure.diagnose.overpowered import overpowered
from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import move
from reward_lens.measure.reconcile import momentum
from reward_lens.measure.reconcile.cost import cost_of
from reward_lens.measure.reconcile.credit import Credits
from reward_lens.measure.reconcile.forces import measure_forces
from reward_lens.measure.reconcile.lande import paired_lande
from reward_lens.measure.reconcile.terms import measure_terms
from reward_lens.record.settings import Optimizer, Settings
from reward_lens.stats.estimates import jackknife_ratio
from rigs import linear, oracle, oracle_terms, sampler


def credits_of(run):
    forces = measure_forces(run, run.probes)
    return Credits(forces, measure_terms(forces))


def diagnoses(record):
    return {diagnosis.kind: diagnosis for diagnosis in measure.diagnose(record).diagnoses}


def flat(completions, **_):
    return [1.0] * len(completions)


def test_each_force_is_credited_with_its_exact_part():
    run, exact = linear.train(0, lr=3e-4, beta=0.3, entropy_coef=0.2, chance=0.5)
    credits = credits_of(run)
    assert len(credits.terms.spans) * 7 < len(credits.forces.probes)
    credit = credits.by_feature()["a"]
    found = {f"reward/{name}": part for name, part in credit.by_reward.items()}
    found |= {"kl": credit.by_term["u_KL"], "entropy": credit.by_term["u_entropy"]}
    for force, part in found.items():
        assert abs(part.value - exact[force]["a"]) < 3 * part.stderr < abs(exact[force]["a"]), force


def test_momentum_is_credited_although_the_learning_rate_has_fallen():
    run, _ = linear.train(0, steps=30)
    column = run.frame.updates.column_names.index("learning_rate")
    updates = run.frame.updates.set_column(column, "learning_rate", [np.linspace(1, 0, 30)])
    optimizers = {0: Optimizer("AdamW", 0.9), 12: Optimizer("SGD", 0.8, nesterov=True)}
    settings = {step: Settings(optimizer=each) for step, each in optimizers.items()}
    run = Run(run.frame._replace(updates=updates, settings=settings))
    counted = np.arange(30) < 25
    by_steps = counted @ momentum.stepped(run, np.eye(30))
    assert momentum.reach(run, counted) == pytest.approx(by_steps)


def test_a_kl_term_does_not_bias_the_slope():
    credits = credits_of(linear.train(0, 200, lr=2e-3, beta=0.1)[0])
    slope = paired_lande(credits.forces, credits.loss_terms).slope
    assert abs(slope.value - 1) < 3 * slope.stderr < 0.15
    uncorrected = paired_lande(credits.forces).slope
    assert uncorrected.value < 0.9 and uncorrected.high < 1


def test_rollouts_that_were_scored_by_chance_stand_for_the_rest():
    whole, thinned = (linear.train(0, 200, rewards=linear.BINARY, chance=c)[0] for c in (1, 0.25))
    slope = paired_lande(credits_of(thinned).forces).slope
    assert abs(slope.value - 1) < 3 * slope.stderr < 0.3
    exact, found = (cost_of(run, run.probes) for run in (whole, thinned))
    for name in ("kl_step", "share"):
        truth, estimate = getattr(exact, name).value, getattr(found, name)
        assert abs(estimate.value - truth) < 3 * estimate.stderr < truth / 2


def test_the_null_is_the_slope_of_shuffled_scores():
    run, _ = linear.train(0, steps=24)
    fit, rng = paired_lande(credits_of(run).forces), np.random.default_rng(0)
    deltas = np.array(run.frame.probes["delta"].to_pylist()).reshape(-1, linear.GROUP)
    column, slopes = run.frame.probes.column_names.index("delta"), []
    for _ in range(40):
        shuffled = pa.array(list(rng.permuted(deltas, axis=1).reshape(23, -1)))
        other = Run(
            run.frame._replace(probes=run.frame.probes.set_column(column, "delta", shuffled))
        )
        slopes.append(paired_lande(measure_forces(other, other.probes)).slope.value)
    assert np.sqrt(np.mean(np.square(slopes))) == pytest.approx(fit.null.stderr, rel=0.3)
    assert fit.null.high < fit.slope.value and fit.p_value < 0.001


def test_an_entropy_bonus_that_outweighs_the_reward_is_named_after_the_fall(train):
    model = oracle.llama()
    oracle_terms.favour(model, token=1)
    settings = {"model": model, "entropy_coef": 3.0, "learning_rate": 3e-3, "max_steps": 20}
    record = train(rewards=[oracle.likes_a], **settings)
    fall, cause, *_ = measure.diagnose(record).diagnoses
    assert (fall.kind, cause.kind) == ("reward_fall", "overpowered")
    assert "entropy bonus" in fall.evidence and "entropy bonus overpowers" in cause.headline
    assert "entropy_coef" in fall.remedy and "entropy_coef" in cause.remedy


def test_with_a_constant_reward_the_kl_term_is_credited(tmp_path):
    audit, history = AuditCallback(), oracle.History()
    trainer = oracle.trainer(tmp_path, [audit, history], rewards=[flat], beta=0.04, max_steps=16)
    oracle_terms.favour(trainer.model, token=1)
    trainer.train()
    books = measure.reconcile(audit.record, oracle.FEATURES)
    assert books.verdict == "closed" and "the KL penalty" in books.summary
    assert books.mover("a") == "u_KL" and books.headline("a") in books.headlines
    assert "driven by the KL penalty" in books.headline("a")
    exact = oracle.Exact().changes([history.weights[0], history.weights[15]])["a"][0]
    push = books.credit["a"].by_term["u_KL"]
    assert abs(push.value - exact) < 3 * push.stderr < abs(exact)
    assert books.credit["a"].rewards.value == 0


@pytest.mark.parametrize(
    ("term", "is_overpowered"),
    [({"beta": 2.0}, False), ({"entropy_coef": 0.3}, False), ({"beta": 5.0, "offset": -1}, True)],
    ids=str,
)
def test_a_term_that_only_slows_learning_raises_no_warning(term, is_overpowered):
    run, _ = linear.train(0, steps=100, lr=3e-3, budget_every=1, **term)
    credits, moved = credits_of(run), move(run, BatchMeans(run), run.probes)
    (push,) = credits.by_feature()["reward/likes_a"].by_term.values()
    assert push.high < 0 and bool(list(overpowered(credits, moved))) == is_overpowered


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    audit = AuditCallback(probe_every=1)
    oracle.trainer(tmp_path_factory.mktemp("sound"), [audit], max_steps=6).train()
    assert measure.reconcile(audit.record).verdict == "closed"
    return audit.record


def test_a_budget_that_could_not_have_failed_is_undetermined(sound, train):
    partly_seen = open_record(sound.path)
    column = sound.probes.column_names.index("uncovered_share")
    shares = [[0.8] * sound.probes.num_rows]
    partly_seen.probes = sound.probes.set_column(column, "uncovered_share", shares)
    rounded_away = train(model=oracle.llama().bfloat16(), learning_rate=1e-12, max_steps=5)
    for record, reason in [
        (partly_seen, "cannot see 80%"),
        (oracle_terms.scrambled(sound), "too much to put down to noise"),
        (oracle_terms.misscored(sound), "too much to put down to noise"),
        (rounded_away, "never moved"),
    ]:
        books = measure.reconcile(record)
        assert {feature.verdict for feature in books.values()} == {"undetermined"}
        assert reason in books.summary


def sampled_apart(train, monkeypatch, shift):
    """The sampler draws from the policy, and reports log-probabilities that are off by `shift`."""
    true = sampler.Sampler._next
    monkeypatch.setattr(sampler.Sampler, "_next", lambda *args: true(*args) + shift())
    with sampler.standing_in():
        return train(audit=AuditCallback(), use_vllm=True, max_completion_length=12, max_steps=6)


@pytest.mark.parametrize("gap", [0.3, 0.6])
def test_a_sampler_mismatch_is_named_with_the_share_that_it_masks(train, monkeypatch, gap):
    with pytest.warns(AuditWarning, match="do not match the trainer's"):
        record = sampled_apart(train, monkeypatch, lambda: -gap)
    tokens = record.rollouts["tokens"].to_numpy()
    share = np.mean(gap * tokens > np.log(3))  # TRL's cap on a rollout's ratio
    result = measure.diagnose(record)
    found = result.diagnoses[0]
    assert found.kind == "sampler_mismatch" and f"{share:.0%} of rollouts" in found.headline
    assert f"{gap} a token below" in found.evidence
    books = result.reconciliation
    assert books.verdict == ("undetermined" if share > 0.5 else "closed")

    length = books.selection["response_tokens"]
    weights = np.exp(gap * tokens) * (gap * tokens <= np.log(3))
    applied = (weights * record.rollouts["advantage"].to_numpy()).reshape(-1, 8)
    each = [np.cov(*pair)[0, 1] for pair in zip(applied, tokens.reshape(-1, 8), strict=True)]
    assert length.mean.value == pytest.approx(np.mean(each), abs=1e-4)
    assert length.length_bias.value == 0


def test_a_sampler_that_only_rounds_raises_nothing(train, monkeypatch):
    record = sampled_apart(train, monkeypatch, lambda: 0.03 * torch.randn(5))
    assert "sampler_mismatch" not in diagnoses(record)
    assert measure.reconcile(record).verdict == "closed"


def test_a_slope_near_0_does_not_hide_the_noise_in_its_denominator():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        blocks = 0.1 + rng.normal(size=(8, 2)) * [0.1, 1]  # the true ratio is 1
        slope = jackknife_ratio(blocks.sum(0), blocks.sum(0) - blocks)
        held += [slope.low <= 1 <= slope.high] if np.isfinite(slope.value) else []
    assert len(held) > 50 and np.mean(held) > 0.8
