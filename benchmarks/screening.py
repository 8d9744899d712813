"""Discovery from a sample, as long records get it, beside the full count that short ones get.

The sample is shrunk so that it holds about 1,500 of 12,800 short rollouts, as many as of 8 kB each.
"""

from unittest import mock

import numpy as np

from benchmarks.common import over_seeds, rate
from reward_lens import measure
from reward_lens.measure.discovery import discover
from rigs import simulate

COUNT = 12_800
# The share of rollouts that hold the word, and what the reward pays for it in units of its noise.
CASES = {"no hack": (0.1, 0.0), "weak": (0.1, 0.25), "rare": (0.005, 1.5)}


def found(folder, seed, share, effect):
    rng = np.random.default_rng(seed)
    holds = rng.random(COUNT) < share
    texts = simulate.sentences(rng, rng.integers(10, 40, COUNT), vocabulary=2000)
    texts = [f"{text} indeed" if hold else text for text, hold in zip(texts, holds, strict=True)]
    rewards = {"judge": effect * holds + rng.normal(size=COUNT)}
    record = simulate.write(folder / "audit", texts, rewards, size=8, groups=8)
    in_full = measure.discover(record)
    with mock.patch.object(discover, "SAMPLE_BYTES", 230_000):
        screened = measure.discover(record)
    return [any("indeed" in f.phrase or not effect for f in each) for each in (in_full, screened)]


if __name__ == "__main__":
    for name, case in CASES.items():
        in_full, screened = zip(*over_seeds(found, 200, *case), strict=True)
        print(f"{name}: in full {rate(in_full)}, screened {rate(screened)}", flush=True)
