"""Sums and centring over runs of consecutive rows, such as the rollouts of one prompt."""

from collections.abc import Hashable, Iterable

import numpy as np

from reward_lens.stats.arithmetic import divide


class Groups:
    """The runs of equal consecutive `labels`."""

    def __init__(self, labels: np.ndarray) -> None:
        begins = np.concatenate([[True], labels[1:] != labels[:-1]])
        self.starts = np.flatnonzero(begins)
        self.bounds = np.append(self.starts, len(labels))
        self.sizes = np.diff(self.bounds)
        self.index = np.cumsum(begins) - 1  # each row's group

    def __len__(self) -> int:
        return len(self.starts)

    def rows(self, group: int) -> slice:
        return slice(self.bounds[group], self.bounds[group + 1])

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, dtype=np.float64)

    def any(self, flags: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(flags, self.starts)

    def count(self, values: np.ndarray) -> np.ndarray:
        return self.sum(~np.isnan(values))

    def dof(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(self.count(values) - 1, 0)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Each group's mean over the values that are present, NaN where none is."""
        return divide(self.sum(np.nan_to_num(values)), self.count(values), np.nan)

    def centre(self, values: np.ndarray) -> np.ndarray:
        """Subtract each group's mean. A missing value becomes 0, so it joins no covariance."""
        # Shifting by a member first leaves a constant group at exactly 0.
        centred = values - np.fmin.reduceat(values, self.starts)[self.index]
        centred -= self.mean(centred)[self.index]
        return np.nan_to_num(centred, copy=False)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each group's sample standard deviation, 0 where it has fewer than two values."""
        return np.sqrt(divide(self.sum(self.centre(values) ** 2), self.dof(values)))


def together(
    labels: Iterable[Hashable], steps: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The order that puts rows by step and then by label, and each row's group in that order."""
    codes: dict[Hashable, int] = {}
    keys = labels if steps is None else zip(steps.tolist(), labels, strict=True)
    code = np.fromiter((codes.setdefault(key, len(codes)) for key in keys), np.int64)
    order = np.lexsort((code,) if steps is None else (code, steps))
    return order, Groups(code[order]).index
