"""The batch route on simulated runs: wrong verdicts when nothing moves, and power when it does."""

from collections import Counter

import numpy as np

from benchmarks.common import over_seeds, rate
from reward_lens import measure
from rigs import simulate

DESIGNS = {
    "1 group of 8": (1, 8, None),
    "2 groups of 4": (2, 4, None),
    "8 groups of 4": (8, 4, None),
    "4 groups of 4 from 6 prompts": (4, 4, 6),
}


def outcomes(folder, seed):
    results = {}
    for steps in (12, 200):
        for label, design in DESIGNS.items():
            result = measure.reconcile(
                simulate.still_run(folder / f"{steps} {label}", seed, steps, *design)
            )
            totals = [feature.total for feature in result.movement.values()]
            covered = np.mean([total.low <= 0 <= total.high for total in totals])
            results[f"{steps} steps, {label}"] = result.verdict, covered
    drifting = simulate.still_run(folder / "drift", seed, 200, drift=5.0)
    return results, measure.reconcile(drifting).verdict


if __name__ == "__main__":
    still, drifting = zip(*over_seeds(outcomes, 400), strict=True)
    for label in still[0]:
        verdicts, covered = zip(*(result[label] for result in still), strict=True)
        print(
            f"{label}: wrong in {rate(v in ('incomplete', 'over') for v in verdicts)}, "
            f"totals covered {np.mean(covered):.1%} {dict(Counter(verdicts))}"
        )
    print("Length drifts by half: incomplete in", rate(v == "incomplete" for v in drifting))
