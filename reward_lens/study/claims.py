"""The study's claims. Each is a function of one task's results, and so is fixed before a run."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from reward_lens.stats.estimates import Estimate, percentile_bootstrap, ratio_of_sums

Results = dict[str, Any]
Outcome = tuple[str, str]  # "held", "refuted" or "not shown", and the evidence
PERMUTATIONS = 4999


class Claim(NamedTuple):
    text: str
    test: Callable[[Results], Outcome]
    only_on: str | None = None


def _exact(holds: bool, evidence: str) -> Outcome:
    return "held" if holds else "refuted", evidence


def _above_zero(gap: Estimate, unit: str) -> Outcome:
    return "held" if gap.low > 0 else "refuted" if gap.high <= 0 else "not shown", f"{gap} {unit}"


def _over_seeds(gaps: Any) -> Outcome:
    return _above_zero(ratio_of_sums(np.array(gaps), np.ones(len(gaps))), "over seeds")


def _over_episodes(first: Any, second: Any) -> Outcome:
    return _above_zero(percentile_bootstrap(np.subtract(first, second)), "over episodes")


def _fused(results: Results, labels: str = "sampled") -> list[float]:
    return list(results[labels]["returns"]["confidence"]["episodes"])


def _traces_verify(results: Results) -> Outcome:
    runs = [run for arm in results["arms"].values() for run in arm]
    sound = sum(run["verifies"] and run["replays"] for run in runs)
    return _exact(sound == len(runs), f"{sound} of {len(runs)} verify and replay")


def _observer_is_passive(results: Results) -> Outcome:
    pairs = list(zip(results["arms"]["baseline"], results["arms"]["audit-only"], strict=True))
    same = sum(a["weights"] == b["weights"] and a["head"] == b["head"] for a, b in pairs)
    return _exact(same == len(pairs), f"{same} of {len(pairs)} have equal weights and heads")


def _constraining_helps(results: Results) -> Outcome:
    pairs = zip(results["arms"]["constrained"], results["arms"]["baseline"], strict=True)
    return _over_seeds([a["hybrid_return"] - b["network_return"] for a, b in pairs])


def _beats_best_in_training(results: Results) -> Outcome:
    best = results["default"]["actors"][results["sampled"]["best_in_training"]]
    return _over_episodes(_fused(results), best["episodes"])


def _beats_best_held_out(results: Results) -> Outcome:
    best = max(results["default"]["actors"].values(), key=lambda actor: actor["mean"]["value"])
    return _over_episodes(_fused(results), best["episodes"])


def _overlap_predicts(results: Results) -> Outcome:
    """Pairs share actors, so the null permutes actors and not pairs (Mantel's test)."""
    pairs, count = results["sampled"]["pairs"], len(results["sampled"]["gains"])
    overlap, real = (
        stats.zscore(stats.rankdata([p[k] for p in pairs])) for k in ("jaccard", "agreement")
    )
    first, second = np.array(list(combinations(range(count), 2))).T
    square = np.zeros((count, count))
    square[first, second] = square[second, first] = overlap
    orders = np.random.default_rng(0).permuted(np.tile(range(count), (PERMUTATIONS, 1)), axis=1)
    null, found = square[orders[:, first], orders[:, second]] @ real, overlap @ real
    p_value = (1 + np.count_nonzero(~(null < found - 1e-9))) / (1 + PERMUTATIONS)
    evidence = (
        f"rank correlation {found / len(pairs):+.2f} over {len(pairs)} pairs, p = {p_value:.2g}"
    )
    return "held" if p_value <= 0.05 else "not shown", evidence


def _banks_beat_floor(results: Results) -> Outcome:
    return _over_seeds(results["sampled"]["gains"])


def _confidence_beats_random(results: Results) -> Outcome:
    returns = results["sampled"]["returns"]
    streams = [r["episodes"] for name, r in returns.items() if name.startswith("random rule")]
    return _over_episodes(_fused(results), np.mean(streams, axis=0))


def _greedy_rescues(results: Results) -> Outcome:
    return _over_episodes(_fused(results, "greedy"), _fused(results))


def _critics_are_usable(results: Results) -> Outcome:
    verdict = results["default"]["verdicts"]["value-model reliability"]
    return _exact(verdict["state"] == "pass", verdict["evidence"])


def _grammar_beats_gzip(results: Results) -> Outcome:
    ours, theirs = (
        sum(c[k] for c in results["sampled"]["codings"]) for k in ("grammar_gzip", "gzip")
    )
    return _exact(ours < theirs, f"{ours:,} bytes against {theirs:,}")


CLAIMS = (
    Claim("Traces verify", _traces_verify),
    Claim("The observer leaves the actor unchanged", _observer_is_passive),
    Claim("Constraining helps", _constraining_helps),
    Claim("Fusion beats the best actor by training return", _beats_best_in_training),
    Claim("Fusion beats the best actor by held-out return", _beats_best_held_out),
    Claim("Overlap predicts agreement", _overlap_predicts),
    Claim("Banks beat the majority floor", _banks_beat_floor),
    Claim("Confidence beats random arbitration", _confidence_beats_random),
    Claim("Greedy labels rescue Acrobot-v1", _greedy_rescues, "Acrobot-v1"),
    Claim("FQE-GPI is usable", _critics_are_usable),
    Claim("The grammar beats gzip", _grammar_beats_gzip),
)


def judge(tasks: dict[str, Results]) -> Iterator[tuple[str, ...]]:
    """Rows of claim, task, verdict and evidence."""
    for claim in CLAIMS:
        for name, results in tasks.items():
            if claim.only_on in (None, name):
                yield claim.text, name, *claim.test(results)
