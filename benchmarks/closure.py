"""On the oracle: each term against its exact value, the verdict's rates, and Lande's slope."""

import numpy as np

from benchmarks.common import over_seeds, rate
from reward_lens import AuditCallback, measure
from reward_lens.measure.reconcile.terms import TERMS
from rigs import oracle, oracle_terms


def record_of(folder, seed, callbacks=(), probe_every=1, **settings):
    audit = AuditCallback(probe_every=probe_every)
    oracle.trainer(folder, [audit, *callbacks], seed=seed, max_steps=200, **settings).train()
    return audit.record


def terms_covered(folder, seed):
    history = oracle.History()
    record = record_of(folder, seed, [history], **oracle_terms.EVERYTHING_ON)
    result = measure.reconcile(record, oracle.FEATURES)
    covered = {}
    for term, exact in oracle_terms.exact_totals(record, history).items():
        totals = [result[name].terms[term].total for name in oracle.NAMES]
        covered[term] = [t.low <= value <= t.high for t, value in zip(totals, exact, strict=True)]
    return covered


def verdict(folder, seed, settings):
    result = measure.reconcile(record_of(folder, seed, **settings), oracle.FEATURES)
    rewarded = [result["a"], result["bb"]]
    return (
        result.verdict,
        max(feature.detectable_u / feature.predicted_rms for feature in rewarded),
        result["a"].unexplained_rms / result["a"].predicted_rms,
    )


def slopes(folder, seed, settings):
    record = record_of(folder, seed, **settings)
    return [
        measure.reconcile(variant, oracle.FEATURES).lande.slope
        for variant in (record, oracle_terms.scrambled(record), oracle_terms.inflated(record))
    ]


if __name__ == "__main__":
    runs = over_seeds(terms_covered, 20)
    for term in TERMS:
        print(f"{term} covers its exact value: {np.mean([run[term] for run in runs]):.1%}")
    for label, settings in {
        "clean": {},
        "clean, every term on, bf16": oracle_terms.EVERYTHING_ON | {"bf16": True},
        "hidden loss on the tokens": {"kind": oracle.HiddenLoss},
        "hidden pull on the weights": {"kind": oracle.HiddenPull},
    }.items():
        verdicts, floors, sizes = zip(*over_seeds(verdict, 60, settings), strict=True)
        wanted = "unmodelled" if "kind" in settings else "closed"
        print(
            f"{label}: {wanted} in {rate(v == wanted for v in verdicts)}; floor at most "
            f"{max(floors):.3f} and median unexplained {np.median(sizes):.2g} of the prediction",
            flush=True,
        )
    for label, settings in {
        "AdamW at 1e-4": {"learning_rate": 1e-4},
        "SGD at 1e-4": {"learning_rate": 1e-4, "optim": "sgd"},
        "AdamW at 1e-6": {},
    }.items():
        real, scrambled, inflated = zip(*over_seeds(slopes, 10, settings), strict=True)
        good = sum(abs(s.value - 1) <= 0.2 and s.high - s.value <= 0.15 for s in real)
        print(
            f"{label}: {good}/10 on target, slopes {min(s.value for s in real):.2f} to "
            f"{max(s.value for s in real):.2f}, half-width at most "
            f"{max(s.high - s.value for s in real):.2f}; at most "
            f"{max(s.value for s in scrambled):.2f} scrambled and "
            f"{max(s.value for s in inflated):.2f} with G times 10",
            flush=True,
        )
