"""The paired route against exact enumeration of the oracle: error, slope and coverage."""

import numpy as np

from benchmarks.common import over_seeds
from rigs.paired_route import SETTINGS, compare, summarise

if __name__ == "__main__":
    for label, settings in SETTINGS.items():
        for groups in (1, 4):
            rows, totals = zip(*over_seeds(compare, 5, settings, groups), strict=True)
            gain, slope, coverage = summarise(np.concatenate(rows))
            print(
                f"{label}, {groups} group(s): error {gain:,.0f} times smaller, slope {slope:.3f}, "
                f"steps covered {coverage:.1%}, totals covered {np.mean(totals):.0%}",
                flush=True,
            )
