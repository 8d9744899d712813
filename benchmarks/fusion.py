"""Default fusion on populations that nothing was tuned on, and on SB3 models of two other tasks."""

import sys
import time

import numpy as np
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.common import over_seeds
from reward_lens import rules
from reward_lens.study import reinforce

POPULATIONS = (range(701, 709), range(801, 809), range(901, 909))


def summary(title, audit):
    policy, fused = audit.policy, audit.returns["fused rules"]
    gaps = [abs(pair.agreement - pair.predicted) for pair in audit.pairs]
    returns = ", ".join(f"{name} {r.mean.value:.4g}" for name, r in audit.returns.items())
    return (
        f"{title}: {returns}\n  {policy.symbolizer.cells} cells, {len(policy.rules)} rules making "
        f"{fused.by_rules:.1%} of decisions; fidelity {np.mean([*audit.fidelity.values()]):.3f}; "
        f"agreement predicted within {100 * np.mean(gaps):.1f} points; FQE-GPI median "
        f"{audit.critics.returns.median:g}, calibration {audit.critics.calibration_error:.1%}\n  "
        + ", ".join(f"{name}: {verdict.state}" for name, verdict in audit.verdicts.items())
    )


def population(folder, index):
    name, seeds = ("CartPole-v1", "Acrobot-v1")[index % 2], POPULATIONS[index // 2]
    records = [folder / str(seed) for seed in seeds]
    actors = [
        reinforce.train(name, seed, 300, path)[0].actor(str(seed))
        for seed, path in zip(seeds, records, strict=True)
    ]
    start = time.perf_counter()
    audit = rules.audit(actors, name, records)
    return summary(f"{name}, seeds from {seeds[0]} ({time.perf_counter() - start:.0f} s)", audit)


def other_task(_, index):
    if index:
        kinds = {"PPO": (PPO, 60_000), "A2C": (A2C, 60_000), "DQN": (DQN, 100_000)}
        models = {
            n: k("MlpPolicy", "FrozenLake-v1", seed=0).learn(s) for n, (k, s) in kinds.items()
        }
        return summary("FrozenLake-v1", rules.audit(models, "FrozenLake-v1"))
    settings = {"n_steps": 16, "gae_lambda": 0.98, "n_epochs": 4}
    models = [
        PPO("MlpPolicy", VecNormalize(make_vec_env("MountainCar-v0", 16)), seed=seed, **settings)
        for seed in range(3)
    ]
    trained = [model.learn(250_000) for model in models]
    return summary("MountainCar-v0", rules.audit(trained, "MountainCar-v0"))


if __name__ == "__main__":
    if "other" not in sys.argv:
        print(*over_seeds(population, 6), sep="\n", flush=True)
    if "populations" not in sys.argv:
        print(*over_seeds(other_task, 2), sep="\n")
