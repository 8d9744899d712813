"""Weights that make another engine's samples stand for the trainer's policy."""

import math

import numpy as np

from reward_lens.measure.frame.updates import Mismatch

LEAST_EFFECTIVE_SHARE = 0.1  # of the rollouts. Log-ratios with a spread of 1.5 leave this.
MOST_LOST = 0.1


def importance_ratios(mismatch: Mismatch | None) -> np.ndarray | None:
    """Each rollout's π_trainer/π_sampler, or None if they are unknown or too uneven to use."""
    if mismatch is None or not (known := ~np.isnan(mismatch.log_ratio)).any():
        return None
    # Capped at √n, so that one rollout does not decide for a long run.
    most = math.log(np.count_nonzero(known)) / 2
    ratios = np.exp(mismatch.log_ratio[known].clip(max=most))
    mean, square = ratios.mean(), np.mean(ratios**2)
    # They average 1, unless the trainer's policy writes things that the sampler seldom does.
    is_whole = abs(mean - 1) < max(MOST_LOST, 3 * ratios.std() / np.sqrt(len(ratios)))
    if not is_whole or mean**2 < LEAST_EFFECTIVE_SHARE * square:
        return None
    every = np.ones(len(known))
    every[known] = ratios
    return every
