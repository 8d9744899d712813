"""Cross-fitted kernel ridge regression: fit a direction on some groups, score it on the others."""

from typing import NamedTuple

import numpy as np

from reward_lens.stats.groups import Groups

FEWEST_GROUPS = 6
FOLDS = 12
DAMPINGS = np.logspace(-6, 3, 19)  # multiples of the kernel's mean diagonal
PLUG_IN_DAMPING = 1e-3


class CrossFit(NamedTuple):
    predictions: np.ndarray  # each from a fit that never saw its group, shape (rollouts, features)
    damping: np.ndarray
    plug_in_noise: float


def cross_fit(kernel: np.ndarray, targets: np.ndarray, groups: Groups) -> CrossFit:
    """Predict each target out of fold, with λ chosen by leaving out groups inside the fold.

    Args:
        kernel: The Gram matrix of scores that are centred within groups.
        targets: Features centred the same way, shape (rollouts, features).
    """
    kernel = kernel / (np.trace(kernel) / len(kernel) or 1.0)
    folds = min(FOLDS, len(groups))
    predictions = np.zeros_like(targets)
    chosen = []
    for fold in range(folds):
        held = groups.index % folds == fold
        values, vectors = np.linalg.eigh(kernel[np.ix_(~held, ~held)])
        values, rotated = np.maximum(values, 0), vectors.T @ targets[~held]
        damping = _best_damping(values, vectors, rotated, Groups(groups.index[~held]))
        weights = vectors @ (rotated / (values[:, None] + damping))
        predictions[held] = kernel[np.ix_(held, ~held)] @ weights
        chosen.append(damping)
    # tr K(K + λ)⁻¹ / m is the share of an arbitrary target that the plug-in fit reproduces.
    values = np.maximum(np.linalg.eigvalsh(kernel), 0)
    noise = np.sum(values / (values + PLUG_IN_DAMPING)) / (len(kernel) - len(groups))
    return CrossFit(predictions, np.median(chosen, axis=0), float(noise))


def _best_damping(
    values: np.ndarray, vectors: np.ndarray, rotated: np.ndarray, groups: Groups
) -> np.ndarray:
    """With H = (K + λ)⁻¹, a group's residual when it is left out is H_gg⁻¹ (H y)_g."""
    inverse = 1 / (values + DAMPINGS[:, None])
    weights = vectors @ (inverse[:, :, None] * rotated)
    errors = np.zeros((len(DAMPINGS), rotated.shape[1]))
    for group in range(len(groups)):
        rows = groups.rows(group)
        block = (vectors[rows] * inverse[:, None]) @ vectors[rows].T
        errors += np.sum(np.linalg.solve(block, weights[:, rows]) ** 2, axis=1)
    return DAMPINGS[errors.argmin(0)]
