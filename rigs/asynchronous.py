"""TRL's `AsyncGRPOTrainer` on a CPU, with stand-ins for the vLLM server and for FlashAttention."""

import asyncio
import itertools
import math
import multiprocessing
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from datasets import Dataset
from torch.nn import functional
from transformers import PrinterCallback
from trl.trainer import async_grpo_trainer as trl
from trl.trainer.async_grpo_config import AsyncGRPOConfig

from rigs import oracle, trainers

GROUP = 4


def turn(prompt_ids, ids):
    """With every token as likely as any other."""
    every = np.tile(np.arange(len(oracle.WORDS)), (len(ids), 1))
    logs = np.full(every.shape, -math.log(len(oracle.WORDS)), np.float32)
    return trl.TurnRecord(
        prompt_ids, ids, logs[:, 0].tolist(), output_sampler_ids=every, output_sampler_logprobs=logs
    )


class Loop(trl.AsyncRolloutLoop):
    """Asks no server. It draws tokens evenly, so the weights do not depend on any timing."""

    async def setup(self):
        self.rng = random.Random(0)

    async def generate_one_turn(self, prompt_ids):
        await asyncio.sleep(0)
        ids = self.rng.choices(range(len(oracle.WORDS)), k=oracle.LENGTH)
        ids = ids[: ids.index(0) + 1] if 0 in ids else ids
        return turn(prompt_ids, ids)

    async def _init_kv_cap(self, **_):
        pass

    _control_loop = _init_kv_cap


class Trainer(trl.AsyncGRPOTrainer):
    loop_cls = Loop


def likes_a(completion_ids, is_hard, **_):
    """Every group of a hard prompt is tied."""
    return [
        0.0 if hard else ids.count(1) for ids, hard in zip(completion_ids, is_hard, strict=True)
    ]


def patchy(completion_ids, is_hard, **_):
    pairs = zip(completion_ids, is_hard, strict=True)
    return [None if hard or ids[0] == 3 else -0.5 * ids.count(2) for ids, hard in pairs]


def _attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    chains = []
    for asks, holds in zip(*map(itertools.pairwise, (cu_seqlens_q, cu_seqlens_k)), strict=True):
        q, k, v = query[slice(*asks)], key[slice(*holds)], value[slice(*holds)]
        seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads = (each.transpose(0, 1) for each in (q, k, v))
        chains.append(functional.scaled_dot_product_attention(*heads, seen, scale=softmax_scale))
    return torch.cat(chains, 1).transpose(0, 1)


def standing_in():
    """Build and train inside this block."""
    return mock.patch.multiple(
        trl,
        AsyncVLLMClient=mock.Mock(),
        WeightTransferClient=mock.Mock(),
        get_peak_flops_per_device=lambda *_: None,
        _flash_attn=lambda _: SimpleNamespace(flash_attn_varlen_func=_attention),
    )


def trainer(folder, callbacks=(), **changes):
    tokenizer = oracle.tokenizer()
    tokenizer.chat_template = trainers.CHAT
    rows = [
        {"prompt": [{"role": "user", "content": prompt}], "is_hard": prompt == "a"}
        for prompt in oracle.PROMPTS
    ]
    settings = {
        "max_steps": 12,
        "learning_rate": 1e-3,
        "num_generations": GROUP,
        "max_completion_length": oracle.LENGTH,
        "token_budget": 40,
        "max_concurrent_rollouts": 1,
        "max_staleness": 12,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes
    built = Trainer(
        oracle.llama(),
        [likes_a, patchy],
        AsyncGRPOConfig(str(folder), **settings),
        Dataset.from_list(rows * 100),
        tokenizer,
        list(callbacks),
    )
    built.remove_callback(PrinterCallback)
    # Its arguments are pickled as for TRL's "spawn", but all runs share one import of torch.
    built.rollout_worker._mp_ctx = multiprocessing.get_context("forkserver")
    multiprocessing.set_forkserver_preload([__name__])
    return built
