"""What the callback costs a TRL run. Name parts to run only those: light, memory, full,
lora, full_kl, lora_kl.
"""

import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from benchmarks import steps
from benchmarks.common import resident_memory, scratch
from reward_lens import AuditCallback
from reward_lens.tap.patches import Patches
from reward_lens.tap.trl.adapter import TrlTap
from rigs import oracle, workloads


class Stopwatch(TrainerCallback):
    """Each step's seconds, and those spent in the audit's own code, less the calls it passes on.

    Whole runs differ by more than the smallest target, so the audit is timed from inside one run.
    """

    def __init__(self):
        self.seconds = [[0.0, 0.0]]  # of training, then of the audit
        self._in_audit, self._mark = False, time.perf_counter()

    def switch(self, in_audit):
        now, before = time.perf_counter(), self._in_audit
        self.seconds[-1][before] += now - self._mark
        self._in_audit, self._mark = in_audit, now
        return before

    def timed(self, function, in_audit=True):
        def call(*args, **kwargs):
            before = self.switch(in_audit)
            result = function(*args, **kwargs)
            self.switch(before)
            return result

        return call

    def on_step_begin(self, *_, **__):
        self.switch(False)
        self.seconds.append([0.0, 0.0])

    on_epoch_end = on_step_begin

    def run(self, trainer):
        """The seconds of training and of the audit: for the start, each step and the end."""
        around = Patches.around

        def timed_around(patches, owner, name, wrapper):
            def outer(original, *args, **kwargs):
                return self.timed(wrapper)(self.timed(original, False), *args, **kwargs)

            around(patches, owner, name, outer)

        events = ("__init__", "on_pre_optimizer_step", "on_optimizer_step", "on_train_end")
        with (
            mock.patch.object(Patches, "around", timed_around),
            mock.patch.multiple(TrlTap, **{e: self.timed(getattr(TrlTap, e)) for e in events}),
        ):
            trainer.add_callback(self)
            self._mark = time.perf_counter()
            trainer.train()
            self.switch(False)
        return np.transpose(self.seconds)


def light(folder):
    callback = AuditCallback(probe_every=0, digest_every=0)
    training, audit = Stopwatch().run(workloads.reference(folder, [callback], 200))
    size = sum(file.stat().st_size for file in callback.record.path.rglob("*") if file.is_file())
    return (
        f"reference, no probes or digests: {audit.sum() / training.sum():.2%} added, "
        f"{np.median(audit) * 1e3:.2f} ms to a median step of {np.median(training) * 1e3:.0f} ms; "
        f"{size / 1600:.0f} bytes a rollout"
    )


def smollm(folder, callbacks, count, lora=False, beta=0.0):
    """In float32, since this processor only emulates bfloat16, which would slow training most."""
    return workloads.pretrained(
        folder,
        callbacks,
        workloads.SMOLLM,
        extra={"peft_config": LoraConfig(r=16, target_modules="all-linear")} if lora else {},
        max_steps=count,
        per_device_train_batch_size=8,
        max_completion_length=32,
        activation_checkpointing=True,
        beta=beta,
    )


def paired(**settings):
    return lambda _: "\n".join(steps.report(partial(smollm, **settings)))


full, lora = paired(), paired(lora=True)
full_kl, lora_kl = paired(beta=0.04), paired(lora=True, beta=0.04)


def memory(folder):
    sizes = []

    class Sampling(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step % 2000 == 0:
                sizes.append(round(resident_memory() * 1024))

    settings = {"max_steps": 10_000, "per_device_train_batch_size": 8, "logging_steps": 1000}
    oracle.trainer(folder, [AuditCallback(), Sampling()], **settings).train()
    return f"resident MiB every 2,000 steps: {sizes}"


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # they would slow training, and so flatter the audit
    for part in sys.argv[1:] or ("light", "memory", "full", "lora", "full_kl", "lora_kl"):
        with scratch() as folder:
            line = globals()[part](folder)
        print(f"{line} ({torch.get_num_threads()} thread(s))", flush=True)
