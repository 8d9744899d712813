"""The estimators against exact enumeration of the oracle."""

import itertools

import numpy as np
import pytest
import torch
from datasets import Dataset

from reward_lens import AuditCallback, InputError, measure
from reward_lens.measure import Analysis
from reward_lens.measure.efficiency import cost, metric_g
from reward_lens.measure.reconcile.forces import measure_forces
from reward_lens.measure.reconcile.lande import paired_lande
from reward_lens.measure.reconcile.terms import TERMS
from reward_lens.probe.span import Span
from rigs import oracle, oracle_terms, paired_route, simulate


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("settings", paired_route.SETTINGS.values(), ids=paired_route.SETTINGS)
def test_the_paired_route_tracks_exact_movement(tmp_path, settings, groups):
    rows, _ = paired_route.compare(tmp_path, 0, settings, groups, steps=120)
    gain, slope, coverage = paired_route.summarise(rows)
    assert gain > 3000 and 0.92 < coverage < 0.98
    # One short run leaves the slope too noisy for the benchmark's pooled bound of 0.1.
    truth, value = rows[:, :2].reshape(len(oracle.NAMES), -1, 2).T
    stderr = np.linalg.norm(np.sum(truth * (value - truth), axis=1)) / np.sum(truth**2)
    assert abs(slope - 1) < 3 * stderr < 0.4


@pytest.mark.parametrize("learning_rate", [1e-6, 3e-3])
def test_the_default_schedule_leaves_no_gap_and_its_total_is_right(train, learning_rate):
    history = oracle.History()
    record = train(history, audit=AuditCallback(), max_steps=100, learning_rate=learning_rate)
    moved = measure.movement(record, oracle.FEATURES)["a"]
    assert [span.start for span in moved.spans] == [0, *(span.stop for span in moved.spans[:-1])]
    exact = oracle.Exact().changes([history.weights[0], history.weights[99]])["a"][0]
    assert abs(moved.total.value - exact) < 3 * moved.total.stderr < exact
    assert len(moved.spans) == 99 and not any(span.flag for span in moved.spans)


def test_a_span_that_is_too_long_is_flagged(train):
    record = train(audit=AuditCallback(probe_every=15), max_steps=32, learning_rate=3e-3)
    assert any(span.flag for span in measure.movement(record)["reward/likes_a"].spans)


def test_truncated_sampling_takes_totals_from_the_batch_route(train):
    moved = measure.movement(train(top_p=0.8))
    assert all(f.route == "batch" and f.total == f.batch for f in moved.values())
    assert any("kept tokens fixed" in note for note in moved.notes)


def test_selection_and_its_interval_match_the_exact_covariance(train):
    record = train(rewards=[oracle.likes_a], scale_rewards="none", learning_rate=0.0, max_steps=100)
    exact = oracle.Exact()
    chance = exact.token_log_probabilities(exact.logits(oracle.llama().state_dict())).sum(-1).exp()
    a, words = oracle.VALUES[:, 0], oracle.VALUES[:, oracle.NAMES.index("response_words")]
    truth = (chance @ (a * words) - (chance @ a) * (chance @ words)).mean().item()
    estimate = measure.selection(record)["response_words"].mean
    assert abs(estimate.value - truth) < 3 * estimate.stderr < abs(truth)


def test_every_term_agrees_with_its_exact_value(train):
    history = oracle.History()
    record = train(history, max_steps=80, **oracle_terms.EVERYTHING_ON)
    result = measure.reconcile(record, oracle.FEATURES)
    assert result.verdict == "closed" and tuple(result["a"].terms) == TERMS
    for name, exact in oracle_terms.exact_totals(record, history).items():
        term = result["a"].terms[name]
        assert term.absent is None and term.zero is None and term.u > 0
        assert abs(term.total.value - exact[0]) < 3 * term.total.stderr, name
    assert all(result["a"].terms[n].total.excludes_zero() for n in ("u_clip", "u_KL", "u_entropy"))


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"loss_type": kind}
            for kind in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
        ),
        {"importance_sampling_level": "sequence"},
        {"top_entropy_quantile": 0.5, "off_policy_mask_threshold": 1e-4, "delta": 1.003},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
        {"repetition_penalty": 1.3, "min_p": 0.3, "warmup_steps": 3, "max_grad_norm": 0.05},
        {"optim": "sgd", "max_grad_norm": 0},
        {"optim": "rmsprop"},
        {"optim": "adamw_torch"},
        {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        },
    ],
    ids=str,
)
def test_the_update_is_rebuilt_for_every_loss_and_optimiser(train, settings):
    result = measure.reconcile(train(**oracle_terms.EVERYTHING_ON | settings), oracle.FEATURES)
    assert result.verdict == "closed"
    assert result["a"].unexplained_rms < 1e-3 * result["a"].predicted_rms


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.Adam(p, 1e-4, weight_decay=0.01, amsgrad=True),
        lambda p: torch.optim.SGD(p, 1e-4, momentum=0.9, nesterov=True),
        lambda p: torch.optim.SGD(p, 1e-4, momentum=0.8, dampening=0.3),
        lambda p: torch.optim.RMSprop(p, 1e-5, momentum=0.5, centered=True),
        lambda p: torch.optim.AdamW([{"params": p[:5], "lr": 1e-5}, {"params": p[5:]}], 1e-4),
    ],
    ids=["AMSGrad", "Nesterov", "dampening", "centred RMSprop", "two rates"],
)
def test_the_slope_follows_each_optimisers_momentum(train, optimizer):
    model = oracle.llama()
    extra = {"optimizers": (optimizer(list(model.parameters())), None)}
    record = train(audit=AuditCallback(), model=model, extra=extra, max_steps=80)
    result = measure.reconcile(record, oracle.FEATURES)
    assert result.verdict == "closed" and result.lande.slope.value == pytest.approx(1, abs=0.25)


def test_what_cannot_be_rebuilt_is_named_absent(train):
    result = measure.reconcile(train(optim="adafactor"), oracle.FEATURES)
    assert "Adafactor" in result["a"].terms["u_momentum"].absent
    assert result.movement["a"].route == "combined" and not result.lande.independent


@pytest.mark.parametrize("kind", [oracle.HiddenLoss, oracle.HiddenPull, oracle.HiddenScale])
def test_a_hidden_loss_term_is_unmodelled(train, kind):
    assert measure.reconcile(train(kind=kind, max_steps=30)).verdict == "unmodelled"


@pytest.mark.parametrize("settings", [{}, oracle_terms.EVERYTHING_ON], ids=["plain", "every term"])
def test_a_gradient_hook_is_unmodelled_and_is_called_no_more_often(train, settings):
    model, calls = oracle.llama(), []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: calls.append(None) or -gradient)
    record = train(model=model, **settings)
    assert measure.reconcile(record).verdict == "unmodelled"
    passes = 12 * record.config["gradient_accumulation_steps"]
    assert len(calls) == passes * len(record.config["parameters"])


def test_a_term_added_beneath_the_audit_is_unmodelled(tmp_path):
    audit = AuditCallback(probe_every=1)
    trainer = oracle.trainer(tmp_path, [audit])
    backward, head = trainer.accelerator.backward, trainer.model.lm_head
    trainer.accelerator.backward = lambda loss: backward(loss + head.weight[1].sum())
    trainer.train()
    assert measure.reconcile(audit.record).verdict == "unmodelled"


def test_a_part_that_overflows_hides_no_hidden_term(train, monkeypatch):
    add, calls = Span.add_gradient, itertools.count()

    def overflowing(span, name, gradient):
        add(span, name, gradient * (np.nan if next(calls) == 5 else 1))

    monkeypatch.setattr(Span, "add_gradient", overflowing)
    result = measure.reconcile(train(kind=oracle.HiddenLoss), oracle.FEATURES)
    assert result["a"].verdict == "unmodelled" and np.isfinite(result["a"].unexplained_rms)


def test_a_clean_run_closes_with_slope_1_and_the_slope_can_fail(train):
    history = oracle.History()
    record = train(history, max_steps=200, learning_rate=1e-4)
    result = measure.reconcile(record, oracle.FEATURES)
    assert result.verdict == "closed" and result["a"].detectable_u < result["a"].predicted_rms
    for name in ("u_stale", "u_clip", "u_KL", "u_entropy"):
        term = result["a"].terms[name]
        assert term.u == term.total.value == 0 and term.zero and not term.absent
    slope = result.lande.slope
    assert result.lande.independent and abs(slope.value - 1) < 0.2 and slope.stderr < 0.07
    assert result.lande.raw_slope.value < slope.value
    for broken in (oracle_terms.scrambled(record), oracle_terms.inflated(record)):
        assert measure.reconcile(broken, oracle.FEATURES).lande.slope.value < 0.5

    pushes, terms = result["a"].by_reward, result["a"].terms
    gradient = result["a"].predicted + terms["u_basis"].total.value + terms["u_batch"].total.value
    assert sum(push.value for push in pushes.values()) == pytest.approx(gradient, rel=1e-4)

    exact = oracle.Exact()
    logp = [exact.token_log_probabilities(exact.logits(w)).sum(-1) for w in history.weights[:200]]
    logp = torch.stack(logp)
    kl = (logp[1:].exp() * (logp[1:] - logp[:-1])).sum(-1).mean().item()
    book = cost(record, oracle.FEATURES)
    assert book.kl_step.value == pytest.approx(kl, rel=0.1)
    assert book.share.value > 0.3 and book.share.low < 1


def test_noise_in_g_does_not_pull_the_slope_down(train):
    """Each subset has ten probes of one group, as a run of the first release does."""
    run = Analysis(train(audit=AuditCallback(), max_steps=300, per_device_train_batch_size=8)).run
    probes = run.probes
    fits = [paired_lande(measure_forces(run, probes[first::30])) for first in range(30)]
    slopes = [fit.slope for fit in fits if not fit.absent]
    assert len(slopes) >= 20 and sum(not s.low <= 1 <= s.high for s in slopes) <= 3


def test_a_short_run_gets_no_slope_and_is_told_why(train):
    assert "Train for longer" in measure.reconcile(train()).lande.absent


def test_rung_2_meets_the_exact_heritability(tmp_path):
    estimated, exact = oracle_terms.heritabilities(tmp_path, seed=0, rollouts=1024)
    assert max(exact.values()) - min(exact.values()) > 0.3
    assert {name: estimated[name].value for name in exact} == pytest.approx(exact, abs=0.1)


def test_rung_2_gives_noise_nothing_where_the_plug_in_is_degenerate(train):
    model, rng = oracle.llama(hidden_size=128), np.random.default_rng(0)
    record = train(model=model, max_steps=6, max_completion_length=24)
    features = {"noise": lambda r: rng.normal(), **oracle.FEATURES}
    result = metric_g(record, features, rung=2, model=model)
    assert result.degenerate and result.bound == "lower"
    assert result.heritability["noise"].value < 0.05 < result.heritability["a"].low
    with pytest.raises(InputError, match="match no digest"):
        metric_g(record, rung=2, model=oracle.llama(seed=1))
    with pytest.raises(InputError, match="model="):
        metric_g(record, rung=2)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("steps", [12, 200])
def test_the_batch_route_is_right_when_nothing_moves(tmp_path, steps, groups):
    records = (simulate.still_run(tmp_path / str(s), s, steps, groups) for s in range(40))
    results = [measure.reconcile(record) for record in records]
    assert sum(result.verdict != "undetermined" for result in results) <= 2
    totals = [feature.total for result in results for feature in result.movement.values()]
    assert np.mean([total.low <= 0 <= total.high for total in totals]) > 0.9


def test_the_batch_route_sees_a_drift_and_measures_it(tmp_path):
    result = measure.reconcile(simulate.still_run(tmp_path, 0, 200, groups=8, drift=4.0))
    assert result.verdict == "incomplete"
    moved = result.movement["response_tokens"].total
    assert 0 < moved.low < 3.6 < moved.high  # the cap of 30 tokens takes a tenth of the drift


def test_a_curriculum_is_not_taken_for_movement(train):
    dataset = Dataset.from_dict({"prompt": np.repeat(oracle.PROMPTS, 80).tolist()})
    model = oracle.llama(initializer_range=0.4)
    record = train(
        model=model, dataset=dataset, shuffle_dataset=False, learning_rate=0.0, max_steps=60
    )
    moved = measure.movement(record, oracle.FEATURES)
    assert any(f.route == "disputed" and f.batch.excludes_zero() for f in moved.values())
    assert not any(f.total.excludes_zero() for f in moved.values())
