"""The callback on a CUDA device. Name parts to run only those: identical, control, full, lora.

Models have real shapes and random weights, so that nothing is downloaded.
"""

import gc
import itertools
import os
import sys
import time
import warnings

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen2Config, TrainerCallback

from benchmarks.common import resident_memory, scratch
from reward_lens import AuditCallback, measure
from reward_lens.probe import weights
from reward_lens.recorder.schedule import probed_spans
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
    extra = {"processing_class": oracle.tokenizer(words)}
    if lora:
        extra["peft_config"] = LoraConfig(r=16, target_modules="all-linear")
    prompts = Dataset.from_dict({"prompt": [" ".join(words[i : i + 32]) for i in range(1, 400)]})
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


def identical(folder):
    """Two plain runs show whether the device repeats itself at all."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)
    cases = {
        "fp32": lambda: {"bf16": False},
        "bf16 autocast": dict,
        "bf16 weights": lambda: {"model": qwen("tiny", torch.bfloat16)},
        "dropout, KL": lambda: {"model": qwen("tiny", attention_dropout=0.1), "beta": 0.1},
        "LoRA, KL": lambda: {"lora": True, "beta": 0.1},
        "top-k, entropy, reuse": lambda: {"top_k": 20, "entropy_coef": 0.01, "num_iterations": 2},
        "fp16, KL": lambda: {"bf16": False, "fp16": True, "beta": 0.1},
    }
    # Liger patches the model's classes for good, so it comes last.
    kinds = {"nf4": lambda: {"model": nf4(folder), "lora": True}}
    kinds["Liger"] = lambda: {"use_liger_kernel": True}
    for kind, beta, on in itertools.product(kinds, (0.0, 0.1), (False, True)):
        cases[f"{kind}, beta {beta}, checkpointing {on}"] = lambda k=kind, b=beta, c=on: (
            kinds[k]() | {"beta": b, "activation_checkpointing": c}
        )
    for name, case in cases.items():
        audit, digests = AuditCallback(probe_every=1), []
        for run, callbacks in enumerate(([], [], [audit])):
            settings = {"model": qwen("tiny"), "max_steps": 8, "learning_rate": 1e-4} | case()
            built = trainer(folder / f"{name} {run}", callbacks, **settings)
            built.train()
            digests.append(weights.digest(dict(built.model.named_parameters())))
        yield (
            f"{name}: plain runs equal {digests[0] == digests[1]}, audited equal "
            f"{digests[0] == digests[2]}, {measure.reconcile(audit.record).verdict}, "
            f"notes {audit.record.notes}"
        )
    torch.use_deterministic_algorithms(False)


def control(folder):
    from stable_baselines3 import DQN, PPO, SAC

    for kind, env in ((PPO, "CartPole-v1"), (DQN, "CartPole-v1"), (SAC, "Pendulum-v1")):
        audit, digests = AuditCallback(folder / kind.__name__, probe_every=1), []
        for callback in (None, audit):
            options = {"n_steps": 128} if kind is PPO else {}
            model = kind("MlpPolicy", env, seed=0, device="cuda", **options).learn(400, callback)
            digests.append(weights.digest(model.policy.state_dict()))
        yield f"{kind.__name__}: equal {digests[0] == digests[1]}, notes {audit.record.notes}"


class Steps(TrainerCallback):
    def __init__(self):
        self.marks, self.host = [], 0

    def on_step_end(self, *_, **__):
        torch.cuda.synchronize()
        self.marks.append(time.perf_counter())
        print(".", end="", file=sys.__stderr__, flush=True)
        self.host = max(self.host, resident_memory())


def cost(folder, size, steps=400, **settings):
    """Steps 4, 5 and 6 open a span, close it and do neither. They are scaled to a default run."""
    results = []
    for audit in ([], [AuditCallback(probe_every=3)]):
        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        clock, model = Steps(), qwen(size, torch.bfloat16 if size == "7B" else torch.float32)
        shape = {"max_steps": 7, "per_device_train_batch_size": 16, "max_completion_length": 128}
        trainer(folder / str(len(audit)), [*audit, clock], model, **shape | settings).train()
        seconds = [after - before for before, after in itertools.pairwise(clock.marks[2:6])]
        results.append((seconds, torch.cuda.max_memory_allocated() / 2**30, clock.host))
        del model
    (plain, device, host), (audited, device_with, host_with) = results
    step, spans = sum(plain) / 3, probed_spans("auto", steps)
    opening, closing, neither = (seconds - step for seconds in audited)
    added = len(spans) * opening + sum(span + 1 not in spans for span in spans) * closing
    yield (
        f"{size} {settings}: a step takes {step:.1f} s. Opening a span adds {opening:.1f} s, "
        f"closing it {closing:.1f} s, another step {neither:.2f} s. Probes add "
        f"{added / (steps * step):.1%} to {steps} steps. Device GiB {device:.1f} to "
        f"{device_with:.1f}, host GiB {host:.1f} to {host_with:.1f}, notes {audit[0].record.notes}"
    )


def full(folder):
    return cost(folder, "0.5B")


def lora(folder):
    return cost(folder, "7B", lora=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for part in sys.argv[1:] or ("control", "full", "lora", "identical"):
        with scratch() as folder:
            for line in globals()[part](folder):
                print(line, file=sys.__stdout__, flush=True)
