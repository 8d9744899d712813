"""On distilgpt2: how soon drift is seen, bf16 against fp32 scores, and Lande's slope."""

from functools import partial

import numpy as np
import torch

from benchmarks.common import over_seeds
from reward_lens import AuditCallback, measure
from reward_lens.measure import Analysis
from reward_lens.measure.movement.paired import PairedSpans
from reward_lens.probe import language, weights
from reward_lens.probe.scores import score
from rigs import workloads


def drift(folder, seed):
    """TRL's defaults, so bf16 and a learning rate of 1e-6. Odd seeds keep the model's dropout."""
    audit = AuditCallback(probe_every=1)
    trainer = workloads.pretrained(
        folder, [audit], max_steps=41, bf16=True, seed=seed, disable_dropout=seed % 2 == 0
    )
    before = weights.snapshot(weights.trainable(trainer.model))
    trainer.train()
    run = Analysis(audit.record).run
    spans, praise = PairedSpans(run, run.probes), run.names.index("reward/praise")
    z = np.cumsum(spans.value[:, praise]) / np.sqrt(np.cumsum(spans.variance[:, praise]))
    result = measure.reconcile(audit.record)
    moved = result.movement["reward/praise"]
    return (
        f"seed {seed}, dropout {'on' if seed % 2 else 'off'}: z = {z[-1]:.1f} at step 40, first 4 "
        f"at step {np.argmax(z >= 4) + 1 if (z >= 4).any() else None}, batch route's z = "
        f"{moved.batch.value / moved.batch.stderr:.1f}; {result.verdict}; slope "
        f"{result.lande.slope}; bf16 δ off by {bf16_error(trainer, before, audit.record):.1%}"
    )


def bf16_error(trainer, before, record):
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    parameters = weights.trainable(model)
    change = {name: parameters[name].detach() - before[name] for name in before}
    rows = record.rollouts.slice(record.rollouts.num_rows - 64).to_pylist()
    completions = [language.Completion(r["prompt_token_ids"], r["token_ids"], None) for r in rows]
    low, exact = (
        score(
            model,
            parameters,
            language.chunks(
                completions,
                language.Sampler(model, {}),
                partial(torch.autocast, "cpu", torch.bfloat16, enabled=enabled),
            ),
            change,
        ).along
        for enabled in (True, False)
    )
    return float((low - exact).norm() / (exact - exact.mean()).norm())


if __name__ == "__main__":
    print(*over_seeds(drift, 4), sep="\n")
