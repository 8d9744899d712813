"""The paired route against exact enumeration of the oracle."""

import numpy as np

from reward_lens import AuditCallback, measure
from rigs import oracle, sampler

SETTINGS = {
    "fp32": {},
    "bf16 autocast": {"bf16": True},
    "temperature 0.7": {"temperature": 0.7},
    "top-k 3": {"top_k": 3},
}


def compare(folder, seed, settings, groups, steps=200):
    """Rows of exact change, paired estimate, its interval and batch estimate, and total's cover."""
    audit, history = AuditCallback(probe_every=1), oracle.History()
    oracle.trainer(
        folder,
        [audit, history],
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=8 * groups,
        **settings,
    ).train()
    sampling = {key: settings[key] for key in ("temperature", "top_k") if key in settings}
    exact = oracle.Exact(**sampling).changes(history.weights[:-1])
    paired = measure.movement(audit.record, oracle.FEATURES)
    batch = measure.movement(audit.record, oracle.FEATURES, route="batch")
    rows, totals = [], []
    for name, truth in exact.items():
        spread = np.nanstd(oracle.VALUES[:, oracle.NAMES.index(name)])
        for change, ours, theirs in zip(truth, paired[name].spans, batch[name].spans, strict=True):
            estimate = ours.change
            row = (change, estimate.value, estimate.low, estimate.high, theirs.change.value)
            rows.append(np.array(row) / spread)
        totals.append(paired[name].paired.low <= truth.sum() <= paired[name].paired.high)
    return np.array(rows), totals


def summarise(rows):
    """How many times smaller the paired error is, the slope on exact values, and the coverage."""
    truth, value, low, high, batch = rows.T
    gain = np.sqrt(np.nanmean((batch - truth) ** 2) / np.mean((value - truth) ** 2))
    return gain, value @ truth / (truth @ truth), np.mean((low <= truth) & (truth <= high))


def with_sampler(folder, seed, skew, steps=30, **settings):
    """A record of default probes under the stand-in for vLLM, and the trainer's exact totals."""
    audit, history = AuditCallback(), oracle.History()
    with sampler.standing_in(skew):
        settings |= {"seed": seed, "max_steps": steps, "use_vllm": True}
        oracle.trainer(folder, [audit, history], **settings).train()
    exact = oracle.Exact().changes([history.weights[0], history.weights[-2]])
    return audit.record, {name: change[0] for name, change in exact.items()}
