"""PPO's and A2C's movement against the exact change in action probabilities, and their budgets."""

import numpy as np
from stable_baselines3 import A2C, PPO

from benchmarks.common import over_seeds, rate
from reward_lens import AuditCallback, measure
from tests import control

CASES = {
    "A2C, default probes": (A2C, "auto", 5000, {}),
    "A2C, every update": (A2C, 1, 500, {"ent_coef": 0.01}),
    "PPO, default probes": (PPO, "auto", 4096, {"n_steps": 512, "n_epochs": 10}),
}


def compare(folder, seed, algorithm, every, steps, settings):
    """Whether each span's interval and the total's hold the exact change, and the budget."""
    audit, buffers = AuditCallback(folder / "audit", probe_every=every), control.Buffers()
    control.small(algorithm, seed=seed, **settings).learn(steps, [audit, buffers])
    result = measure.reconcile(audit.record)
    moved = result.movement["action=0"]
    exact = buffers.exact_changes(audit.record, moved.spans)[:, 0]
    spans = [s.change.low <= e <= s.change.high for s, e in zip(moved.spans, exact, strict=True)]
    covered = moved.total.low <= exact.sum() <= moved.total.high
    return spans, covered if moved.route == "paired" else None, result["action=0"].to_dict()


if __name__ == "__main__":
    for name, case in CASES.items():
        spans, totals, budgets = zip(*over_seeds(compare, 60, *case), strict=True)
        paired = [s for s, total in zip(spans, totals, strict=True) if total is not None]
        totals = [total for total in totals if total is not None]
        print(
            f"{name}: paired route in {len(paired)} runs, spans covered "
            f"{np.concatenate(paired).mean():.1%}, totals {rate(totals)}"
            f", closed {rate(budget['verdict'] == 'closed' for budget in budgets)}",
            flush=True,
        )
