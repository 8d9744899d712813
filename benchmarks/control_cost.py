"""What the default callback costs PPO in time, memory and disk, and how fast replay runs."""

import time
import tracemalloc

import gymnasium
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO

from benchmarks.common import scratch, side_by_side
from reward_lens import AuditCallback, replay


def overhead(folder, algorithm, steps, seed):
    def job(callback):
        def run(switch):
            class TakingTurns(algorithm):
                def train(self, *args, **kwargs):
                    super().train(*args, **kwargs)
                    if self.num_timesteps % 1024 < 5:
                        switch()

            TakingTurns("MlpPolicy", "CartPole-v1", seed=seed).learn(steps, callback)

        return run

    plain, audited = side_by_side(job(None), job(AuditCallback(folder)))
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    with scratch() as folder:
        overhead(folder / "warm-up", PPO, 2048, 0)
        lines = [
            f"{algorithm.__name__}: {overhead(folder / f'{i}', algorithm, steps, i):+.1%}"
            for i, (algorithm, steps) in enumerate(
                [(PPO, 50_000)] * 3 + [(A2C, 30_000), (DQN, 30_000)]
            )
        ]
        lines += [size_and_replay(folder / name, name) for name in ("CartPole-v1", "Acrobot-v1")]
        lines += [f"heap after each quarter, MB: {memory(folder / 'memory')}"]
    print(*lines, sep="\n")
