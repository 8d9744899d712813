"""The two parts of a rollout's weight in the loss: the sampler's correction, and the loss's own."""

import numpy as np

from reward_lens.measure.frame.run import Run
from reward_lens.stats.arithmetic import divide


def sampler_weights(run: Run) -> np.ndarray:
    """What the trainer applied for its sampler's mismatch. 1 where there was none."""
    mismatch = run.updates.mismatch
    return np.nan_to_num(mismatch.weight, nan=1) if mismatch else np.ones(len(run.advantage))


def own_tilt(run: Run) -> np.ndarray | None:
    """`Run.loss_tilt` without the sampler's weights, which go with length but are no bias."""
    if run.loss_tilt is None or run.updates.mismatch is None:
        return run.loss_tilt
    weights, batches = run.updates.loss_weights, run.batches
    uses = np.bincount(weights.indices, minlength=weights.shape[1])
    own = divide(weights.sum(0), uses * sampler_weights(run), np.nan)
    tilt = divide(batches.centre(own), np.nan_to_num(batches.mean(own))[batches.index])
    return np.where(np.abs(tilt) < 1e-5, 0, tilt)  # the weights are float32
