"""Learn the cells that best tell the actors' actions apart."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from reward_lens.rules.episodes.actors import Actor
from reward_lens.rules.episodes.task import Task
from reward_lens.rules.policy.symbolizers import Lookup, Tree, frozen

MOST_DIRECTIONS = 96
WIDEST_OBLIQUE = 32  # a longer sum is no longer a readable condition


def logit_directions(actors: Sequence[Actor], visited: Sequence[np.ndarray]) -> np.ndarray:
    """The axes, then least-squares fits of the gap between two of an actor's scores."""
    width, fits = visited[0].shape[1], []
    for actor, states in zip(actors, visited if width <= WIDEST_OBLIQUE else (), strict=False):
        scores, centred = actor.scores(states), (states - states.mean(0)).astype(float)
        finite = np.isfinite(scores)
        scores = np.where(finite, scores, scores[finite].min())
        shares = np.bincount(scores.argmax(1), minlength=scores.shape[1]) / len(scores)
        for a, b in combinations(np.argsort(-shares, kind="stable")[:3], 2):
            first, second = scores[:, a], scores[:, b]
            fit: np.ndarray = np.linalg.lstsq(centred, first - second)[0]
            if (effect := np.abs(fit) * centred.std(0)).any():
                fits.append((-shares[b], fit / fit[effect.argmax()]))
    common = [fit for _, fit in sorted(fits, key=lambda pair: pair[0])[:MOST_DIRECTIONS]]
    rounded = [[_rounded(w, 3) for w in fit] for fit in common]
    return np.array(np.eye(width).tolist() + rounded)


def fit_tree(
    states: np.ndarray, labels: np.ndarray, weights: np.ndarray, directions: np.ndarray, cells: int
) -> Tree:
    """Split by the weighted Gini impurity of the actors' actions, `labels`, with a row for each.

    The numbers are rounded, so that a printed condition is exactly the one that is applied.
    """
    if cells < 2:
        return Tree(frozen(directions[:1].tolist()), ())
    # Half of the say is shared equally, so that a poor actor's bank is faithful too.
    say, onehot = np.sqrt(weights + 1 / len(weights)), np.eye(labels.max() + 1, dtype=np.float32)
    targets = np.hstack([onehot[row] * share for row, share in zip(labels, say, strict=True)])
    fitted = DecisionTreeRegressor(max_leaf_nodes=cells, min_samples_leaf=20, random_state=0)
    tree = fitted.fit(states @ directions.T, targets).tree_
    is_split = tree.children_left >= 0
    splits_so_far, leaves_so_far = is_split.cumsum(), (~is_split).cumsum()
    number = np.where(is_split, splits_so_far - 1, -leaves_so_far).tolist()
    features: np.ndarray = np.append(tree.feature[is_split], 0)
    used, direction = np.unique(features, return_inverse=True)
    exact = -1 - np.array(number)[fitted.apply(states @ directions.T)]
    for digits in (4, 6, 8, 17):  # the fewest that leave the cells nearly as they were
        splits = zip(
            direction[:-1].tolist(),
            (_rounded(threshold, digits) for threshold in tree.threshold[is_split]),
            (number[node] for node in tree.children_left[is_split]),
            (number[node] for node in tree.children_right[is_split]),
            strict=True,
        )
        rounded = Tree(frozen(directions[used].tolist()), tuple(splits))
        found = rounded(states)
        if np.mean(found == exact) > 0.99 and len(np.unique(found)) == rounded.cells:
            break
    return rounded


def fit_lookup(
    task: Task, actors: Sequence[Actor], states: np.ndarray, weights: np.ndarray, cells: int
) -> Lookup:
    """Group the states in which the actors act alike. A rare pattern joins the nearest other."""
    first, count = int(task.observation_space.start), int(task.observation_space.n)
    every = np.arange(first, first + count, dtype=np.float32)[:, None]
    acts = np.column_stack([actor(every) for actor in actors])
    patterns, pattern = np.unique(acts, axis=0, return_inverse=True)
    visits = np.bincount(pattern.ravel()[states[:, 0].astype(int) - first], minlength=len(patterns))
    kept = patterns[np.argsort(-visits, kind="stable")[: min(cells, np.count_nonzero(visits))]]
    distance = (acts[:, None] != kept) @ (weights + 1e-6)
    return Lookup(first, tuple(distance.argmin(1).tolist()))


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
