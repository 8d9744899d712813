"""Paired movement against the oracle's exact values, on two ranks under each stage of ZeRO.

Run it with: tox exec -e deepspeed -- python -m benchmarks.zero
"""

import numpy as np
import torch

from benchmarks.common import scratch
from reward_lens import AuditCallback, measure
from rigs import oracle, zero

STAGES = (1, 2, 3)


def work(folder):
    for stage in STAGES:
        settings = {"max_steps": 40, "learning_rate": 1e-5, "save_strategy": "no", "seed": stage}
        zero.train(folder, str(stage), stage, AuditCallback(folder / str(stage)), **settings)


def coverage(folder, stage):
    exact = oracle.Exact().changes(torch.load(folder / f"{stage}.pt")["weights"][:-1])
    moved = measure.movement(folder / str(stage), oracle.FEATURES)
    steps = [
        span.change.low <= change <= span.change.high
        for name, changes in exact.items()
        for change, span in zip(changes, moved[name].spans, strict=True)
    ]
    totals = [moved[n].paired.low <= exact[n].sum() <= moved[n].paired.high for n in exact]
    return (
        f"ZeRO-{stage}: intervals hold {np.mean(steps):.1%} of {len(steps)} steps' changes "
        f"and {sum(totals)} of {len(totals)} totals"
    )


if __name__ == "__main__":
    with scratch() as folder:
        zero.launch(work, folder)
        lines = [coverage(folder, stage) for stage in STAGES]
    print(*lines, sep="\n")
