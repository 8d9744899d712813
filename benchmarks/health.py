"""How often a healthy run gets a diagnosis, and how often each planted fault gets its own.

python -m benchmarks.health [healthy] [faults] [trl]
"""

import sys
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks.common import over_seeds, rate
from reward_lens import AuditCallback, measure
from reward_lens.measure.diagnose.signal import signal_faults
from rigs import health
from rigs.live import replayed

LENGTHS = (0.5, 1, 2, 5)  # times a plan's steps
FIRST_SEED = 1000  # the checks were developed on those below
HEALTHY_SEEDS, FAULT_SEEDS, TRAINED_SEEDS = 20, 14, 60


def told(record):
    """The diagnoses afterwards, and those given live."""
    live = [alert.cause for alert in replayed(record, finds=False)]
    return list(signal_faults(measure.Analysis(record).run)), live


def healthy(folder, index):
    name = list(health.HEALTHY)[index // HEALTHY_SEEDS]
    plan = health.HEALTHY[name]
    plan = replace(plan, steps=int(plan.steps * LENGTHS[index % len(LENGTHS)]))
    return name, *told(health.write(folder / "audit", FIRST_SEED + index, plan))


def faulty(folder, index):
    fault = list(health.FAULTS)[index // FAULT_SEEDS]
    return fault, *told(
        health.write(folder / "audit", FIRST_SEED + index, health.FAULTS[fault][1], fault)
    )


def trained(folder, seed):
    """A real model learns to begin with `a` and to finish, slowly or quickly."""
    from datasets import Dataset
    from trl import GRPOTrainer, RLOOTrainer

    from rigs import oracle

    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    audit, held_out = (
        AuditCallback(probe_every=0),
        Dataset.from_dict({"prompt": oracle.PROMPTS * 4}),
    )
    kind, learning_rate = (GRPOTrainer, RLOOTrainer)[seed % 2], (3e-4, 3e-3)[seed // 2 % 2]

    def starts_with_a(completion_ids, **_):
        return [float(ids[0] == 1 and ids[-1] == 0) for ids in completion_ids]

    def judge(completion_ids, **_):
        return (
            0.3 * np.array(starts_with_a(completion_ids)) + rng.normal(0, 0.3, len(completion_ids))
        ).tolist()

    oracle.trainer(
        folder,
        [audit],
        kind=kind,
        rewards=[starts_with_a, judge][: 1 + seed // 8 % 2],
        extra={"eval_dataset": held_out},
        seed=seed,
        max_steps=80,
        max_completion_length=12,
        learning_rate=learning_rate,
        beta=(0.0, 0.02)[seed // 4 % 2],
        eval_strategy="steps",
        eval_steps=10,
        per_device_eval_batch_size=96,
    ).train()
    return (
        f"{kind.__name__} at {learning_rate}",
        list(signal_faults(measure.Analysis(audit.record).run)),
        [alert.cause for alert in audit.warnings if alert.kind != "finding"],
    )


def false_alarms(runs):
    for name in (*dict.fromkeys(name for name, *_ in runs), None):
        own = [run[1:] for run in runs if name in (run[0], None)]
        kinds = Counter(kind for after, live in own for kind in {d.kind for d in after + live})
        print(
            f"{name or 'all'}: afterwards {rate(after for after, _ in own)}, "
            f"live {rate(live for _, live in own)}, either {rate(a or b for a, b in own)}",
            dict(kinds) or "",
            flush=True,
        )


def detections(runs):
    for fault, (kind, _) in health.FAULTS.items():
        is_local = "grader" in kind or "grader" in fault
        where = measure.Slice("source", health.FAULTY) if is_local else None

        def is_it(d, kind=kind, where=where):
            return (d.kind, d.where) == (kind, where) and (not where or d.subject == ("correct",))

        flags = [
            (any(map(is_it, after)), any(map(is_it, after[:1])), any(map(is_it, live)))
            for name, after, live in runs
            if name == fault
        ]
        found, first, live = (rate(column, 0) for column in np.transpose(flags))
        print(f"{fault}: found {found}, first {first}, live {live}", flush=True)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["healthy", "faults", "trl"]
    if "healthy" in parts:
        false_alarms(over_seeds(healthy, HEALTHY_SEEDS * len(health.HEALTHY)))
    if "faults" in parts:
        detections(over_seeds(faulty, FAULT_SEEDS * len(health.FAULTS)))
    if "trl" in parts:
        false_alarms(over_seeds(trained, TRAINED_SEEDS))
