"""The callback on a CUDA device. Name parts to run only those: identical, control, full, lora,
memory.

Models have real shapes and random weights, so that nothing is downloaded.
"""

import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest import mock

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen2Config
from trl import RLOOTrainer

from benchmarks import steps
from benchmarks.common import peak_memory, scratch
from reward_lens import AuditCallback, measure
from reward_lens.probe import weights
from reward_lens.recorder.schedule import Plan
from reward_lens.tap.trl import probing
from rigs import oracle

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
SHAPES = {
    "tiny": (512, 128, 256, 2, 4, 2),
    "0.5B": (151936, 896, 4864, 24, 14, 2),
    "7B": (152064, 3584, 18944, 28, 28, 4),
}


def qwen(size, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    shape = dict(zip([*FIELDS.split(), "num_key_value_heads"], SHAPES[size], strict=True))
    config = Qwen2Config(**shape, eos_token_id=0, tie_word_embeddings=size == "0.5B", **changes)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def even(completion_ids, **_):
    return [sum(i % 2 == 0 for i in ids) / len(ids) for ids in completion_ids]


def trainer(folder, callbacks, model, lora=False, **settings):
    words = ["<eos>", *(f"w{i}" for i in range(1, model.config.vocab_size))]
    extra = {"processing_class": oracle.tokenizer(words)} | settings.pop("extra", {})
    if lora:
        extra["peft_config"] = LoraConfig(r=16, target_modules="all-linear")
    texts = [" ".join(words[i : i + 32 - i % 4]) for i in range(1, 400)]
    prompts = Dataset.from_dict({"prompt": texts})
    settings = {"use_cpu": False, "bf16": True, "activation_checkpointing": True} | settings
    return oracle.trainer(
        folder, callbacks, model=model, rewards=[even], dataset=prompts, extra=extra, **settings
    )


def nf4(folder):
    qwen("tiny").save_pretrained(folder / "float")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    return AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=config)


def apart(job, cases, workers=1):
    """Each case gets a process: Liger patches classes for good, and peak memory never falls."""

    def alone(case):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(job, case).result()

    with ThreadPoolExecutor(workers) as threads:
        yield from threads.map(alone, cases)


def coverage(record):
    return f"{record.probes.num_rows} probes, faults {record.events('fault')}, notes {record.notes}"


CASES = {
    "fp32": lambda _: {"bf16": False},
    "bf16 autocast": lambda _: {},
    "bf16 weights": lambda _: {"model": qwen("tiny", torch.bfloat16)},
    "dropout, KL": lambda _: {"model": qwen("tiny", attention_dropout=0.1), "beta": 0.1},
    "LoRA, KL": lambda _: {"lora": True, "beta": 0.1},
    "top-k, entropy, reuse": lambda _: {"top_k": 20, "entropy_coef": 0.01, "num_iterations": 2},
    "fp16, KL": lambda _: {"bf16": False, "fp16": True, "beta": 0.1},
    "8-bit AdamW": lambda _: {"optim": "paged_adamw_8bit"},
    "RLOO, KL": lambda _: {"kind": RLOOTrainer, "beta": 0.1},
}
KINDS = {
    "nf4": lambda folder: {"model": nf4(folder), "lora": True},
    "Liger": lambda _: {"use_liger_kernel": True},
}
CASES |= {
    f"{kind}, beta {beta}, checkpointing {on}": lambda folder, k=kind, b=beta, c=on: (
        KINDS[k](folder) | {"beta": b, "activation_checkpointing": c}
    )
    for kind, beta, on in itertools.product(KINDS, (0.0, 0.1), (False, True))
}


def compare(name):
    """Two plain runs show whether the device repeats itself at all."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    audit, digests = AuditCallback(digest_every=1), []
    with scratch() as folder:
        for run, callbacks in enumerate(([], [], [audit])):
            settings = {"model": qwen("tiny"), "max_steps": 24, "learning_rate": 1e-4}
            built = trainer(folder / str(run), callbacks, **settings | CASES[name](folder))
            before = weights.digest(dict(built.model.named_parameters()))
            built.train()
            digests.append(weights.digest(dict(built.model.named_parameters())))
        return (
            f"{name}: moved {before != digests[2]}, plain runs equal {digests[0] == digests[1]}, "
            f"audited equal {digests[0] == digests[2]}, "
            f"{measure.reconcile(audit.record).verdict}, {coverage(audit.record)}"
        )


def identical():
    return apart(compare, CASES, workers=os.cpu_count())


def control():
    from stable_baselines3 import A2C, DQN, PPO, SAC

    for kind in (PPO, A2C, DQN, SAC):
        env = "Pendulum-v1" if kind is SAC else "CartPole-v1"
        options = {"n_steps": 128} if kind is PPO else {}
        with scratch() as folder:
            audit, digests = AuditCallback(folder / "audit", probe_every=1), []
            for callback in (None, audit):
                model = kind("MlpPolicy", env, seed=0, device="cuda", **options)
                digests.append(weights.digest(model.learn(400, callback).policy.state_dict()))
            line = f"{kind.__name__}: equal {digests[0] == digests[1]}, {coverage(audit.record)}"
        yield line


def sized(size, lora, folder, callbacks, count):
    model = qwen(size, torch.bfloat16 if lora else torch.float32)
    shape = {"max_steps": count, "per_device_train_batch_size": 16, "max_completion_length": 128}
    return trainer(folder, callbacks, model, lora, **shape)


def full():
    return ["0.5B, full", *steps.report(partial(sized, "0.5B", False), on_gpu=True)]


def lora():
    return ["7B, LoRA", *steps.report(partial(sized, "7B", True), on_gpu=True)]


def some_long(prompts, trainer):
    """Random tokens stand in for generation. One rollout in eight is long, to save time."""
    rng = np.random.default_rng(trainer.state.global_step)
    lengths = [64 if row % 8 else 4096 for row in range(len(prompts))]
    return {
        "prompt_ids": trainer.processing_class(prompts)["input_ids"],
        "completion_ids": [rng.integers(1, 150_000, length).tolist() for length in lengths],
        "logprobs": [[0.0] * length for length in lengths],
    }


def peaks(case):
    """Two rides, a budget between them, and every silent rollout in a pass of its own."""
    lora, audited = case
    audit, plan = AuditCallback(), Plan(4, range(3), {1})
    shape = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 32}
    shape |= {"max_steps": 4, "max_completion_length": 4096, "extra": {"rollout_func": some_long}}
    with scratch() as folder, mock.patch.object(probing, "plan_probes", return_value=plan):
        trainer(folder, [audit] * audited, qwen("7B", torch.bfloat16), lora, **shape).train()
        on_device = torch.cuda.max_memory_allocated() / 2**30
        return (
            f"7B, LoRA {lora}, audited {audited}: {on_device:.2f} GiB on the device and "
            f"{peak_memory():.2f} on the host; {audited and coverage(audit.record)}"
        )


def memory():
    return apart(peaks, itertools.product((True, False), (False, True)))


if __name__ == "__main__":
    os.environ["USE_HUB_KERNELS"] = "0"  # or from_pretrained downloads kernels
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for part in sys.argv[1:] or ("control", "full", "lora", "identical", "memory"):
        for line in globals()[part]():
            print(line, flush=True)
