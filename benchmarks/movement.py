"""Movement's totals on made-up runs: coverage, and power beside a t-test and a trend test.

Arguments: `batch` or `probes` for one part alone, then the number of runs for each case.
"""

import sys

import numpy as np

from rigs.moving import SHAPES, Moving, classical, holds, movement

DESIGNS = {
    "12 steps of 1 group": {"steps": 12, "groups": 1},
    "46 steps of 2": {"steps": 46, "groups": 2},
    "30 steps of 8": {"steps": 30, "groups": 8},
    "400 steps of 1": {"steps": 400, "groups": 1},
    "40 steps of 4, from 12 prompts": {"steps": 40, "groups": 4, "pool": 12},
    "100 steps of 2, rarely correct": {"steps": 100, "groups": 2, "start": -5.0},
}
PROBED = {
    "every update": ({}, None),
    "every tenth, with long spans between": ({"stride": 10}, None),
    "tied groups scored at 0.02": ({"chance": 0.02}, None),
    "a sketch's error of 200%": ({"sketch": 2.0}, None),
    "sampler's spread 0.5": ({}, 0.5),
    "sampler's spread 1.3": ({}, 1.3),
    "sampler's spread 2": ({}, 2.0),
}


def by_batch(runs):
    print("For `correct` / `length`: covered, then seen by movement, the t-test and the trend test")
    plain = []
    for label, design in DESIGNS.items():
        print(label)
        rise = 18 / np.sqrt(design["steps"] * design["groups"])  # so that the t-test often misses
        for shape in SHAPES:
            rows = []
            for seed in range(runs):
                made = Moving(seed, shape, rise, **design)
                for name, moved in movement(made.run()).items():
                    seen = moved.total.excludes_zero(), *classical(made.features[name])
                    rows.append((holds(moved.total, made.exact[name]), *seen))
                    plain += seen[:1] if classical(made.features[name], 0.001)[0] else ()
            shares = np.reshape(rows, (runs, 2, -1)).mean(0).T
            print(f"  {shape:16}", *(f"{a:6.1%} /{b:6.1%}  " for a, b in shares), flush=True)
    print(f"Where the t-test has p < 0.001, movement sees {sum(plain)} of {len(plain)}")


def with_probes(runs):
    print("For `correct` / `length`: covered, and median width over the batch route's. Then counts")
    for label, (probing, rounding) in PROBED.items():
        print(label)
        for shape, rise in (("straight", 0.01), ("S-shaped", 2.0), ("sudden", 0.3)):
            rows = []
            for seed in range(runs):
                made = Moving(seed, shape, rise, steps=40, groups=2)
                probes = made.probes(elsewhere=rise / 40, **probing)
                for name, moved in movement(made.run(probes, rounding)).items():
                    width = np.divide(*(e.high - e.low for e in (moved.total, moved.batch)))
                    is_held = holds(moved.total, made.exact[name])
                    rows.append((is_held, width, moved.route == "disputed"))
            held, width, disputed = np.reshape(rows, (runs, 2, -1)).T
            print(
                f"  {shape:8} by {rise:<4}",
                "{:6.1%} /{:6.1%}  ".format(*held.mean(1)),
                "{:6.3f} /{:6.3f}  ".format(*np.median(width, 1)),
                f"wider {np.sum(width > 1)}, disputed {disputed.sum():.0f}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {"batch": by_batch, "probes": with_probes}
    for part in sys.argv[1:2] or parts:
        parts[part](int(sys.argv[2]) if sys.argv[2:] else 200)
