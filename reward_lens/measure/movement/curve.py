"""A feature's level through the run: one least-squares fit to batch means and paired changes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reward_lens.result import Result, table

MOST_PIECES = 100


@dataclass(frozen=True, repr=False)
class Curve(Result):
    """The feature's mean at each of `steps`, and the standard error of its change so far."""

    steps: tuple[int, ...]
    level: tuple[float, ...]
    change_stderr: tuple[float, ...]

    def __str__(self) -> str:
        rows = zip(self.steps, self.level, self.change_stderr, strict=True)
        header = ("step", "level", "stderr of change")
        return table(header, [(step, f"{level:.6g}", f"{se:.2g}") for step, level, se in rows])

    def to_table(self) -> pa.Table:
        return pa.table(
            {"step": self.steps, "level": self.level, "change_stderr": self.change_stderr}
        )


class Changes(NamedTuple):
    """Independent estimates of the change over spans that do not overlap."""

    starts: np.ndarray
    stops: np.ndarray
    value: np.ndarray
    variance: np.ndarray

    def merged(self, usable: np.ndarray) -> Changes:
        """At most MOST_PIECES changes, each the sum of adjoining spans that are all usable."""
        if not len(self.starts):
            return self
        firsts = np.unique(np.arange(MOST_PIECES) * len(self.starts) // MOST_PIECES)
        starts, stops = self.starts[firsts], np.maximum.reduceat(self.stops, firsts)
        whole = np.add.reduceat((self.stops - self.starts) * usable, firsts) == stops - starts
        value, variance = (np.add.reduceat(x, firsts) for x in (self.value, self.variance))
        return Changes(starts[whole], stops[whole], value[whole], variance[whole])


NO_CHANGES = Changes(*np.zeros((4, 0), int))


class Fit:
    """A piecewise-linear level. The unknowns are its first value and its rise between knots.

    Rises, not levels, keep the solve well conditioned when a paired change is a million times more
    precise than a batch mean.
    """

    def __init__(
        self,
        steps: np.ndarray,
        mean: np.ndarray,
        variance: np.ndarray,
        paired: Changes = NO_CHANGES,
    ) -> None:
        self.knots = _knots(steps[~np.isnan(mean)], paired)
        size = len(self.knots)
        self._sums = np.tril(np.ones((size, size)))  # from unknowns to levels
        centre, scale = np.nanmean(mean), np.nanstd(mean) or 1.0
        least = (1e-13 * scale) ** 2

        weight = 1 / np.maximum(variance, least)
        left, share = self._locate(steps)
        normal, target = np.zeros((size, size)), np.zeros(size)
        hats = ((left, 1 - share), (np.minimum(left + 1, size - 1), share))
        for row, row_share in hats:
            np.add.at(target, row, weight * row_share * np.nan_to_num(mean - centre))
            for column, column_share in hats:
                np.add.at(normal, (row, column), weight * row_share * column_share)
        normal, target = self._sums.T @ normal @ self._sums, self._sums.T @ target

        rises = np.searchsorted(self.knots, paired.stops)
        precision = 1 / np.maximum(paired.variance, least)
        normal[rises, rises] += precision
        target[rises] += precision * paired.value

        unit = np.sqrt(np.where(np.diag(normal) > 0, np.diag(normal), 1e-30))
        outer = np.outer(unit, unit)
        self._covariance = np.linalg.inv(normal / outer + 1e-12 * np.eye(size)) / outer
        self._unknowns = self._covariance @ target
        self._centre = centre

    def change(self, starts: np.ndarray, stops: np.ndarray) -> tuple[float, float]:
        """The fitted change summed over these spans, and its variance."""
        contrast = np.zeros(len(self.knots))
        for steps, sign in ((stops, 1), (starts, -1)):
            left, share = self._locate(steps)
            np.add.at(contrast, left, sign * (1 - share))
            np.add.at(contrast, np.minimum(left + 1, len(contrast) - 1), sign * share)
        contrast = contrast @ self._sums
        contrast[0] = 0  # the first level cancels, and its rounding would swamp a tiny change
        return float(contrast @ self._unknowns), float(contrast @ self._covariance @ contrast)

    def curve(self) -> Curve:
        rises = self._sums * (np.arange(len(self.knots)) > 0)
        variance = np.sum((rises @ self._covariance) * rises, axis=1)
        return Curve(
            tuple(self.knots.tolist()),
            tuple((self._centre + self._sums @ self._unknowns).tolist()),
            tuple(np.sqrt(np.maximum(variance, 0)).tolist()),
        )

    def _locate(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The knot at or before each step, and how far on towards the next the step lies."""
        position = np.interp(steps, self.knots, np.arange(len(self.knots)))
        return position.astype(int), position % 1


def piece_count(batches: int) -> int:
    return min(MOST_PIECES, math.ceil(2 * math.sqrt(batches)))


def _knots(steps: np.ndarray, paired: Changes) -> np.ndarray:
    """The ends of the paired changes, and elsewhere one batch in about √batches / 2."""
    even = steps[np.linspace(0, len(steps) - 1, piece_count(len(steps)) + 1).round().astype(int)]
    inside = (even[:, None] > paired.starts) & (even[:, None] < paired.stops)
    return np.unique(np.concatenate([even[~inside.any(1)], paired.starts, paired.stops]))
