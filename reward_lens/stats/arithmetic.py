"""Division that allows for zero, and sums over neighbours."""

import math

import numpy as np


def divide(top: np.ndarray, bottom: np.ndarray | float, otherwise: float = 0.0) -> np.ndarray:
    top, bottom = np.broadcast_arrays(top, bottom)
    return np.divide(top, bottom, out=np.full(top.shape, otherwise), where=bottom != 0)


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(values**2)) if len(values) else 0.0


def window_sum(values: np.ndarray, reach: int) -> np.ndarray:
    """For each index along axis 0, the sum over its neighbours within `reach`, and itself."""
    totals = running_total(values)
    index = np.arange(len(values))
    return totals[np.minimum(index + reach + 1, len(values))] - totals[np.maximum(index - reach, 0)]


def running_total(values: np.ndarray) -> np.ndarray:
    """Cumulative sums along axis 0 that start from 0, so that differences give any range's sum."""
    return np.concatenate([np.zeros((1, *values.shape[1:])), np.cumsum(values, axis=0)])
