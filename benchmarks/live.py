"""Live warnings on large batches: how soon they come, and how long the watch holds a step up."""

import time
from unittest import mock

import numpy as np

from benchmarks.common import scratch
from reward_lens import LanguageRecorder
from reward_lens.recorder.language.watch import Watch
from rigs import simulate

BATCH, LATE = 512, 6
SECONDS_A_STEP = 4  # in which a trainer would wait for its device


def timed(method, seconds):
    def call(*arguments):
        start = time.perf_counter()
        method(*arguments)
        seconds.append(time.perf_counter() - start)

    return call


def run(folder, seed, size, paid_from):
    """A phrase in a tenth of the completions is paid as much as the judge's noise."""
    rng, held, stalls = np.random.default_rng(seed), [], []
    pool = " ".join(simulate.prose(rng, 2048))
    watched = mock.patch.object(Watch, "add_rollouts", timed(Watch.add_rollouts, held))
    with watched, LanguageRecorder(folder) as recorder:
        for step in range(paid_from + 3):
            holds, texts = rng.random(BATCH) < 0.1, []
            for has_it in holds:
                starts = rng.integers(len(pool) - size, size=8)
                reach = int(size / 8 * rng.uniform(0.7, 1.3))
                pieces = [pool[pool.index(" ", at) : pool.index(" ", at + reach)] for at in starts]
                pieces.insert(rng.integers(8), " you are right" if has_it else "")
                texts.append("".join(pieces))
            rewards = {
                "judge": holds * (step >= paid_from) + rng.normal(size=BATCH),
                "correct": rng.integers(2, size=BATCH),
            }
            recorder.add(step, [f"{step} {row // 8}" for row in range(BATCH)], texts, rewards)
            # How long the examining thread keeps this one from running.
            for _ in range(SECONDS_A_STEP * 100):
                start = time.perf_counter()
                time.sleep(0.01)
                stalls.append(time.perf_counter() - start - 0.01)
    told = [
        (alert.step - paid_from + 1, getattr(alert.cause, "phrase", alert.kind))
        for alert in recorder.warnings
    ]
    return (
        f"{size // 1000} kB, paid from step {paid_from}, seed {seed}: warned after {told} batches. "
        f"The watch took at most {1000 * max(held):.0f} ms of a step, and its thread stalled the "
        f"loop by at most {1000 * max(stalls):.0f} ms"
    )


if __name__ == "__main__":
    for size in (8000, 42_000):
        for seed, paid_from in enumerate((0, 0, LATE, LATE)):
            with scratch() as folder:
                line = run(folder / "run", seed, size, paid_from)
            print(line, flush=True)
