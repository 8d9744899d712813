"""Train the oracle on two CPU processes under DeepSpeed's ZeRO."""

import gc
import os
import signal
from unittest import mock

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from deepspeed.ops import __compatible_ops__
from deepspeed.utils import safe_get_full_grad
from torch import distributed
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from reward_lens.probe import weights
from reward_lens.recorder.language import examiner
from reward_lens.tap.trl.deepspeed import gradients
from rigs import oracle, ranks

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
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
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


def train(folder, name, stage, audit=None, resume=None, offload=(), **changes):
    """Saves the `Truth` as `name`.pt."""
    config = {
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 16,  # so that only the norms stay whole
            **{f"offload_{what}": {"device": "cpu"} for what in offload},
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


def launch(work, folder):
    """Call `work(folder)` on each rank. They are forked, which spares each its imports."""
    oracle.llama().save_pretrained(folder / "model")
    gc.freeze()
    with (
        mock.patch.dict(__compatible_ops__, deepspeed_shm_comm=False),  # it would be compiled
        # Accelerate counts DeepSpeed's ranks only if they have accelerators.
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", MULTI_CPU)),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True),
        mock.patch.object(examiner, "MOST_FINDINGS", 0),  # to save time
    ):
        torch.multiprocessing.start_processes(_rank, (work, folder), 2, start_method="fork")


def _rank(rank, work, folder):
    signal.alarm(900)  # a rank that hangs must fail
    ranks.take_turns()
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    store = (folder / "store").as_uri()
    deepspeed.init_distributed("gloo", False, init_method=store, rank=rank, world_size=2)
    work(folder)
