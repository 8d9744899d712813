"""Movement's totals against the trainer's exact policy, with a stand-in for vLLM sampling.

The stand-in adds a skew to one token's logit. Probes are the default ones.
"""

from itertools import product

import numpy as np

from benchmarks.common import over_seeds
from reward_lens import measure
from reward_lens.wording.notes import say
from rigs import oracle, paired_route
from rigs.moving import holds

SEEDS = 8


def outcome(folder, seed, skew, learning_rate):
    record, exact = paired_route.with_sampler(folder, seed, skew, learning_rate=learning_rate)
    moved = measure.movement(record, oracle.FEATURES)
    # The rewards repeat two of the other features.
    held = [holds(f.total, exact[n]) for n, f in moved.items() if not n.startswith("reward/")]
    return np.mean(held), say("sampler_too_far") in moved.notes


if __name__ == "__main__":
    for skew, learning_rate in product((0, 0.3, 1.5, 4), (1e-6, 1e-3)):
        held, warned = np.array(over_seeds(outcome, SEEDS, skew, learning_rate)).T
        others = f"{held[warned == 0].mean():.1%}" if not warned.all() else "none"
        print(
            f"skew {skew}, learning rate {learning_rate}: {warned.sum():.0f} of {SEEDS} runs say "
            f"that their intervals may not hold. The others' totals covered: {others}",
            flush=True,
        )
