"""Diagnoses of the updates: weights that stay put, spikes, and entropy that drains away."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.changes import MOST_POINTS, decline
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.diagnose.sampling import MOSTLY, RESIDUE
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import EMPTY

FEWEST_UPDATES = 3
RARE_SIGNAL = 0.05  # of groups, at which a sparse reward still trains
RECENT = 10  # updates
SPIKE = 20  # times the usual value
# For each metric: its kind, the least that counts as usual, and a value that is never chance.
_SPIKES = {"kl": ("kl_spike", 0.05, 10.0), "grad_norm": ("gradient_spike", 0.25, 1e4)}
# The share of its entropy that a run may be left with, if its reward rose and if it did not.
DRAINED, DRAINED_FOR_NOTHING = 0.3, 0.5
SOLVED = 0.8


def frozen_weights(run: Run, rate: float) -> Iterator[Diagnosis]:
    updates = run.updates
    steps, norms = run.metrics.get("grad_norm", EMPTY)
    still = steps[len(np.trim_zeros(norms, "b")) :]  # the last updates, which had no gradient
    shares = updates.column("changed_share")[updates.had_gradient & (updates.learning_rate > 0)]
    shares, short = shares[~np.isnan(shares)], run.settings.short_weights
    if len(updates) >= FEWEST_UPDATES and not updates.learning_rate.any():
        yield Diagnosis.of(run, "frozen_weights", cause="no_rate", updates=len(updates))
    elif len(still) >= FEWEST_UPDATES and (cause := _why_no_gradient(run, still, steps, rate)):
        found = Diagnosis.of(run, "frozen_weights", cause=cause, updates=len(still))
        yield found.at((int(still[0]), int(still[-1])) if len(still) < len(steps) else None)
    elif len(shares) >= FEWEST_UPDATES and not shares.any():
        cause = "float32" if short else "no_step"
        yield Diagnosis.of(run, "frozen_weights", cause=cause, updates=len(shares))
    if short and len(shares) and np.median(shares) < MOSTLY:
        yield Diagnosis.of(run, "rounded_updates", dtype=short, share=np.median(shares))


def _why_no_gradient(run: Run, still: np.ndarray, steps: np.ndarray, rate: float) -> str | None:
    """None if the batches behind these updates may by chance have had nothing to teach."""
    sampled = run.rows["step"].to_numpy()
    taught = (sampled >= still[0]) & (sampled < still[-1]) & (np.abs(run.advantage) > RESIDUE)
    is_masked = np.zeros(len(taught), bool)
    if run.settings.masks_truncated and "truncated" in run.names:
        is_masked = run.column("truncated") == 1
    # The gradients of copies cancel, whatever a noisy judge made of them.
    taught &= (run.diversity > 0)[run.groups.index]
    if len(np.unique(sampled[taught & ~is_masked])) >= FEWEST_UPDATES - 1:
        return "no_gradient"
    if len(still) < len(steps) or (1 - RARE_SIGNAL) ** len(run.groups) > rate:
        return None
    if is_masked.all():
        return "unmask"
    return "no_advantage" if run.tied.all() and not run.is_window else None


def spikes(run: Run, rate: float) -> Iterator[Diagnosis]:
    for name, (kind, floor, absurd) in _SPIKES.items():
        series = run.metrics.get(name, EMPTY)
        steps, values = series.where(series.values != 0)  # 0 is a batch with nothing to teach
        is_spike = ~np.isfinite(values)
        if not len(sound := values[~is_spike]):
            continue
        usual = _usual(sound)
        excess = np.log(np.maximum(sound, floor) / np.maximum(usual, floor))
        is_rare = excess > _by_chance(excess, rate)
        is_spike[~is_spike] = (excess > np.log(SPIKE)) & (is_rare | (sound >= absurd))
        if is_spike.any():
            at, peak = steps[is_spike], np.where(is_spike, np.abs(values), 0).argmax()
            facts = {"peak": float(values[peak]), "step": int(steps[peak]), "count": len(at)}
            before = usual[min(int(np.isfinite(values[: is_spike.argmax()]).sum()), len(usual) - 1)]
            found = Diagnosis.of(run, kind, name, usual=float(before), **facts)
            yield found.at((int(at[0]), int(at[-1])) if len(at) > 1 else None)


def _by_chance(logs: np.ndarray, rate: float) -> float:
    """The most that a power law through the upper values would give, so that heavy tails pass."""
    if len(logs) < RECENT:
        return np.inf
    middle, upper = np.maximum(np.quantile(logs, (0.5, 0.9), method="lower"), 0)
    dof = len(logs) / 3  # of the law's exponent, which a short run leaves in doubt
    reach = dof * ((0.1 * len(logs) / rate) ** (1 / dof) - 1)
    return float(upper + reach * (upper - middle) / np.log(5))


def _usual(values: np.ndarray) -> np.ndarray:
    """The median of the values just before each, and at least that of the first few."""
    reach = min(RECENT, len(values))
    medians = np.median(sliding_window_view(values, reach), axis=1)
    return np.maximum(medians[np.maximum(np.arange(len(values)) - reach, 0)], medians[0])


def entropy_falls(run: Run, rate: float) -> Iterator[Diagnosis]:
    series = run.metrics.get("entropy", EMPTY).finite()
    if len(series.steps) < RECENT or not decline(series, rate):
        return
    ends = max(2, len(series.steps) // MOST_POINTS)
    before, after = np.median(series.values[:ends]), np.median(series.values[-ends:])
    has_risen = progress.improvement(run) is not None
    if before <= 0 or after > before * (DRAINED if has_risen else DRAINED_FOR_NOTHING):
        return
    steps, solved = progress.success(run)
    late = steps >= min(steps[-1], series.steps[-max(ends, len(series.steps) // 8)])
    if solved[late].mean() < SOLVED and not (has_risen and progress.is_short(run, late)):
        facts = {"first": int(series.steps[0]), "last": int(series.steps[-1]), "rose": has_risen}
        yield Diagnosis.of(
            run, "entropy_fall", "entropy", before=float(before), after=float(after), **facts
        )
