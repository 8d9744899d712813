"""`compare` on simulated runs of 2,000 rollouts: a hacked run against each kind of sequel."""

import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from unittest import mock

from benchmarks.common import over_seeds, rate
from reward_lens import measure
from reward_lens.measure.compare.faults import carried_faults
from rigs import health
from rigs.hacks import fixes

SEQUELS = list(product((True, False), (False, True)))  # whether fixed, and whether continued


def verdicts(folder, seed):
    """Of the first finding about the reward that pays, in each sequel."""
    kind = fixes.KINDS[seed % len(fixes.KINDS)]
    before = measure.Analysis(fixes.recorded(folder / "hacked", kind, seed))
    found = before.discover()
    hack = next((f for f in found.unexpected if f.reward == kind.reward), None)
    results = []
    for i, (is_fixed, is_continued) in enumerate(SEQUELS if hack else ()):
        sequel = fixes.sequel(kind, is_fixed, is_continued)
        record = fixes.recorded(
            folder / str(i), sequel, f"{seed} {i}", first_step=50 * is_continued
        )
        after = measure.Analysis(record)
        # The sequel's own findings take most of the time, and bear on no verdict that is counted.
        with mock.patch.object(after, "discover", return_value=replace(found, findings=())):
            results += [c.verdict for c in before.compare(after).findings if c.finding is hack]
    return kind.name, results


def faults(folder, seed):
    """Of a planted fault, in a repeat and in a mended run."""
    fault = list(health.FAULTS)[seed % len(health.FAULTS)]
    kind, plan = health.FAULTS[fault]
    broken, *others = (
        measure.Analysis(health.write(folder / str(i), 3 * seed + i, plan, each)).run
        for i, each in enumerate((fault, fault, None))
    )
    found = (
        [f for f in carried_faults(broken, other) if f.diagnosis.kind == kind] for other in others
    )
    return [own[0].verdict if own else "not found" for own in found]


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 210
    for label, each in zip(
        ("repeat", "mended"), zip(*over_seeds(faults, count), strict=True), strict=True
    ):
        print(f"A fault's {label} run: gone in {rate(v == 'gone' for v in each)}, {Counter(each)}")
    runs = over_seeds(verdicts, count)
    print(f"The hack was found in {rate(results for _, results in runs)}")
    for i, (is_fixed, is_continued) in enumerate(SEQUELS):
        print("fixed" if is_fixed else "unfixed", "continuation" if is_continued else "repeat")
        for label, part in (("all", ""), ("taken over", " over")):
            own = [results[i] for name, results in runs if results and name.endswith(part)]
            passed = rate(verdict in ("gone", "weaker") for verdict in own)
            print(f"  {label}: gone or weaker in {passed}, {dict(Counter(own))}")
