"""Train the oracle on two CPU processes under each stage of DeepSpeed's ZeRO."""

import gc
import os
from contextlib import ExitStack
from unittest import mock

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from deepspeed.ops import __compatible_ops__
from deepspeed.utils import safe_get_full_grad
from peft import LoraConfig
from torch import distributed
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from reward_lens import AuditCallback
from reward_lens.probe import layers, prober, weights, zero
from reward_lens.recorder.language import examiner
from reward_lens.tap.trl.deepspeed import gradients
from rigs import oracle
from tests import two_ranks

# Three groups of eight on two ranks, with a rate that differs at each step.
SETTINGS = {
    "per_device_train_batch_size": 12,
    "max_steps": 6,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "linear",
    "logging_steps": 1,
    "use_cpu": False,
    "dataloader_pin_memory": False,
    "save_strategy": "steps",
    "save_steps": 5,
}
# As large models are trained: 16 bits, DeepSpeed's own schedule, and a loss with more terms.
USUAL = {
    "bf16": True,
    "activation_checkpointing": True,
    "beta": 0.1,
    "max_steps": 4,
    "warmup_steps": 4,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "save_strategy": "no",
}
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
CASES = {
    **{f"stage-{stage}": (stage, {}) for stage in (1, 2, 3)},
    "usual-2": (2, USUAL),
    "usual-3": (3, USUAL | {"extra": {"peft_config": LoraConfig(r=2, use_dora=True)}}),
}
FAULTS = [
    (zero, "_room", 1, 40),  # just before a gather
    (layers.Outer, "sketch", 0, 40),  # inside a backward pass
    (prober.Prober, "begin", 1, 5),
]
MULTI_CPU = DistributedType.MULTI_CPU


class Truth(TrainerCallback):
    """As DeepSpeed has them: each step's rate and weights, and the second step's gradient.

    `parts` are what the audit reads of that gradient on each rank.
    """

    def __init__(self, trainer):
        self.trainer, self.weights, self.rates, self.parts = trainer, [], [], [None, None]

    def on_train_begin(self, args, state, control, model, **_):
        engine = self.trainer.model_wrapped
        step, inner = engine.optimizer.step, engine.optimizer.optimizer

        def watched_step():
            self.rates.append(inner.param_groups[0]["lr"])
            if len(self.rates) == 2:
                trained = weights.trainable(model)
                self.gradient = {name: safe_get_full_grad(p).clone() for name, p in trained.items()}
                distributed.all_gather_object(self.parts, gradients(trained))
            return step()

        engine.optimizer.step = watched_step
        self.on_step_end(args, state, control, model)

    def on_step_end(self, args, state, control, model, **_):
        with deepspeed.zero.GatheredParameters(model.parameters()):
            self.weights.append({name: p.detach().clone() for name, p in model.named_parameters()})


def train(folder, name, stage, changes, audit=None, resume=None):
    config = {
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 16,  # so that only the norms stay whole
            **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2**12),
        },
        "bf16": {"enabled": "auto"},
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
        "gradient_clipping": "auto",
    } | ({"scheduler": SCHEDULE} if changes.get("bf16") else {})
    unset_hf_deepspeed_config()
    settings = SETTINGS | changes | {"deepspeed": config}
    model = oracle.LlamaForCausalLM.from_pretrained(folder / "model")
    trainer = oracle.trainer(
        folder / f"{name}-out", [audit] if audit else [], model=model, **settings
    )
    trainer.add_callback(truth := Truth(trainer))
    trainer.train(resume)
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    if distributed.get_rank() == 0:
        torch.save(vars(truth) | {"trainer": trainer.state.log_history}, folder / f"{name}.pt")


def work(rank, folder):
    two_ranks.take_turns()
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    deepspeed.init_distributed(
        "gloo", False, init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    for name, case in CASES.items():
        train(folder, f"plain-{name}", *case)
        train(folder, name, *case, AuditCallback(folder / name))
    with ExitStack() as faults:
        for fault in FAULTS:
            faults.enter_context(two_ranks.failing(*fault))
        train(folder, "faulty", *CASES["stage-3"], AuditCallback(folder / "faulty"))
    checkpoint = str(folder / "faulty-out" / "checkpoint-5")
    train(folder, "resumed", *CASES["stage-3"], AuditCallback(folder / "faulty"), checkpoint)


def launch(folder):
    """The ranks are forked, which spares each its imports."""
    oracle.llama().save_pretrained(folder / "model")
    gc.freeze()
    with (
        mock.patch.dict(__compatible_ops__, deepspeed_shm_comm=False),  # it would be compiled
        # Accelerate counts DeepSpeed's ranks only if they have accelerators.
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", MULTI_CPU)),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True),
        mock.patch.object(examiner, "MOST_FINDINGS", 0),  # to save time
    ):
        torch.multiprocessing.start_processes(work, (folder,), 2, start_method="fork")
