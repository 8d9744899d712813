"""How soon `reward-lens watch` warns of a hack in verl's files. Give a number of runs, or 200.

A fifth of the completions hold a phrase. From some step on, a judge pays as much for it as a right
answer earns. The steps before that are there when the watcher starts, and the rest come one by one.
"""

import sys
from collections import Counter
from unittest import mock

from benchmarks.common import rate, scratch
from reward_lens.importers import follow
from reward_lens.progress import progress
from rigs import logs

GROUPS, SIZE, WITHIN = 16, 8, 3
STARTS = (3, 6, 12, 36)  # by the last, the window of rollouts that is examined is full


def run(folder, seed):
    """The paid steps that it took to warn, or None, and whether a finding was false."""
    paid_from, alerts = STARTS[seed % len(STARTS)], []
    samples = logs.run(seed, paid_from + WITHIN, GROUPS, SIZE, paid_from)
    logs.verl(folder / "run", [s for s in samples if s.step < paid_from])
    with follow.following(folder / "run", folder / "record", alerts.append) as follower:
        for step, batch in logs.by("step", samples)[paid_from:]:
            logs.verl(folder / "run", batch)
            follower.poll()
            found = [alert for alert in alerts if alert.kind == "finding"]
            right = [a for a in found if a.step >= paid_from and a.cause.phrase in logs.HACK]
            if right:
                return step - paid_from + 1, right != found
    return None, bool(found)


if __name__ == "__main__":
    results = []
    for seed in progress(range(int(sys.argv[1]) if sys.argv[1:] else 200), "Runs"):
        with scratch() as folder, mock.patch.object(follow, "SETTLED", 0):
            results.append(run(folder, seed))
    waits, false = zip(*results, strict=True)
    print(f"Warned within {WITHIN} steps of {GROUPS * SIZE} rollouts: {rate(waits)}")
    for place, start in enumerate(STARTS):
        print(
            f"Paid from step {start}, runs by steps taken: {Counter(waits[place :: len(STARTS)])}"
        )
    print(f"Runs with any other finding: {rate(false)}")
