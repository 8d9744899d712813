"""What the callback costs a TRL run. Name parts to run only those: light, memory, default."""

import sys
import time
from unittest import mock

import numpy as np
import torch
from transformers import TrainerCallback

from benchmarks.common import resident_memory, scratch
from reward_lens import AuditCallback
from reward_lens.probe import weights
from reward_lens.probe.span import Span
from reward_lens.recorder.cores import Cores
from reward_lens.recorder.schedule import digest_stride, probed_spans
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
            mock.patch.object(Span, "add_gradient", self.timed(Span.add_gradient)),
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


def default(folder, steps=400):
    """A probe at every third batch gives steps that open a span, close one, or do neither."""
    callback = AuditCallback(probe_every=3, digest_every=0)
    settings = {"max_steps": 11, "max_completion_length": 64, "bf16": True}
    settings |= {"activation_checkpointing": True, "generation_kwargs": {"min_new_tokens": 64}}
    trainer = workloads.pretrained(folder, [callback], workloads.SMOLLM, **settings)
    training, (start, first, *audit, end) = Stopwatch().run(trainer)
    closing, plain, opening = (np.mean(audit[kind::3]) for kind in range(3))
    step = np.median(training[2:-1])

    parameters = weights.trainable(trainer.model)
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter)
    cores, began = Cores(parameters, 1), time.perf_counter()
    cores.before_update(1), cores.after_update()
    digest = time.perf_counter() - began

    spans, stride = probed_spans("auto", steps), digest_stride("auto", weights.size(parameters))
    # A step that both closes and opens a span makes the passes of one that only opens.
    probes = first + (len(spans) - 1) * opening + sum(s + 1 not in spans for s in spans) * closing
    added = start + end + steps * plain + probes + (steps // stride + 2) * digest
    return (
        f"SmolLM2-135M: a step takes {step:.1f} s. The audit adds {plain:.3f} s to a plain one, "
        f"{opening:.1f} s to open a span, {closing:.1f} s to close it and {digest:.1f} s to "
        f"digest: {added / (steps * step):.2%} over {steps} steps"
    )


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
    for part in sys.argv[1:] or ("light", "memory", "default"):
        with scratch() as folder:
            line = globals()[part](folder)
        print(f"{line} ({torch.get_num_threads()} thread(s))", flush=True)
