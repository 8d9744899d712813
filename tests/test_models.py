"""Mixtures of experts, adapters beyond plain LoRA, and bitsandbytes' optimisers."""

import math
from functools import partial

import bitsandbytes
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from reward_lens import AuditCallback, measure
from reward_lens.probe import experts, language, optimizer, sketch, weights
from reward_lens.probe.scores import Listener, Tally
from reward_lens.recorder.language import examiner
from reward_lens.tap.trl import costs
from reward_lens.wording.notes import coded
from rigs import models, oracle

IDS = torch.tensor([[1, 2, 3, 4, 0], [4, 4, 1, 3, 2], [2, 0, 3, 3, 1]])


def adapted(kind="llama", base=None, **settings):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    return get_peft_model(models.tiny(kind, **base or {}), LoraConfig(**defaults | settings))


def training_only(word):
    model = models.tiny("mixtral")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(word in name)
    return model


MODELS = {
    **{kind: partial(models.tiny, kind) for kind in models.MIXTURES},
    "eager experts": partial(models.tiny, "gpt_oss", experts_implementation="eager"),
    "batched experts": partial(models.tiny, "mixtral", experts_implementation="batched_mm"),
    "routers alone": partial(training_only, "gate.weight"),
    "DoRA": partial(adapted, use_dora=True, base={"attention_bias": True}),
    "DoRA with dropout": partial(adapted, use_dora=True, lora_dropout=0.3),
    "DoRA on Conv1D": partial(
        adapted, "gpt2", use_dora=True, lora_dropout=0.3, fan_in_fan_out=True
    ),
    "saved modules": partial(adapted, modules_to_save=["lm_head", "embed_tokens"]),
    "LoRA on an embedding": partial(
        adapted,
        "gemma2",
        {"pad_token_id": 3, "tie_word_embeddings": False},
        target_modules=["embed_tokens", "q_proj"],
    ),
}


@pytest.fixture(autouse=True)
def small_sketches(monkeypatch):
    monkeypatch.setattr(sketch, "SHORTEST_SIDE", 2)
    monkeypatch.setattr(sketch, "FEWEST", 1000)
    monkeypatch.setattr(examiner, "MOST_FINDINGS", 0)


def log_probabilities(model):
    torch.manual_seed(1)  # the same dropout each time
    logits = model(input_ids=IDS[:, :-1], use_cache=False).logits
    return logits.log_softmax(-1).gather(2, IDS[:, 1:, None]).sum((1, 2))


def assert_equal_to_autograd(tally, model, parameters):
    assert tally.heard - tally.missed == set(parameters)
    for row, total in enumerate(log_probabilities(model)):
        gradients = torch.autograd.grad(total, list(parameters.values()), retain_graph=True)
        for each, matrix in tally.matrices.items():
            exact = each.take(dict(zip(parameters, gradients, strict=True)))
            torch.testing.assert_close(matrix[row], exact, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [*((name, True) for name in MODELS), ("routers alone", False), ("LoRA on an embedding", False)],
)
def test_scores_equal_those_of_autograd_in_either_pass(name, checkpointing):
    model = MODELS[name]().train()
    parameters = weights.trainable(model)
    for parameter in parameters.values():  # biases and adapters start at zero
        parameter.data += 0.1 * torch.randn_like(parameter)
    if checkpointing:
        model.activation_checkpointing_enable()
    count = sum(p.numel() for p in parameters.values())
    sketches = [sketch.Sketch(parameters, count // k, seed=k) for k in (1, 4, 9)]

    scorer = language.Scorer(model, parameters)
    rollouts = [language.Completion(row[:1], row[1:], None) for row in IDS.tolist()]
    ours = scorer.score(rollouts, language.Sampler(model, {}), sketches)

    body = {name: p for name, p in parameters.items() if "lm_head" not in name}
    exact = torch.autograd.grad(log_probabilities(model).sum(), list(body.values()))
    ridden = Tally(len(IDS), [sketch.Sketch(body, count // 4, seed=0)])
    scorer.listener.attach()
    with scorer.listener.following(ridden):
        total = log_probabilities(model).sum()
    total.backward()
    scorer.listener.detach()
    assert all(map(torch.equal, exact, (p.grad for p in body.values()), strict=True))
    assert_equal_to_autograd(ridden, model, body)
    assert_equal_to_autograd(ours, model.eval(), parameters)


def test_experts_are_scored_without_reading_a_value():
    """A tensor on the meta device has no values, so whatever would sync fails."""
    module = models.tiny("gpt_oss").model.layers[0].mlp.experts
    blocks = sketch.Sketch(dict(module.named_parameters()), 500, seed=0).blocks
    x, shares = torch.ones(3, 5, 16, device="meta"), torch.ones(3, 5, 2, device="meta")
    with torch.no_grad():
        scores = dict(
            experts.rule_for(module.to("meta")).scores(module, x, x, shares.long(), shares)
        )
        for name, block in blocks.items():
            assert scores[name].sketch(block).shape == (3, math.prod(block.shape))


def test_a_router_that_caps_its_logits_is_not_taken_for_a_plain_one():
    model = models.tiny("laguna", moe_router_logit_softcapping=0.5, **models.MIXTURES["qwen2_moe"])
    parameters = weights.trainable(model)
    listener, tally = Listener(model, parameters), Tally(len(IDS), [])
    listener.attach()
    with listener.following(tally):
        log_probabilities(model).sum().backward()
    routers = {name for name in parameters if name.endswith("mlp.gate.weight")}
    assert routers and set(parameters) - tally.heard == {"lm_head.weight", *routers}


def test_unscored_parameters_are_reported_and_the_total_falls_back(train):
    model = oracle.llama()
    model.requires_grad_(False).model.layers[0].mlp.act_fn = torch.nn.PReLU()
    record = train(model=model, max_steps=4, learning_rate=1e-2)
    moved = measure.movement(record)
    assert any("cannot score held up to" in note for note in moved.notes)
    assert {feature.route for feature in moved.values()} == {"batch"}
    assert measure.reconcile(record).verdict == "undetermined"


def mixture(kind, **settings):
    # Wide enough for 8-bit moments, which bitsandbytes keeps from 4,096 coordinates up.
    model = models.tiny(kind, num_hidden_layers=1, intermediate_size=64)
    return {"model": model, "learning_rate": 1e-4} | settings


def quantised(folder):
    oracle.llama(hidden_size=64, intermediate_size=64).save_pretrained(folder)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4)


RUNS = {
    "Mixtral": lambda _: mixture("mixtral", optim="adamw_bnb_8bit"),
    "GPT-OSS": lambda _: mixture(
        "gpt_oss", router_aux_loss_coef=0.01, activation_checkpointing=True
    ),
    "quantised DoRA": lambda folder: {
        "model": quantised(folder),
        "extra": {"peft_config": LoraConfig(r=2, target_modules=["v_proj"], use_dora=True)},
        "optim": "paged_adamw_32bit",
        "learning_rate": 1e-3,
    },
}


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", RUNS)
def test_the_default_audit_changes_nothing_and_closes_unless_a_term_is_hidden(tmp_path, name):
    def run(folder, *callbacks, **changes):
        settings = {"max_steps": 4, "per_device_train_batch_size": 16} | changes
        trainer = oracle.trainer(tmp_path / folder, callbacks, **settings, **RUNS[name](tmp_path))
        trainer.train()
        return weights.digest(trainer.model.state_dict())

    audit, deceived = AuditCallback(), AuditCallback()
    assert run("audited", audit) == run("plain")
    record = audit.record
    assert not record.notes and not record.probes["uncovered_share"].to_numpy().any()
    result = measure.reconcile(record, oracle.FEATURES)
    budget = result["a"]
    assert result.verdict == "closed" and budget.unexplained_rms < 1e-4 * budget.predicted_rms
    if name in ("Mixtral", "GPT-OSS"):
        assert budget.terms["u_router"].u > 100 * budget.unexplained_rms
    run("hidden", deceived, kind=oracle.HiddenLoss)
    assert measure.reconcile(deceived.record).verdict == "unmodelled"


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["Adam", "AdamW8bit", "PagedAdam8bit", "PagedAdamW32bit"])
def test_a_step_of_bitsandbytes_is_rebuilt_from_its_prior_state(kind, dtype):
    torch.manual_seed(0)
    shapes = {"matrix": (70, 90), "experts": (3, 50, 30), "vector": (5000,), "small": (8, 8)}
    parameters = {n: torch.nn.Parameter(torch.randn(s, dtype=dtype)) for n, s in shapes.items()}
    first, *others = parameters.values()
    groups = [{"params": [first], "lr": 0.03, "weight_decay": 0.2}, {"params": others}]
    real = getattr(bitsandbytes.optim, kind)(groups, lr=0.01, betas=(0.8, 0.95))
    assert optimizer.describe(real) == {"name": "AdamW", "momentum": 0.8}
    for seed in range(3):
        for parameter in parameters.values():
            parameter.grad = torch.randn_like(parameter) * torch.rand_like(parameter) ** 4
        sample = sketch.Sketch(parameters, 2000, seed)
        step, before = optimizer.rehearse(real, parameters, sample), sample.take(parameters)
        real.step()
        change = sample.take(parameters) - before
        assert (step.change - change).norm() < 1e-4 * change.norm()
        if not seed:  # the second moment is still g², and the later group has a third of the rate
            exact = 1 / (step.gradient.abs() + 1e-8)
            exact[sample.blocks["matrix"].place.stop :] /= 3
            torch.testing.assert_close(step.preconditioner, exact, rtol=1e-4, atol=0)


def test_an_optimiser_with_a_familiar_name_is_told_apart():
    namesake = bitsandbytes.optim.RMSprop([torch.nn.Parameter(torch.ones(1))])
    assert optimizer.why_unknown(namesake) == coded(
        "unknown_optimizer", name="bitsandbytes.RMSprop"
    )


def test_listening_to_experts_is_costed_against_the_active_parameters(tmp_path):
    def ride(chosen, trains_experts):
        model = models.tiny("mixtral", num_experts_per_tok=chosen)
        for layer in model.model.layers:
            layer.mlp.experts.requires_grad_(trains_experts)
        assert experts.idle_parameters(model) == 2 * (4 - chosen) * 3 * 16 * 24
        trainer = oracle.trainer(tmp_path, model=model, max_completion_length=1000)
        return costs.costs(trainer, weights.trainable(model), 100, True, True).ride

    assert ride(1, True) > ride(4, True) > ride(4, False)
