"""A stand-in for vLLM, so that TRL's own code for it runs on a CPU. Token 0 ends a completion."""

import contextlib
import copy
from functools import partial
from unittest import mock

import torch
from transformers import AutoModelForCausalLM
from trl.trainer import grpo_trainer


class Sampler:
    """Samples from a twin of the model. `skew` is a planted mismatch, added to token 1's logit."""

    def __init__(
        self, skew, model, temperature, top_k, max_completion_length, return_sampling_mask, **_
    ):
        self.model, self.twin = model, AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
        self.twin.eval()
        self.skew, self.temperature, self.top_k = skew, temperature, top_k
        self.length, self.return_sampling_mask = max_completion_length, return_sampling_mask

    def sync_weights(self):
        state = self.model.state_dict().items()
        self.twin.load_state_dict({n: getattr(t, "full_tensor", t.detach)() for n, t in state})

    def sleep(self):
        pass

    @torch.no_grad()
    def generate(self, prompts, images, num_generations, profiler=None):
        width, steps = max(map(len, prompts)), []
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        for _ in range(self.length):
            steps.append(self._next(ids))
            ids = torch.cat([ids, torch.multinomial(steps[-1].exp(), 1)], 1)
        rows = [row[: row.index(0) + 1] if 0 in row else row for row in ids[:, width:].tolist()]
        logps, kept = [], []
        for row, table in zip(rows, torch.stack(steps, 1).tolist(), strict=True):
            logps.append([[table[t][token]] for t, token in enumerate(row)])
            kept.append([[v for v, p in enumerate(at) if p > -1e9] for at in table[: len(row)]])
        return prompts, rows, logps, None, kept if self.return_sampling_mask else None

    def _next(self, ids):
        mask = (ids >= 0).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = self.twin(ids.clamp(min=0), mask, positions).logits[:, -1] / self.temperature
        logits[:, 1] += self.skew
        if self.top_k:
            logits[logits < logits.topk(self.top_k).values[:, -1:]] = -torch.inf
        return logits.log_softmax(-1)


@contextlib.contextmanager
def standing_in(skew=0.0):
    """Build a trainer inside this block, with `use_vllm=True`."""
    with (
        mock.patch.object(grpo_trainer, "VLLMGeneration", partial(Sampler, skew)),
        mock.patch.object(grpo_trainer, "is_vllm_available", lambda *_, **__: True),
    ):
        yield
