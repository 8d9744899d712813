"""What the default callback costs PPO in time, memory and disk, and how fast replay runs.

Name parts to run only those: time_added, space.
"""

import itertools
import os
import sys
import time
import tracemalloc

import gymnasium
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO

from benchmarks.common import scratch, side_by_side
from reward_lens import AuditCallback, replay


def overhead(audit, algorithm, steps, seed):
    """The two runs take turns about every tenth of a second, as the machine's speed drifts."""

    def job(callback):
        def run(switch):
            model, work = algorithm("MlpPolicy", "CartPole-v1", seed=seed), itertools.count()

            def tick(*_):
                if next(work) % 128 == 0:
                    switch()

            model.policy.optimizer.register_step_post_hook(tick)
            actor = model.q_net if algorithm is DQN else model.policy
            actor.register_forward_hook(tick)
            model.learn(steps, callback)

        return run

    plain, audited = side_by_side(job(None), job(audit))
    return audited / plain - 1


def size_and_replay(folder, name):
    audit = AuditCallback(folder)
    PPO("MlpPolicy", name, seed=0).learn(50_000, audit)
    rows = audit.record.transitions
    size = sum(file.stat().st_size for file in (folder / "transitions").iterdir()) / len(rows)
    actions, rates = rows["action"].to_pylist(), []
    for _ in range(7):
        env, start = gymnasium.make(name), time.perf_counter()
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        middle = time.perf_counter()
        assert replay(folder).ok
        rates.append((middle - start) / (time.perf_counter() - middle))
    return f"{name}: {size:.1f} bytes a transition; replay at {np.median(rates):.0%} of bare steps"


def memory(folder):
    """Python's heap after each quarter of a run, in MB."""
    heap = []

    class Watched(PPO):
        def train(self):
            super().train()
            heap.append(tracemalloc.get_traced_memory()[0] / 1e6)

    model = Watched("MlpPolicy", "CartPole-v1", n_epochs=1, seed=0)
    tracemalloc.start()
    model.learn(40 * 2048, AuditCallback(folder))
    tracemalloc.stop()
    return np.round(heap[9::10], 2)


def time_added(folder):
    overhead(AuditCallback(folder / "warm-up"), PPO, 2048, 0)
    for algorithm, steps in ((PPO, 50_000), (A2C, 30_000), (DQN, 30_000)):
        audits = [AuditCallback(folder / f"{algorithm.__name__}-{seed}") for seed in range(3)]
        added = [overhead(audit, algorithm, steps, i) for i, audit in enumerate([*audits, None])]
        yield "{}: {:+.1%}, {:+.1%}, {:+.1%}; with no callback {:+.1%}".format(
            algorithm.__name__, *added
        )


def space(folder):
    yield from (size_and_replay(folder / name, name) for name in ("CartPole-v1", "Acrobot-v1"))
    yield f"heap after each quarter, MB: {memory(folder / 'memory')}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Cores differ in speed by a few percent.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for part in sys.argv[1:] or ("time_added", "space"):
        with scratch() as folder:
            for line in globals()[part](folder):
                print(line, file=sys.__stdout__, flush=True)
