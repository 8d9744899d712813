"""Every check that needs only rollouts, updates and metrics, and so can also run live."""

from collections.abc import Iterator

from reward_lens.measure.diagnose import falls, graders, mismatch, optimiser, rewards, sampling
from reward_lens.measure.diagnose.diagnosis import Diagnosis, ordered
from reward_lens.measure.frame.run import Run

RATE = 0.005

_OF_THE_RUN = (
    optimiser.frozen_weights,
    optimiser.spikes,
    optimiser.entropy_falls,
    mismatch.sampler_mismatch,
)
# These compare rewards, which only means something while the settings stay the same.
_OF_A_STRETCH = (
    graders.reversed_graders,
    graders.dead_graders,
    graders.loose_graders,
    rewards.stopped_rewards,
    falls.reward_falls,
    falls.evaluation_falls,
    rewards.conflicts,
    rewards.infinite_rewards,
    rewards.idle_rewards,
    sampling.truncation,
    sampling.tied_groups,
    sampling.lost_diversity,
)


def signal_faults(run: Run, rate: float = RATE) -> Iterator[Diagnosis]:
    """The gravest first. Each check spreads `rate`, its chance of a false alarm, over its tests."""
    found = [diagnosis for check in _OF_THE_RUN for diagnosis in check(run, rate)]
    for stretch, own in reversed(run.by_stretch):
        steps = None if own is run else (stretch.start, stretch.stop)
        faults = [d for check in _OF_A_STRETCH for d in check(own, rate / len(run.stretches))]
        found += (d.at(steps) for d in faults if not any(_explains(other, d) for other in faults))
    return iter(ordered(found))


def _explains(cause: Diagnosis, effect: Diagnosis) -> bool:
    """Whether `effect` would only say the same thing less well."""
    kinds = {("reversed_grader", "conflict"), ("dead_grader", "inert_reward")}
    return (cause.kind, effect.kind) in kinds and cause.subject[0] in effect.subject
