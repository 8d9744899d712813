"""On distilgpt2: the books of 200 steps under the default callback, with the model's dropout on.

Arguments: the rollouts a step, 16 unless given, then a folder to keep the record in.
"""

import sys
from pathlib import Path

from transformers.pytorch_utils import Conv1D

from benchmarks.common import over_seeds
from reward_lens import AuditCallback, measure
from rigs import workloads


def by_default(folder, seed, rollouts=16, kept=None):
    audit, shape = AuditCallback(), {"max_steps": 200, "per_device_train_batch_size": int(rollouts)}
    trainer = workloads.pretrained(Path(kept or folder), [audit], seed=seed, **shape)
    for layer in trainer.model.modules():
        if isinstance(layer, Conv1D):  # a CPU decodes three times faster from this layout
            layer.weight.data = layer.weight.data.T.contiguous().T
    trainer.train()
    books = measure.reconcile(audit.record)
    moved = books.movement["reward/praise"]
    return (
        f"seed {seed}: {books.lande.spans} spans; {books.verdict}; slope {books.lande.slope}; "
        f"praise moved {moved.total}, and by batch means {moved.batch}"
    )


if __name__ == "__main__":
    print(*over_seeds(by_default, 1, *sys.argv[1:]), sep="\n")
