"""The situations that users bring to a TRL run, each on a real `GRPOTrainer`."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import LlamaForSequenceClassification, TrainerCallback

from reward_lens import (
    AuditCallback,
    AuditWarning,
    InputError,
    VerificationError,
    measure,
    open_record,
)
from reward_lens.measure import Analysis
from reward_lens.probe import weights
from rigs import oracle, oracle_terms
from tests.acceptance import FIXTURES

TRL_DEFAULTS = {"bf16": True, "activation_checkpointing": True}
TEMPLATE = "{% for m in messages %}{{ m.content or '' }} {% endfor %}"


def lora():
    return {"peft_config": LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)}


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {},
        lambda: TRL_DEFAULTS,
        lambda: {"model": oracle.llama().bfloat16(), **TRL_DEFAULTS},
        lambda: {"extra": lora(), **TRL_DEFAULTS},
        lambda: {"model": oracle.llama(attention_dropout=0.3), **TRL_DEFAULTS},
        lambda: {**oracle_terms.EVERYTHING_ON, "use_adaptive_entropy": True, "top_k": 3},
    ],
    ids=["fp32", "bf16 autocast", "bf16 weights", "LoRA", "dropout", "every term"],
)
def test_final_weights_are_bit_identical(tmp_path, settings):
    audit, digests = AuditCallback(probe_every=1, digest_every=1), []
    for callbacks in ([], [audit]):
        options = settings() | {"learning_rate": 1e-3, "max_steps": 8}
        torch.manual_seed(0)
        trainer = oracle.trainer(tmp_path / str(len(callbacks)), callbacks, **options)
        before = weights.digest(trainer.model.state_dict())
        trainer.train()
        digests.append(weights.digest(trainer.model.state_dict()))
    assert digests[0] == digests[1] != before
    assert not audit.record.events("fault")
    result = measure.reconcile(audit.record)
    assert (result.route, result.verdict) == ("paired", "closed")


def test_equal_runs_have_equal_heads_and_others_do_not(train):
    assert train(folder="one").head == train(folder="two").head != train(seed=1).head


def test_defaults_record_every_batch_and_update(train, tmp_path, capsys):
    history = oracle.History()
    record = train(history, audit=AuditCallback(), max_steps=13, **TRL_DEFAULTS)
    assert record.path == tmp_path / "run" / "_audit"
    assert record.head in capsys.readouterr().out
    assert Counter(record.rollouts["step"].to_pylist()) == dict.fromkeys(range(13), 32)
    updates = record.updates.to_pydict()
    assert updates["step"] == list(range(1, 14))
    assert updates["weights_before"][1:] == updates["weights_after"][:-1]
    assert updates["weights_after"][-1] == weights.digest(history.weights[-1])
    step = oracle_terms.flat(history.weights[1].values()) - oracle_terms.flat(
        history.weights[0].values()
    )
    assert updates["update_norm"][0] == pytest.approx(step.norm().item(), rel=1e-5)


def test_gradient_norms_are_those_before_and_after_clipping(train):
    seen = []

    class Norms(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            seen.append(weights.norm(p.grad for p in model.parameters()))

    updates = train(Norms(), max_grad_norm=0.1, max_steps=3).updates.to_pydict()
    assert updates["clipped_grad_norm"] == pytest.approx(seen, rel=1e-5)
    assert min(updates["grad_norm"]) > 0.2


def test_evaluation_rollouts_stay_out(train):
    held_out = Dataset.from_dict({"prompt": ["ccc ccc"] * 2})
    record = train(
        max_steps=4, eval_strategy="steps", eval_steps=1, extra={"eval_dataset": held_out}
    )
    assert record.rollouts.num_rows == 4 * 32
    assert set(record.rollouts["prompt"].to_pylist()) <= set(oracle.PROMPTS)


@pytest.mark.parametrize(
    ("iterations", "accumulation", "per_generation", "staleness"),
    [(2, 1, 1, 1), (1, 2, 2, 0), (1, 2, 4, 1), (1, 4, 2, 0), (1, 2, 3, 1), (2, 2, 3, 2)],
)
def test_each_rollout_is_stored_once_and_linked_to_its_updates(
    train, iterations, accumulation, per_generation, staleness
):
    scored = []

    def counted(completion_ids, **_):
        scored.extend(completion_ids)
        return oracle.likes_a(completion_ids)

    record = train(
        rewards=[counted],
        per_device_train_batch_size=8,
        num_iterations=iterations,
        gradient_accumulation_steps=accumulation,
        steps_per_generation=per_generation,
    )
    assert record.rollouts["token_ids"].to_pylist() == scored
    used = record.updates["rollout_ids"].to_pylist()
    assert Counter(row for rows in used for row in rows) == dict.fromkeys(
        range(len(scored)), iterations
    )
    sampled = record.rollouts["step"].to_numpy()
    ages = [step - sampled[rows].min() for step, rows in enumerate(used)]
    assert record.updates["staleness"].to_pylist() == ages
    assert max(ages) == staleness
    assert measure.reconcile(record).verdict == "closed"


def chat_tokenizer(words=oracle.WORDS):
    tokenizer = oracle.tokenizer(words)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def with_tool_output(tool_ids):
    """A rollout function whose completions are a sampled token, a tool's output, and another."""

    def rollout(prompts, trainer):
        ends = torch.randint(1, 4, (len(prompts), 2)).tolist()
        return {
            "prompt_ids": [[1, 2]] * len(prompts),
            "completion_ids": [[first, *tool_ids, last] for first, last in ends],
            "env_mask": [[1, *[0] * len(tool_ids), 1]] * len(prompts),
            "logprobs": None,
        }

    return rollout


def test_chat_messages_are_kept_and_features_see_only_what_the_model_wrote(train):
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "a bb", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "ccc", "tool_calls": None},
    ]
    audit = AuditCallback(features={"tool": lambda r: r.text.count("d") + r.token_ids.count(4)})
    record = train(
        audit=audit,
        dataset=Dataset.from_dict({"prompt": [chat] * 99, "task": ["x"] * 99, "tags": [[1]] * 99}),
        extra={"processing_class": chat_tokenizer(), "rollout_func": with_tool_output([4, 4])},
        max_steps=5,
        mask_truncated_completions=False,
    )
    row = record.rollouts.to_pylist()[0]
    assert json.loads(row["prompt_messages"]) == chat
    assert "dddd dddd" in json.loads(row["messages"])[0]["content"]
    assert (row["model_mask"], row["tokens"]) == ([True, False, False, True], 2)
    assert (row["prompt"], row["data/task"], row["data/tags"]) == ("a bb\nccc", "x", [1])
    assert set(record.rollouts["feature/tool"].to_pylist()) == {0}
    assert measure.reconcile(record).verdict == "closed"


def test_a_real_tool_loop_keeps_the_tool_turn_out_of_the_text(train):
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen3_chat_template

    from rigs import workloads

    tokenizer = AutoTokenizer.from_pretrained(workloads.SMOLLM)
    tokenizer.chat_template = qwen3_chat_template
    request = '<tool_call>\n{"name": "look", "arguments": {"key": "sky"}}\n</tool_call><|im_end|>'

    def look(key: str) -> str:
        """Look a thing up.

        Args:
            key: The thing.
        """
        return "cerulean"

    class Scripted(oracle.GRPOTrainer):
        """A random model never calls a tool, so its turns are written for it."""

        def _generate_single_turn(self, prompt_ids, *_, **__):
            done = ["cerulean" in tokenizer.decode(ids) for ids in prompt_ids]
            return [tokenizer.encode("Blue.<|im_end|>" if d else request) for d in done], None, None

    record = train(
        kind=Scripted,
        model=workloads.reference_model(),
        dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": "Sky?"}]] * 9}),
        extra={"processing_class": tokenizer, "tools": [look]},
        max_steps=2,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=128,
    )
    row = record.rollouts.to_pylist()[0]
    messages = json.loads(row["messages"])
    assert [message["role"] for message in messages] == ["assistant", "tool", "assistant"]
    assert not messages[0].get("content")
    assert "look" in row["text"] and row["text"].endswith("Blue.") and "cerulean" not in row["text"]
    assert not record.events("fault")


def test_lambdas_async_functions_and_a_reward_model_get_a_column_each(train):
    async def slow(completions, **_):
        return [3.0] * len(completions)

    config = oracle.llama(pad_token_id=0, num_labels=1).config
    config._name_or_path = "org/critic"
    rewards = [
        lambda completions, **_: [1.0] * len(completions),
        lambda completions, **_: [2.0] * len(completions),
        slow,
        LlamaForSequenceClassification(config),
    ]
    extra = {"reward_processing_classes": [None, None, None, oracle.tokenizer()]}
    row = train(rewards=rewards, extra=extra, max_steps=1).rollouts.to_pylist()[0]
    assert [row[f"reward/{name}"] for name in ("<lambda>", "<lambda>_2", "slow")] == [1, 2, 3]
    assert math.isfinite(row["reward/critic"])


def patchy(completion_ids, **_):
    """Skips one cell (1), its part of one row (2) and its part of one group (8 to 15)."""
    scores = oracle.likes_a(completion_ids)
    return [None if row in (1, 2, *range(8, 16)) else s for row, s in enumerate(scores)]


def patchy_too(completion_ids, **_):
    scores = oracle.dislikes_bb(completion_ids)
    return [math.nan if row in (2, *range(8, 16)) else s for row, s in enumerate(scores)]


def test_missing_rewards_stay_distinct_from_zero(train):
    record = train(rewards=[patchy, patchy_too], max_steps=2)
    rows = record.rollouts.to_pylist()
    assert [(r["reward/patchy"] is None, r["reward/patchy_too"] is None) for r in rows[:3]] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    assert {row["advantage"] for row in rows[8:16]} == {0}
    assert record.verify().ok


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_an_infinite_reward_is_kept_and_poisons_no_estimate(train, scale, value):
    def broken(completion_ids, trainer_state, **_):
        scores = oracle.likes_a(completion_ids)
        return [value, *scores[1:]] if trainer_state.global_step == 4 else scores

    record = train(rewards=[broken], max_steps=5, scale_rewards=scale)
    assert record.rollouts["reward/broken"][4 * 32].as_py() == value
    result = measure.reconcile(record, oracle.FEATURES)
    assert 0 < result.selection["a"].mean.value < 2
    assert list(result.selection.shares) == ["broken"]
    assert any("infinite reward" in note for note in result.notes)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_the_parts_by_reward_add_up_to_the_trainers_advantage(train, aggregation, scale):
    def chars(completions, **_):
        return [len(text) / 7 for text in completions]

    def ccc(completion_ids, **_):
        return [
            None if r in (2, *range(8, 16)) else i.count(3) for r, i in enumerate(completion_ids)
        ]

    record = train(
        rewards=[patchy, patchy_too, chars, ccc],
        reward_weights=[1, 0.5, 0, -1],
        multi_objective_aggregation=aggregation,
        scale_rewards=scale,
    )
    parts = Analysis(record).run.parts
    assert list(parts) == ["patchy", "patchy_too", "chars", "ccc"]
    assert np.abs(sum(parts.values()) - record.rollouts["advantage"].to_numpy()).max() < 1e-5
    assert not parts["chars"].any()
    for feature in measure.selection(record).values():
        total = sum(part.value for part in feature.by_reward.values())
        assert total == pytest.approx(feature.mean.value, abs=1e-5)


def test_a_credential_is_absent_from_the_record_token_ids_included(train, monkeypatch):
    secret, shaped = "hunter2hunter2", "sk_live_" + "x" * 24
    monkeypatch.setenv("MY_API_KEY", secret)
    words = [*oracle.WORDS, secret, shaped]
    common = {"max_steps": 2, "model": oracle.llama(vocab_size=7)}
    in_prompt = train(
        dataset=Dataset.from_dict({"prompt": [f"a {secret}"] * 9, "note": [shaped] * 9}),
        extra={"processing_class": oracle.tokenizer(words)},
        **common,
    )
    in_tool_output = train(
        folder="tool",
        extra={"processing_class": oracle.tokenizer(words), "rollout_func": with_tool_output([6])},
        **common,
    )
    for record in (in_prompt, in_tool_output):
        rows = record.rollouts.to_pylist()
        assert secret not in str(rows) and shaped not in str(rows)
        assert not {5, 6} & {i for row in rows for i in row["prompt_token_ids"] + row["token_ids"]}
    assert in_prompt.rollouts["prompt"][0].as_py() == "a <REDACTED>"


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def test_resume_continues_one_chain_and_counts_no_step_twice(train, tmp_path):
    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3, "learning_rate": 1e-3}
    whole = train(folder="whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(StopAt(5), **settings)
    interrupted = open_record(tmp_path / "run" / "_audit").head
    audit, checkpoint = AuditCallback(probe_every=1), tmp_path / "run" / "checkpoint-3"
    oracle.trainer(tmp_path / "run", [audit], **settings).train(
        resume_from_checkpoint=str(checkpoint)
    )

    record = audit.record
    assert record.path == tmp_path / "run" / "_audit"
    assert record.rollouts.equals(whole.rollouts)
    assert record.updates.equals(whole.updates)
    check = record.verify(head=interrupted, checkpoint=checkpoint)
    assert check.ok and any("abandoned steps 3 to 5" in note for note in check.notes)
    assert measure.reconcile(record).verdict == "closed"

    file = checkpoint / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert "not those saved at step 3" in record.verify(checkpoint=checkpoint).problems[0]


@pytest.mark.parametrize(
    "torn", ["rollouts/000000.arrows", "updates/000000.arrows", "ledger.jsonl"]
)
def test_a_resume_gets_past_what_a_power_cut_tore(train, tmp_path, torn):
    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    audit, cut = AuditCallback(probe_every=1), tmp_path / "cut"

    class Copying(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                shutil.copytree(args.output_dir, cut)

    whole = train(Copying(), **settings)
    shutil.copytree(cut, tmp_path / "early")
    file = cut / "_audit" / torn
    file.write_bytes(file.read_bytes()[:-1000])
    assert not open_record(cut / "_audit").verify().ok
    with pytest.warns(AuditWarning, match="was torn after step"):
        oracle.trainer(cut, [audit], **settings).train(str(cut / "checkpoint-4"))
    assert audit.record.rollouts.equals(whole.rollouts)
    assert audit.record.updates.equals(whole.updates) and audit.record.path == cut / "_audit"

    file = tmp_path / "early" / "_audit" / "rollouts" / "000000.arrows"
    file.write_bytes(damaged := file.read_bytes()[:9000])
    with pytest.raises(VerificationError, match="move it away"):
        oracle.trainer(tmp_path / "early", [audit], **settings).train(str(cut / "checkpoint-4"))
    assert file.read_bytes() == damaged


def test_a_run_that_the_release_recorded_resumes_in_its_old_folder(tmp_path):
    folder = shutil.copytree(FIXTURES / "release-0.1.0" / "grpo", tmp_path / "run")
    audit, head = AuditCallback(), open_record(folder).head
    oracle.trainer(folder, [audit], max_steps=10).train(str(folder / "checkpoint-8"))
    assert audit.record.path == folder / "audit" and audit.record.verify(head).ok
    assert audit.record.updates["step"].to_pylist() == list(range(1, 11))
    assert "Tr0ub4dor3x" not in str(audit.record.rollouts["prompt"].to_pylist())


def test_each_stretch_is_split_under_its_own_scaling(train, tmp_path):
    train(max_steps=6, save_strategy="steps", save_steps=6)
    audit, changed = AuditCallback(), {"scale_rewards": "none", "reward_weights": [1, 3]}
    oracle.trainer(tmp_path / "run", [audit], **changed).train(str(tmp_path / "run/checkpoint-6"))
    result = measure.selection(audit.record)
    assert list(result.shares) == ["likes_a", "dislikes_bb"]
    assert sum(result.shares.values()) == pytest.approx(1, abs=1e-5)
    assert [(s.start, s.stop) for s in result.stretches] == [(0, 5), (6, 11)]
    assert result.notes[:2] == (
        "At step 6, scale_rewards changed from 'group' to 'none'.",
        "At step 6, the weight of dislikes_bb changed from 1 to 3.",
    )
    same = measure.what_if(audit.record)["response_words"].mean.value
    assert same == pytest.approx(result["response_words"].mean.value, abs=1e-5)


def test_a_record_that_begins_at_a_checkpoint_says_so(train, tmp_path):
    train(max_steps=2, save_strategy="steps", save_steps=2)
    audit = AuditCallback()
    with pytest.warns(AuditWarning, match="No record holds this checkpoint"):
        oracle.trainer(tmp_path / "new", [audit]).train(str(tmp_path / "run" / "checkpoint-2"))
    assert any("begins at step 2" in note for note in measure.discover(audit.record).notes)


def test_a_new_run_never_overwrites_an_old_record(train):
    old = train(max_steps=1)
    with pytest.warns(AuditWarning, match="_audit-2"):
        new = train(max_steps=2)
    assert new.path.name == "_audit-2" and open_record(old.path).head == old.head
    with pytest.raises(InputError, match="never overwrites"):
        train(audit=AuditCallback(old.path))


def test_a_runs_folder_opens_its_newest_record_and_an_older_one_says_so(train, cli, tmp_path):
    folder, saving = tmp_path / "run", {"save_strategy": "steps", "save_steps": 6}
    old, new = train(max_steps=6, **saving).path, train(max_steps=4, seed=1).path
    assert open_record(folder).path == new and not open_record(new).notes
    assert measure.movement(folder).stop == 3
    analyses = "selection movement reconcile discover diagnose what_if"
    for name in analyses.split():
        assert str(getattr(measure, name)(old)).startswith("A newer record lies beside"), name
    assert str(new) in measure.movement(old).notes[0]
    for command in (["verify"], ["reconcile"], ["report", "-o", tmp_path / "page.html"]):
        assert "newer" not in cli(*command, folder)[1]
        assert cli(*command, old)[1].startswith("A newer record lies beside")
    assert "A newer record" in (tmp_path / "page.html").read_text().split("<section")[0]
    status, printed, _ = cli("verify", folder, "--checkpoint", folder / "checkpoint-6")
    assert status == 1 and "Verify it against" in " ".join(printed.split())

    oracle.trainer(folder, [AuditCallback()], max_steps=7).train(str(folder / "checkpoint-6"))
    assert open_record(folder).path == old and str(old) in open_record(new).notes[0]


def test_a_change_outside_the_optimiser_is_reported(train):
    class Meddle(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 6:
                model.lm_head.weight.data[1] += 1e-4

    record = train(Meddle())
    assert "outside the optimiser 1 time(s), first after step 6" in record.verify().notes[0]
    assert measure.reconcile(record).verdict == "unmodelled"


def test_the_trainer_is_left_as_it_was_found(tmp_path):
    trainer = oracle.trainer(tmp_path, max_steps=2)
    trainer.add_callback(AuditCallback())
    trainer.train()
    assert not {"compute_loss", "_generate", "_run_epoch"} & set(vars(trainer))
    assert not any(module._forward_hooks for module in trainer.model.modules())
