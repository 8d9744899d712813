"""The hooked backward pass against one ordinary backward pass for each rollout."""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from reward_lens import AuditCallback, measure
from reward_lens.probe import head, language, sketch, weights
from reward_lens.probe.sheet import Sheet
from reward_lens.recorder import schedule
from reward_lens.tap.trl import costs, hearing
from rigs import oracle, oracle_terms, sampler

SIZES = {
    "vocab_size": 11,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
COMPLETIONS = [
    language.Completion([1, 2, 3], [4, 5, 0], None),
    language.Completion([6], [7, 8, 9, 10, 1], [1, 0, 0, 1, 1]),
    language.Completion([2, 2], [3], None),
]


def build(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def dense_scores(model, temperature=1.0, top_k=11):
    rows = []
    for prompt, tokens, mask, _ in COMPLETIONS:
        logits = model.eval()(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        kept = logits >= logits.topk(top_k).values[:, -1:]
        kept[range(len(tokens)), tokens] = True
        logp = (logits / temperature).masked_fill(~kept, -torch.inf).log_softmax(-1)
        total = (logp[range(len(tokens)), tokens] * torch.tensor(mask or [1] * len(tokens))).sum()
        parameters = weights.trainable(model)
        gradients = torch.autograd.grad(total, list(parameters.values()))
        rows.append(dict(zip(parameters, gradients, strict=True)))
    return rows


def scored(model, sketches, **sampling):
    scorer = language.Scorer(model, weights.trainable(model))
    return scorer.score(COMPLETIONS, language.Sampler(model, sampling), sketches)


@pytest.mark.parametrize(
    "model",
    [
        lambda: build("llama", attention_bias=True),
        lambda: build("qwen3", tie_word_embeddings=True),
        lambda: build("gpt2"),
        lambda: get_peft_model(
            build("opt", ffn_dim=24, word_embed_proj_dim=16, pad_token_id=1),
            LoraConfig(init_lora_weights=False),
        ),
        lambda: build("gemma2"),
        lambda: get_peft_model(
            build("llama"), LoraConfig(target_modules="all-linear", init_lora_weights=False)
        ),
    ],
    ids=["biases", "tied head", "Conv1D", "bare decoder", "scaled embedding", "LoRA"],
)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 4}], ids=["plain", "top-k"])
def test_scores_equal_those_of_autograd(model, sampling, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 70)  # two positions
    model = model().train()
    model.activation_checkpointing_enable()
    parameters = weights.trainable(model)
    whole = sketch.Sketch(parameters, 10**6, seed=0)
    tally = scored(model, [whole], **sampling)
    assert model.training and all(p.grad is None for p in model.parameters())
    assert tally.heard - tally.missed == set(parameters)
    dense = torch.stack([whole.take(row) for row in dense_scores(model, **sampling)])
    torch.testing.assert_close(tally.matrices[whole], dense, rtol=1e-3, atol=1e-4)


def test_a_sketch_is_unbiased_and_matches_the_same_coordinates_of_autograd(monkeypatch):
    monkeypatch.setattr(sketch, "SHORTEST_SIDE", 2)
    model = build("qwen3", tie_word_embeddings=True)
    parameters, dense = weights.trainable(model), dense_scores(model)
    sketches = [sketch.Sketch(parameters, 500, seed) for seed in range(300)]
    assert sketches[0].share < 1 / 4
    rows = [matrix[0] for matrix in scored(model, sketches).matrices.values()]
    for row, each in zip(rows[:5], sketches, strict=False):
        torch.testing.assert_close(row, each.take(dense[0]), rtol=1e-3, atol=1e-4)
    squares = torch.stack([row**2 @ s.weight for row, s in zip(rows, sketches, strict=True)])
    exact = oracle_terms.flat(dense[0].values()).square().sum()
    assert abs(squares.mean() - exact) < 3 * squares.std() / 300**0.5 < 0.1 * exact


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": True, "mask_truncated_completions": True},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "loss_type": "grpo"},
        {"model": partial(build, "gemma2", vocab_size=5, final_logit_softcapping=2.0)},
        {"model": partial(build, "phi", vocab_size=5), "temperature": 0.7},
        {"use_vllm": True, "top_k": 3, "vllm_importance_sampling_clip_max": 1.2},
    ],
    ids=["masked", "accumulation", "capped logits", "head's bias", "vLLM's candidates"],
)
def test_scores_heard_in_the_trainers_pass_equal_those_of_our_own(train, monkeypatch, settings):
    monkeypatch.setattr(sketch, "FEWEST", 600)
    monkeypatch.setattr(sketch, "SHORTEST_SIDE", 2)
    monkeypatch.setattr(schedule, "FEWEST_PROBES", 1)

    def probes(folder):
        made = {"model": settings.get("model", oracle.llama)()}
        options = settings | made | {"max_steps": 5, "learning_rate": 1e-3}
        with sampler.standing_in(0.3):
            record = train(folder=folder, audit=AuditCallback(), **options)
        assert not record.notes and not record.probes["uncovered_share"].to_numpy().any()
        return record.probes.slice(1)

    with mock.patch.object(Sheet, "expect", autospec=True, side_effect=Sheet.expect) as expect:
        ridden = probes("ridden")
    assert np.mean([np.mean(call.args[2]) for call in expect.call_args_list]) > 0.3
    monkeypatch.setattr(hearing, "IMPURITY", -1)
    apart = probes("apart")
    for name in ("delta", "kernel"):
        ours, theirs = (np.concatenate(table[name].to_pylist()) for table in (ridden, apart))
        assert 0 < np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


def test_movement_is_as_sampled_where_the_loss_shifts_absolute_positions(train):
    model = build("gpt2", vocab_size=5, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    history = oracle.History()
    record = train(history, model=model, audit=AuditCallback(), max_steps=14, learning_rate=1e-5)
    books = measure.reconcile(record, oracle.FEATURES)
    assert (
        books.verdict == "closed" and books["a"].terms["u_MC"].u < 1e-3 * books["a"].predicted_rms
    )
    probe = next(row for row in record.probes.to_pylist() if row["along_update"] is None)
    rows = record.rollouts.slice(probe["first_row"], 32).to_pylist()
    assert len({row["prompt"] for row in rows}) > 1

    def log_probability(row, step):
        model.double().load_state_dict(history.weights[step])
        ids, count = torch.tensor(row["prompt_token_ids"] + row["token_ids"]), len(row["token_ids"])
        logs = model(ids[None, :-1]).logits[0, -count:].log_softmax(-1)
        return logs[range(count), ids[-count:]].sum().item()

    exact = [log_probability(r, probe["step"]) - log_probability(r, probe["start"]) for r in rows]
    assert probe["delta"] == pytest.approx(exact, abs=0.01 * np.std(exact))


@given(st.lists(st.booleans(), min_size=2, max_size=40), st.floats(0.01, 1))
def test_silent_rollouts_are_scored_with_the_chance_that_is_stored(heard, share):
    counts, count = np.zeros(len(heard)), len(heard)
    for seed in range(200):
        sheet = Sheet(count, [])
        sheet.expect(np.arange(count), np.array(heard))
        chosen = sheet.draw_more(share, seed)
        assert len(chosen) <= math.ceil(share * count + 1e-9) and not sheet.is_scored[chosen].any()
        counts[chosen] += 1
    assert np.abs(counts / 200 + heard - sheet.chance).max() < 0.13


def test_the_budget_closes_on_a_sketch(train, monkeypatch):
    monkeypatch.setattr(sketch, "FEWEST", 300)
    monkeypatch.setattr(language, "ACTIVATIONS", 1300)  # so that passes take two chunks or three
    monkeypatch.setattr(sketch, "SHORTEST_SIDE", 2)
    record = train(**oracle_terms.EVERYTHING_ON)
    result = measure.reconcile(record, oracle.FEATURES)
    assert result.verdict == "closed" and record.probes["sketched_share"][0].as_py() < 0.2
    assert result["a"].unexplained_rms < 1e-3 * result["a"].predicted_rms


@pytest.mark.parametrize(("settings", "count"), [({}, 11), ({"entropy_coef": 0.1}, 22)])
def test_each_part_of_a_loss_takes_one_pass(train, settings, count):
    with mock.patch.object(hearing, "replay", wraps=hearing.replay) as replay:
        budget = measure.reconcile(train(**settings), oracle.FEATURES)["a"]
    assert replay.call_count == count
    assert max(budget.unexplained_rms, budget.terms["u_MC"].u) < 1e-3 * budget.predicted_rms


@given(st.integers(12, 100_000))
def test_a_control_run_probes_ten_updates_from_first_to_last(batches):
    spans = schedule.probed_spans("auto", batches)
    assert 10 <= len(spans) <= max(10, batches / 40)
    assert (min(spans), max(spans)) == (0, batches - 2)


@given(
    st.integers(2, 20_000),
    st.builds(
        schedule.Costs,
        batch=st.floats(4, 12),
        scoring=st.floats(2, 3),
        ride=st.none() | st.floats(0.08, 2),
        budget=st.floats(2, 15),
        has_loss_terms=st.booleans(),
        is_tiny=st.just(False),
    ),
)
def test_the_default_plan_keeps_to_its_allowance_and_says_when_it_thins(batches, costs):
    plan = schedule.plan_probes("auto", batches, costs)
    assert set(plan.budgeted) <= set(plan.spans) and len(plan.budgeted) >= min(3, batches - 1)
    assert bool(plan.note) == (len(plan.spans) < batches - 1)
    probes = sum(map(plan.is_due, range(batches))) - len(plan.budgeted)
    spent = len(plan.budgeted) * costs.budget
    spent += probes * ((costs.ride or 0) + plan.rescued * costs.scoring)
    assert batches < 500 or spent <= 1.1 * schedule.ALLOWANCE * batches * costs.batch


def test_a_slightly_dearer_ride_loses_only_a_few_spans():
    plans = (
        schedule.plan_probes("auto", 200, schedule.Costs(5, 2, ride, 2, False, False))
        for ride in np.arange(0.1, 0.3, 0.002)
    )
    counts = [len(plan.spans) for plan in plans]
    assert counts[0] == 199 and counts[-1] < 50 and np.diff(counts).min() >= -10


def test_a_thinned_run_closes_despite_a_warm_up_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "TINY", 0)
    settings = {"max_steps": 20, "warmup_steps": 2, "save_strategy": "steps", "save_steps": 10}
    for checkpoint in (None, str(tmp_path / "checkpoint-10")):
        audit = AuditCallback()
        oracle.trainer(tmp_path, [audit], **settings).train(checkpoint)
        books = measure.reconcile(audit.record, oracle.FEATURES)
        assert books.verdict == "closed" and "3 of this run's 19 batches" in " ".join(books.notes)


def test_an_embedding_that_is_never_called_hides_no_layer(train):
    config = LoraConfig(init_lora_weights=False, trainable_token_indices=[3, 4])
    record = train(extra={"peft_config": config}, max_steps=5)
    assert record.probes["uncovered_share"].to_numpy().max() < 0.5
    assert measure.reconcile(record).verdict != "unmodelled" and not record.events("fault")


def test_lora_under_checkpointing_is_scored_in_full(train):
    extra = {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)}
    record = train(extra=extra, activation_checkpointing=True)
    assert not record.probes["uncovered_share"].to_numpy().any()
    assert measure.reconcile(record).verdict == "closed"
