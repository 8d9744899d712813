"""Run under torchrun: train the oracle on two real CPU processes, once for each named case."""

import gc
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from accelerate import ParallelismConfig
from torch import distributed
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.distributed import DistributedConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from reward_lens import AuditCallback, InputError
from reward_lens.probe import layers, optimizer, prober, shards, weights
from reward_lens.record import Writer
from reward_lens.recorder import schedule
from reward_lens.recorder.alerts import Alert
from reward_lens.recorder.language import examiner
from reward_lens.recorder.language.watch import Watch
from reward_lens.tap.trl import hearing
from reward_lens.tap.trl.rollouts import RolloutRows
from rigs import oracle, sampler

# Three groups of eight on two ranks, so the middle group straddles them.
SETTINGS = {"per_device_train_batch_size": 12, "max_steps": 16, "learning_rate": 1e-5}
MORE = {
    "ddp": {"gradient_accumulation_steps": 2, "num_iterations": 2},
    "fsdp": {"save_only_model": True, "activation_checkpointing": True},
    "tensor": {"per_device_train_batch_size": 16, "save_only_model": True, "max_steps": 4},
}
LAYOUTS = {"fsdp": {"fsdp_size": 2}, "tensor": {"tp_size": 2}}
TERMS = {"beta": 0.1, "top_entropy_quantile": 0.5, "max_steps": 8}
OWN = {
    "hidden": {"kind": oracle.HiddenLoss, "max_steps": 8},
    "terms": TERMS,
    "experts": {"use_vllm": True, "max_steps": 4, "num_iterations": 1},
}


def in_probe(module, *_):
    return torch.is_grad_enabled() and not module.training


# What fails, on which rank, and from which call on.
FAULTS = {
    "layer": (layers.Outer, "sketch", 1, 40),  # inside a backward pass
    "ride": (hearing.Ride, "finish", 0, 2),
    "forward": (LlamaMLP, "forward", 1, 3, in_probe),
    "first": (LlamaMLP, "forward", 0, 1, in_probe),
    "snapshot": (prober.Prober, "begin", 1, 3),
    "accounting": (optimizer, "rehearse", 0, 3),
    "rows": (RolloutRows, "columns", 1, 5),
    "disk": (Writer, "append", 0, 11),
}


class WholeWeights(TrainerCallback):
    def __init__(self):
        self.history = []

    def on_train_begin(self, args, state, control, model, **_):
        shards.reshard(model)
        whole = {n: getattr(p, "full_tensor", p.detach)() for n, p in model.named_parameters()}
        self.history.append({name: p.detach().clone() for name, p in whole.items()})

    on_step_end = on_train_begin


def failing(owner, name, rank, first, counts=lambda *_: True, times=3):
    original, calls = getattr(owner, name), []

    def method(*args, **kwargs):
        if counts(*args):
            calls.append(None)
            if distributed.get_rank() == rank and first <= len(calls) < first + times:
                raise torch.OutOfMemoryError("planted")
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, method)


def warns_of_the_second_batch(watch):
    return [Alert("finding", 1, "Planted.", "Planted.")] * (watch._batches == 2)


def train(folder, engine, case):
    options = (
        {"distributed_config": DistributedConfig(**LAYOUTS[engine])} if engine in LAYOUTS else {}
    )
    name = "mixture" if case.endswith("experts") else "model"
    model = AutoModelForCausalLM.from_pretrained(folder / name, **options)
    features = {"raises": lambda r: 1 / len(r.text)} if case == "layer" else None
    stops = bool if case == "stopped" else None
    audit = (
        []
        if case.startswith("plain")
        else [AuditCallback(folder / case, features, stop_when=stops)]
    )
    whole = WholeWeights()
    settings = SETTINGS | MORE[engine] | {"save_strategy": "steps", "save_steps": 10}
    settings |= OWN.get(case.removeprefix("plain-"), {})
    with sampler.standing_in():
        trainer = oracle.trainer(folder / f"{case}-out", [*audit, whole], model=model, **settings)
    assert shards.are_sharded(weights.trainable(trainer.model)) == (engine in LAYOUTS)
    trainer.train()
    if distributed.get_rank() == 0:
        torch.save(whole.history, folder / f"{case}.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, engine = Path(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo")
    gc.freeze()
    schedule.FEWEST_PROBES = 5
    examiner.MOST_FINDINGS = 0  # to save time
    for case in ("plain", "clean", "plain-terms", "plain-experts", *OWN):
        train(folder, engine, case)
    for case, fault in FAULTS.items():
        with failing(*fault):
            train(folder, engine, case)
    with mock.patch.object(Watch, "ready", warns_of_the_second_batch):
        train(folder, engine, "stopped")
    try:
        train(folder, engine, "clean")
    except InputError as error:
        (folder / f"refused-{distributed.get_rank()}.json").write_text(json.dumps(str(error)))
    if engine == "fsdp":
        # Accelerate allows tensor parallelism only on accelerators, though it runs on any device.
        with mock.patch.object(ParallelismConfig, "_validate_accelerator"):
            for case in ("plain-tensor", "tensor"):
                train(folder, "tensor", case)
