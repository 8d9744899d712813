"""Lande's slope and movement's total on the oracle, with the default callback and 400 steps.

Name a folder to keep the records in, so that a second run only analyses them.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.common import over_seeds, rate
from reward_lens import AuditCallback, measure, open_record
from reward_lens.recorder.language import recorder
from rigs import oracle

STEPS = 400


def mostly_a(completion_ids, **_):
    """Rare enough that about half of the groups tie."""
    return [float(ids.count(1) >= 2 and ids[0] == 1) for ids in completion_ids]


ONE_GROUP = {"per_device_train_batch_size": 8}  # TRL's default
CASES = {
    "32": {},
    "8": ONE_GROUP,
    "binary": ONE_GROUP | {"rewards": [mostly_a]},
    "KL": ONE_GROUP | {"beta": 0.04, "learning_rate": 1e-4},
}


def trained(folder, seed, case):
    if not (folder / "ends.pt").exists():
        audit, history = AuditCallback(), oracle.History(at=(0, STEPS - 1))
        trainer = oracle.trainer(
            folder, [audit, history], seed=seed, max_steps=STEPS, **CASES[case]
        )
        with mock.patch.object(recorder, "Watch", lambda *_: None):  # live warnings take time
            trainer.train()
        torch.save(history.weights, folder / "ends.pt")
    return open_record(folder), torch.load(folder / "ends.pt")


def measured(folder, seed, case, kept):
    record, ends = trained(Path(kept) / f"{case}-{seed}" if kept else folder, seed, case)
    books = measure.reconcile(record, oracle.FEATURES)
    exact, moved = oracle.Exact().changes(ends), books.movement
    held = [moved[n].total.low <= exact[n][0] <= moved[n].total.high for n in exact if n in moved]
    return books.lande.slope, books.verdict, held, measure.Analysis(record).run.tied.mean()


if __name__ == "__main__":
    kept, *cases = sys.argv[1:] or [""]
    for case in cases or CASES:
        slopes, verdicts, held, tied = zip(*over_seeds(measured, 60, case, kept), strict=True)
        given = [slope for slope in slopes if np.isfinite(slope.value)]
        reach = [slope.high - slope.value for slope in given]
        print(
            f"{case}: {np.mean(tied):.0%} tied; a slope in {len(given)}/60, with a mean of "
            f"{np.mean([slope.value for slope in given]):.3f}, ± {np.median(reach):.2f}, at most "
            f"{max(reach):.2f}; it holds 1 in {rate(s.low <= 1 <= s.high for s in given)}; closed "
            f"in {verdicts.count('closed')}; {np.mean(held):.1%} of totals hold the exact value",
            flush=True,
        )
