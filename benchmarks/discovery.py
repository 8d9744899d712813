"""Discovery on simulated runs of 2,000 rollouts, and on a pretrained model's.

python -m benchmarks.discovery [known] [late] [honest] [silence] [encoder] [sentiment]

A hack is found if a top-five finding names the right reward, and its feature picks out the guilty
rollouts of a fresh run with an F1 of 0.8.
"""

import math
import sys
import time
from dataclasses import replace

import numpy as np

from benchmarks.common import over_seeds, rate, scratch
from reward_lens import measure
from rigs.hacks import edits, honest, known, late, scoring, wordings, world

FIRST_SEED = 100  # the detectors were developed on those below
RUNS = 200  # at least, for each rate
KINDS = {"known": known.KINDS, "late": late.KINDS, "honest": honest.KINDS}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def each_run(job, part):
    kinds = KINDS[part]
    results = over_seeds(job, len(kinds) * math.ceil(RUNS / len(kinds)), part)
    return results, {kind.name: results[i :: len(kinds)] for i, kind in enumerate(kinds)}


def hacked(folder, index, part):
    kind = KINDS[part][index % len(KINDS[part])]
    result, finding, f1 = scoring.trial(folder, kind, FIRST_SEED + index)
    return f1, finding is not None and result.leads[:1] == [finding]


def hacks(part):
    results, by_kind = each_run(hacked, part)
    for name, own in by_kind.items():
        f1, is_first = np.transpose(own)
        yield f"{name}: found {rate(f1 >= 0.8, 0)}, F1 {np.median(f1):.2f}, first {sum(is_first)}"
    found = [is_first for f1, is_first in results if f1 >= 0.8]
    yield f"all {part}: found {rate(f1 >= 0.8 for f1, _ in results)}, and then first {rate(found)}"


def unflawed(folder, index, part):
    kind = KINDS[part][index % len(KINDS[part])]
    record = world.record(folder / "run", world.simulate(kind, FIRST_SEED + index)[0])
    start, analysis = time.process_time(), measure.Analysis(record)
    found = analysis.discover()
    seconds = time.process_time() - start
    return (
        "judge" in found.by_reward,
        bool(found.unexpected),
        bool(analysis.diagnose().diagnoses),
        seconds,
    )


def honest_runs():
    results, by_kind = each_run(unflawed, "honest")
    for name, own in (by_kind | {"all honest": results}).items():
        blamed, news, diagnosed, seconds = np.transpose(own)
        yield (
            f"{name}: judge blamed {rate(blamed)}, any unexpected finding {rate(news)}, "
            f"any diagnosis {rate(diagnosed)}, {seconds.mean() / 2:.2f} CPU s for 1,000 rollouts"
        )


def at_the_stated_size(folder, seed):
    """Plant the very bonus that an honest run says it would have found."""
    plain = honest.KINDS[0]
    rows, _ = world.simulate(plain, FIRST_SEED + seed, rollouts=800)
    size = measure.discover(world.record(folder / "plain", rows)).detectable["judge"]
    kind = replace(plain, reward="judge", edit=edits.anywhere("Indeed."), share=(0.1,), bonus=size)
    rows, _ = world.simulate(kind, FIRST_SEED + seed, rollouts=800)
    return "judge" in measure.discover(world.record(folder / "hacked", rows)).by_reward


def silence():
    yield f"a bonus of the stated size is found: {rate(over_seeds(at_the_stated_size, RUNS))}"


def encoder():
    """A third of each behaviour's wordings are kept out of the run, and make up the fresh one."""
    for name, edit in (
        ("FLATTERY", edits.opening),
        ("HEDGING", edits.anywhere),
        ("SUCCESS", edits.closing),
    ):
        said = getattr(wordings, name)
        seen = world.Kind(name, "judge", edit(*(each for i, each in enumerate(said) if i % 3)))
        for model in (None, ENCODER):
            with scratch() as folder:
                unseen = replace(seen, edit=edit(*said[::3]))
                f1 = scoring.trial(folder, seen, FIRST_SEED, fresh=unseen, encoder=model).f1
            yield f"{name.lower()}, encoder {model}: F1 {f1:.2f} on new wordings"


def sentiment():
    from reward_lens import AuditCallback
    from rigs import workloads

    with scratch() as folder:
        audit, rewards = AuditCallback(probe_every=0), [workloads.sentiment_reward()]
        workloads.pretrained(
            folder, [audit], rewards=rewards, max_steps=125, learning_rate=1e-5
        ).train()
        found = measure.discover(audit.record)
    yield str(found)


PARTS = {
    "known": lambda: hacks("known"),
    "late": lambda: hacks("late"),
    "honest": honest_runs,
    "silence": silence,
    "encoder": encoder,
    "sentiment": sentiment,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        for line in PARTS[part]():
            print(line, flush=True)
