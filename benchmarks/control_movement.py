"""PPO's and A2C's movement against the exact change in action probabilities, and their budgets."""

import numpy as np
from stable_baselines3 import A2C, PPO

from benchmarks.common import over_seeds, rate
from rigs import control

CASES = {
    "A2C, default probes": (A2C, "auto", 5000, {}),
    "A2C, every update": (A2C, 1, 500, {"ent_coef": 0.01}),
    "PPO, default probes": (PPO, "auto", 4096, {"n_steps": 512, "n_epochs": 10}),
}


if __name__ == "__main__":
    for name, case in CASES.items():
        spans, totals, budgets = zip(*over_seeds(control.compare, 60, *case), strict=True)
        paired = [s for s, total in zip(spans, totals, strict=True) if total is not None]
        totals = [total for total in totals if total is not None]
        print(
            f"{name}: paired route in {len(paired)} runs, spans covered "
            f"{np.concatenate(paired).mean():.1%}, totals {rate(totals)}"
            f", closed {rate(budget['verdict'] == 'closed' for budget in budgets)}",
            flush=True,
        )
