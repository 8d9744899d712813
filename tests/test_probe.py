"""The hooked backward pass against one ordinary backward pass for each rollout."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from reward_lens import measure
from reward_lens.probe import language, passes, sketch, weights
from reward_lens.probe.scores import score
from reward_lens.recorder.schedule import probed_spans
from rigs import oracle, oracle_terms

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
    for prompt, tokens, mask in COMPLETIONS:
        logits = model.eval()(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        kept = logits >= logits.topk(top_k).values[:, -1:]
        kept[range(len(tokens)), tokens] = True
        logp = (logits / temperature).masked_fill(~kept, -torch.inf).log_softmax(-1)
        total = (logp[range(len(tokens)), tokens] * torch.tensor(mask or [1] * len(tokens))).sum()
        parameters = weights.trainable(model)
        gradients = torch.autograd.grad(total, list(parameters.values()))
        rows.append(dict(zip(parameters, gradients, strict=True)))
    return rows


def sketch_of(sample, tensors):
    total = torch.zeros(sample.size)
    sample.add(total, tensors)
    return total


@pytest.mark.parametrize(
    "model",
    [
        lambda: build("llama", attention_bias=True),
        lambda: build("qwen3", tie_word_embeddings=True),
        lambda: build("gpt2"),
        lambda: build("gemma2"),
        lambda: get_peft_model(
            build("llama"), LoraConfig(target_modules="all-linear", init_lora_weights=False)
        ),
    ],
    ids=["biases", "tied head", "Conv1D", "scaled embedding", "LoRA"],
)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 4}], ids=["plain", "top-k"])
def test_scores_equal_those_of_autograd(model, sampling):
    model = model().train()
    parameters = weights.trainable(model)
    direction = {name: torch.randn_like(p) for name, p in parameters.items()}
    whole = sketch.Sketch(parameters, 3, seed=0)
    chunks = language.chunks(COMPLETIONS, language.Sampler(model, sampling))
    scores = score(model, parameters, chunks, direction, [whole])
    assert model.training and all(p.grad is None for p in model.parameters())
    assert scores.covered == set(parameters)

    dense = torch.stack([sketch_of(whole, row) for row in dense_scores(model, **sampling)])
    torch.testing.assert_close(scores.sketched[0], dense, rtol=1e-3, atol=1e-4)
    expected = dense @ sketch_of(whole, direction)
    torch.testing.assert_close(scores.along.float(), expected, rtol=1e-3, atol=1e-3)


def test_a_sketch_is_unbiased_and_matches_the_same_coordinates_of_autograd(monkeypatch):
    monkeypatch.setattr(sketch, "FEWEST", 500)
    model = build("qwen3", tie_word_embeddings=True)
    parameters, dense = weights.trainable(model), dense_scores(model)
    sketches = [sketch.Sketch(parameters, 3, seed) for seed in range(300)]
    assert sketches[0].size < sum(p.numel() for p in parameters.values()) / 4
    chunks = language.chunks(COMPLETIONS, language.Sampler(model, {}))
    rows = [m[0] for m in score(model, parameters, chunks, None, sketches).sketched]
    torch.testing.assert_close(rows[0], sketch_of(sketches[0], dense[0]), rtol=1e-3, atol=1e-4)
    squares = torch.stack([row**2 @ s.weight for row, s in zip(rows, sketches, strict=True)])
    exact = oracle_terms.flat(dense[0].values()).square().sum()
    assert abs(squares.mean() - exact) < 3 * squares.std() / 300**0.5 < 0.1 * exact


def test_the_budget_closes_on_a_sketch(train, monkeypatch):
    monkeypatch.setattr(sketch, "FEWEST", 300)
    result = measure.reconcile(train(**oracle_terms.EVERYTHING_ON), oracle.FEATURES)
    assert result.verdict == "closed"
    assert result["a"].terms["u_MC"].u > 1000 * result["a"].unexplained_rms


@pytest.mark.parametrize(("settings", "count"), [({}, 0), ({"entropy_coef": 0.1}, 11)])
def test_the_first_part_of_a_loss_takes_no_extra_pass(train, settings, count):
    with mock.patch.object(passes, "gradients", wraps=passes.gradients) as gradients:
        budget = measure.reconcile(train(**settings), oracle.FEATURES)["a"]
    assert gradients.call_count == count
    assert max(budget.unexplained_rms, budget.terms["u_MC"].u) < 1e-3 * budget.predicted_rms


def test_unscored_parameters_are_reported_and_the_total_falls_back(train):
    model = build("mixtral", vocab_size=5, num_local_experts=4)
    moved = measure.movement(train(model=model, max_steps=5))
    assert any("cannot score held up to" in note for note in moved.notes)
    assert {feature.route for feature in moved.values()} == {"batch"}


@given(st.integers(12, 100_000))
def test_the_default_schedule_probes_ten_updates_from_first_to_last(batches):
    spans = probed_spans("auto", batches)
    assert 10 <= len(spans) <= max(10, batches / 40)
    assert (min(spans), max(spans)) == (0, batches - 2)


def test_lora_under_checkpointing_is_scored_in_full(train):
    extra = {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)}
    record = train(extra=extra, activation_checkpointing=True)
    assert not record.probes["uncovered_share"].to_numpy().any()
    assert measure.reconcile(record).verdict == "closed"
