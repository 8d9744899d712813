"""The diagnosis of a loss term that undoes all that the rewards do."""

from collections.abc import Iterator

import numpy as np

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.diagnose.signal import RATE
from reward_lens.measure.movement.totals import Movement
from reward_lens.measure.reconcile.credit import Credits
from reward_lens.record.schema import REWARD
from reward_lens.stats.estimates import Estimate
from reward_lens.wording.books import LOSS_TERMS

UNDONE = 0.9  # of the rewards' push


def overpowered(credits: Credits, movement: Movement) -> Iterator[Diagnosis]:
    """A term that only slows learning is doing its job, so the total reward must not have risen."""
    run = credits.run
    weights = {REWARD + name: progress.weight_of(run, name) for name in progress.oriented(run)}
    totals = [(weight, movement[name].total) for name, weight in weights.items() if weight]
    # The rewards' errors may be correlated, so they are added as if they were the same.
    stderr = sum(abs(weight) * total.stderr for weight, total in totals)
    moved = Estimate.of(sum(weight * total.value for weight, total in totals), stderr**2)
    credit = credits.of(np.array([weights.get(name, 0) for name in run.names]))
    pushes = {name: push for name, push in credit.by_term.items() if name in LOSS_TERMS}
    if not pushes or not moved.low <= 0:
        return
    term = min(pushes, key=lambda name: pushes[name].value)
    push, rewards = pushes[term], credit.rewards
    is_stronger = push.excludes_zero(RATE / len(pushes)) and -push.value > UNDONE * abs(
        rewards.value
    )
    if is_stronger and (moved.high < 0 or rewards.low > 0):
        facts = {"term": term, "push": push, "rewards": rewards, "moved": moved}
        yield Diagnosis.of(run, "overpowered", term, **facts)
