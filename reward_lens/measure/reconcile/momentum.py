"""The optimiser's first-moment filter, which spreads each gradient over the later updates."""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from reward_lens.measure.frame.run import Run
from reward_lens.record.settings import Optimizer


def stepped(run: Run, gradients: np.ndarray) -> np.ndarray:
    """Each update's step, shape (updates, features), if these had been its gradients."""
    steps = np.zeros(gradients.shape)
    for decay, own, carried in _filters(run):
        steps += own[:, None] * gradients + carried[:, None] * _decayed(gradients, decay)
    return steps


def reach(run: Run, counted: np.ndarray) -> np.ndarray:
    """The adjoint of `stepped`: how much of each update's gradient the `counted` steps take."""
    total = np.zeros(len(counted))
    for decay, own, carried in _filters(run):
        total += own * counted + _decayed((carried * counted)[::-1], decay)[::-1]
    return total


def _filters(run: Run) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """For each start of the run: the decay, and each step's rate on its gradient and on the sum."""
    starts, updates = list(run.frame.settings), run.updates
    places = np.maximum(np.searchsorted(starts, updates.steps) - 1, 0)
    for place, settings in enumerate(run.every_setting):
        name, decay, dampening, nesterov = settings.optimizer or Optimizer("SGD")
        rate = updates.learning_rate * (places == place)
        if name in ("Adam", "AdamW"):
            yield decay, 0 * rate, rate * (1 - decay) / (1 - decay ** np.arange(1, len(rate) + 1))
        else:
            carried = rate * (1 - dampening if decay else 1)
            yield (decay, rate, decay * carried) if nesterov else (decay, 0 * rate, carried)


def _decayed(series: np.ndarray, decay: float) -> np.ndarray:
    """m_t − decay·m_(t−1) = g_t. scipy.signal would add half a second to every command's start."""
    bands = np.outer([1, -decay], np.ones(len(series)))
    return linalg.solve_banded((1, 0), bands, series, check_finite=False)
