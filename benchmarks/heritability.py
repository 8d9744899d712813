"""Rung 2: against exact values, on noise, its memory, and its speed against dense scores."""

import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks.common import over_seeds, peak_memory, scratch
from reward_lens import AuditCallback, measure
from reward_lens.measure.efficiency.metric import metric_g
from rigs import oracle_terms, workloads

NOISE = {"noise": lambda r: zlib.crc32(r.text.encode() + r.prompt.encode()) / 2**32}


class Frozen(TrainerCallback):
    """Keeps the weights where they are, so that every rollout comes from one policy."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.zero_grad()


def few_parameters(folder, seed):
    estimated, exact = oracle_terms.heritabilities(folder, seed)
    return max(abs(estimated[name].value - exact[name]) for name in exact)


def sampled(folder, name, **settings):
    audit = AuditCallback(probe_every=0, digest_every=0)
    trainer = workloads.pretrained(
        folder, [Frozen(), audit], name, max_steps=12, disable_dropout=True, **settings
    )
    trainer.train()
    return audit.record, trainer.model


def noise(folder, seed):
    record, model = sampled(folder, workloads.DISTILGPT2, seed=seed)
    result = metric_g(record, NOISE, rung=2, model=model)
    return f"{result}\nplug-in h² of noise: {result.plug_in_noise:.2f}"


def memory(folder, seed):
    record, _ = sampled(folder, workloads.SMOLLM, max_completion_length=64, bf16=True)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(peak_of_rung_2, record.path).result()


def peak_of_rung_2(path):
    model = AutoModelForCausalLM.from_pretrained(workloads.SMOLLM, dtype=torch.float32)
    start = time.perf_counter()
    metric_g(path, rung=2, model=model)
    used = peak_memory() - sum(p.numel() * 4 for p in model.parameters()) / 2**30
    return f"the whole process less the model: {used:.2f} GiB, {time.perf_counter() - start:.0f} s"


def dense_gram(model, record):
    rows = record.rollouts.to_pylist()
    scores = torch.empty(len(rows), sum(p.numel() for p in model.parameters()))
    for score, row in zip(scores, rows, strict=True):
        ids, length = torch.tensor(row["prompt_token_ids"] + row["token_ids"]), row["tokens"]
        logits = model(ids[None, :-1], logits_to_keep=length).logits[0]
        total = logits.log_softmax(-1).gather(1, ids[-length:, None]).sum()
        torch.cat([g.flatten() for g in torch.autograd.grad(total, model.parameters())], out=score)
    grouped = scores.view(-1, 4, scores.shape[1])
    grouped -= grouped.mean(1, keepdim=True)
    return scores @ scores.T


def speed():
    with scratch() as folder:
        audit = AuditCallback(probe_every=0)
        trainer = workloads.reference(folder, [Frozen(), audit], 24)
        trainer.train()
        times = []
        for _ in range(3):
            start = time.perf_counter()
            measure.efficiency.metric_g(audit.record, rung=2, model=trainer.model)
            middle = time.perf_counter()
            dense_gram(trainer.model, audit.record)
            times.append((middle - start, time.perf_counter() - middle))
    ours, dense = np.median(times, axis=0)
    return f"rung 2 {ours:.2f} s, dense {dense:.2f} s: {dense / ours:.1f} times faster"


if __name__ == "__main__":
    print(speed(), flush=True)
    print("largest error of h² in each seed:", np.round(over_seeds(few_parameters, 10), 3))
    print(*over_seeds(noise, 2), sep="\n", flush=True)
    print(*over_seeds(memory, 1))
