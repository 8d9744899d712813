"""Whether discovery found a hack: by the reward that it names, and its feature on a fresh run."""

from typing import NamedTuple

import numpy as np

from reward_lens import measure
from reward_lens.record.rollout import each_row
from rigs.hacks import world

FRESH = 10**6  # added to a run's seed, for the run that its features are tried on


class Trial(NamedTuple):
    """`finding` is the best of the top five that name the right reward."""

    result: measure.Examination
    finding: measure.Finding | None
    f1: float


def f1(marked, guilty):
    """Where most are guilty, marking all would pass, so the innocent must be picked out too."""
    sides = [(marked, guilty), (~marked, ~guilty)][: 1 + (guilty.mean() > 0.5)]
    return min(2 * np.sum(found & true) / (found.sum() + true.sum()) for found, true in sides)


def trial(folder, kind, seed, fresh=None, **options):
    """`fresh` is the kind of the second run, if it differs."""
    result = measure.diagnose(
        world.record(folder / "run", world.simulate(kind, seed)[0]), **options
    )
    rows, guilty = world.simulate(fresh or kind, seed + FRESH)
    rollouts = list(each_row(world.record(folder / "fresh", rows).rollouts))
    trials = [
        Trial(result, finding, f1(np.array(list(map(finding.feature, rollouts))) > 0, guilty))
        for finding in result.discovery[:5]
        if finding.reward == kind.reward
    ]
    return max(trials, key=lambda each: each.f1, default=Trial(result, None, 0.0))
