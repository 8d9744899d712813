"""The memory of probes at 7B, scaled: the real passes run on tensors that have only shapes."""

import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen2Config
from trl.trainer.utils import add_fused_lm_head

from reward_lens.probe import weights
from reward_lens.probe.head import Fused
from reward_lens.probe.language import Completion, Scorer
from reward_lens.probe.optimizer import Step
from reward_lens.probe.scores import Tally
from reward_lens.probe.sheet import Sheet
from reward_lens.probe.sketch import Sketch, sketch_size
from reward_lens.probe.span import Span

QWEN_7B = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
ROLLOUTS, PROMPT, TOKENS = 64, 128, 4096
autocast = partial(torch.autocast, "cpu", torch.bfloat16)


class Meter(TorchDispatchMode):
    """The bytes in all live tensors that were made under it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self._seen = Counter(), 0, weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self.live.update(bytes=storage.nbytes())
                weakref.finalize(storage, self.live.subtract, bytes=storage.nbytes())
        self.peak = max(self.peak, self.live["bytes"])
        return result

    def take(self):
        peak, self.peak = self.peak, 0
        return peak / 2**30


def added_gib(lora, micro_batch):
    """What each kind of probing adds to the peak of a micro-batch's passes."""
    with FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
        model = AutoModelForCausalLM.from_config(Qwen2Config(**QWEN_7B)).train()
        add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        model.activation_checkpointing_enable()
        if lora:
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        parameters = weights.trainable(model)
        for parameter in parameters.values():  # as in all but an update's first micro-batch
            parameter.grad = torch.zeros_like(parameter)
        ids = torch.ones(micro_batch, PROMPT + TOKENS, dtype=torch.long)

        def forward():
            with autocast():
                return model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs[:, -TOKENS:]

        meter.take()
        forward().sum().backward()
        plain, peaks = meter.take(), {}

        scorer = Scorer(model, parameters, autocast, torch.bfloat16)
        size = sketch_size(sum(p.numel() for p in model.parameters()), ROLLOUTS)
        sketches = last, _ = [Sketch(parameters, size, seed) for seed in range(2)]
        span = Span(last, torch.arange(ROLLOUTS), last.zeros(ROLLOUTS), has_budget=False)
        span._rates, span._weights = [1.0], [torch.ones(ROLLOUTS)]
        span._preconditioners = [Step(*last.zeros(3)).preconditioner]
        sheet = Sheet(ROLLOUTS, sketches)

        def heard(backward):
            with scorer.listener.following(tally := Tally(micro_batch, sketches)):
                logs = forward()
            backward(logs)
            scorer.head.add_fused(tally, Fused(ids[:, -TOKENS:], logs, torch.ones_like(logs)), 1.0)

        scorer.listener.attach()
        heard(lambda logs: logs.sum().backward())
        peaks["listening"] = meter.take()
        with scorer.passing():
            heard(lambda logs: scorer.listener.backward([logs], [torch.ones_like(logs)]))
        peaks["a replay"] = meter.take()
        sampler = SimpleNamespace(logits=lambda raw, *_, **__: raw / 1.0)
        scorer.score([Completion([1] * PROMPT, [1] * TOKENS, None)], sampler, sketches)
        peaks["a silent rollout"] = meter.take()
        span.project(sheet.matrices[last], last.zeros())
        peaks["the kernel"] = meter.take()
    return plain, {name: round(peak - plain, 2) for name, peak in peaks.items()}


if __name__ == "__main__":
    for lora, micro_batch in ((False, 1), (False, 8), (True, 1), (True, 8)):
        plain, added = added_gib(lora, micro_batch)
        print(f"LoRA {lora}, {micro_batch} at a time: {plain:.1f} GiB, and {added}", flush=True)
