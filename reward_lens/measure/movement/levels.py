"""A feature's level through the run, from its groups' means.

    level(t) = a + Δ·shape(t) + walk(t)

A shape is an S-curve of some centre and width: a straight line at its widest, a jump at its
narrowest, and a plateau or a late rise if it is centred on an end. A random walk of some size takes
up whatever no shape fits. Each pair of shape and size counts by its posterior probability, so a
plain trend is measured from the whole run, and doubt about the shape stays in the interval.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from reward_lens.stats.arithmetic import running_total
from reward_lens.stats.groups import Groups

MOST_KNOTS = 64
# Prior weights. A width is a share of the run. A walk's size is its variance over the whole run,
# in units of the variance of the run's mean.
WIDTHS = {1.0: 3, 0.2: 2, 0.1: 2, 0.05: 2, 0.02: 1, 0.001: 1}
WALKS = {0.0: 1.0} | {50.0 * 5**k: 0.06 for k in range(9)}
AT_EACH_END = 0.25  # the weight of shapes that are centred there, against 1 for all between
NEGLIGIBLE = 1e-5


class Levels(NamedTuple):
    """A level that is `start` at the first of some `steps`, the knots, and rises between them."""

    steps: np.ndarray
    start: float
    rises: np.ndarray
    covariance: np.ndarray  # of the rises
    dof: float

    @property
    def change(self) -> np.ndarray:
        return running_total(self.rises)

    @property
    def stderr(self) -> np.ndarray:
        """Of the change up to each knot."""
        variance = self.covariance.cumsum(0).cumsum(1).diagonal()
        return np.sqrt(np.append(0, np.maximum(variance, 0)))

    def within(self, lowest: float, highest: float) -> Levels:
        level = np.clip(self.start + self.change, lowest, highest)
        return self._replace(start=level[0], rises=np.diff(level))


def knots_of(steps: np.ndarray) -> Groups:
    """Runs of these ascending steps. They shorten towards each end, whose step stands alone."""
    place = Groups(steps).index
    if place[-1] < MOST_KNOTS:
        return Groups(place)
    angle = np.arccos(1 - 2 * place / place[-1]) / np.pi
    return Groups(np.ceil(angle * (MOST_KNOTS - 2)) + (place == place[-1]))


def fit_levels(steps: np.ndarray, means: np.ndarray, noise: np.ndarray, dof: float) -> Levels:
    """The posterior mean and covariance, given means from two steps or more.

    Args:
        steps, means, noise: Each group's step, mean and variance. The variances' scale is fitted.
        dof: The degrees of freedom that are left for that scale.
    """
    knots, centre = knots_of(steps), np.average(means, weights=1 / noise)
    precision = knots.sum(1 / noise)
    at, level = (knots.sum(x / noise) / precision for x in (steps, means - centre))
    within = np.sum((means - centre - level[knots.index]) ** 2 / noise)
    time, root, shares = (at - at[0]) / np.ptp(at), np.sqrt(precision), precision / precision.sum()

    # On these axes the noise and the walk are both independent, and the constant a is gone.
    centring = np.sqrt(shares)[:, None] * (np.eye(len(at)) - shares)
    walk, axes = np.linalg.eigh(centring @ np.minimum.outer(time, time) @ centring.T)
    walk, axes = walk[1:], axes[:, 1:]
    shapes, prior = _shapes(time)
    data, shapes = (level * root) @ axes, (shapes * root) @ axes

    # Rows are the walk's sizes and columns are shapes. Δ and the scale have Jeffreys's priors.
    left = 1 / (1 + np.outer(list(WALKS), walk))  # the share of each axis that the walk leaves
    information, score = left @ shapes.T**2, (left * data) @ shapes.T
    # Some shape fits a few means exactly, so the given variances count as one more residual.
    residual = 1 + np.maximum((within + left @ data**2)[:, None] - score**2 / information, 0)
    evidence = np.log(list(WALKS.values())) + np.log(left).sum(1) / 2
    chance = special.softmax(evidence[:, None] + np.log(prior) - dof / 2 * np.log(residual))

    size, shape = likely = np.nonzero(chance > NEGLIGIBLE)
    chance, information = chance[likely] / chance[likely].sum(), information[likely]
    error = chance * residual[likely] / dof
    trends, walked = left[size] * shapes[shape], 1 - left[size]
    fits = walked * data + trends * (score[likely] / information)[:, None]
    fit = chance @ fits
    covariance = (
        ((fits - fit).T * chance) @ (fits - fit)
        + (trends.T * (error / information)) @ trends
        + np.diag(error @ walked)
    )
    to_levels = axes / root[:, None]
    to_rises = np.diff(to_levels, axis=0)
    start, covariance = centre + to_levels[0] @ fit, to_rises @ covariance @ to_rises.T
    return Levels(at.round().astype(int), start, to_rises @ fit, covariance, dof)


def _shapes(time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shape (shapes, knots), and each one's prior weight. Centres lie on knots and between."""
    centres = np.interp(np.arange(2 * len(time) - 1) / 2, np.arange(len(time)), time)
    mass = np.gradient(centres)
    mass[[0, -1]] += AT_EACH_END
    shapes = np.tanh((time - centres[:, None]) / np.array(list(WIDTHS))[:, None, None] / 2)
    return shapes.reshape(-1, len(time)), np.outer(list(WIDTHS.values()), mass).ravel()
