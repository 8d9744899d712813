"""One rank's scores of a fresh batch, gathered from whichever passes give them."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from reward_lens.probe.scores import Tally
from reward_lens.probe.sketch import Sketch

Flags = np.ndarray | bool  # for each rollout of a pass, or for all


class Sheet:
    """Has a matrix for each sketch that meets at the batch: the last span's and the next's.

    The last span needs the scores of the distribution that was sampled. The next, whose sketch is
    `opening`, needs those that the loss trains on.

    Attributes:
        ids: Its rollouts, in order.
        is_scored: Which of them have their scores as sampled. The others' rows are zero.
        chance: That each had of being scored.
    """

    def __init__(
        self, rollouts: int, sketches: Sequence[Sketch], opening: Sketch | None = None
    ) -> None:
        self.matrices = {sketch: sketch.zeros(rollouts) for sketch in sketches}
        self.ids: list[int] = []
        self.is_scored, self.chance = np.zeros(rollouts, bool), np.ones(rollouts)
        self._opening, self._offered = opening, 1.0
        self._passed, self._is_trained = np.zeros((2, rollouts), bool)
        self._heard: set[str] = set()
        self._missed: set[str] = set()

    def rows_of(self, ids: Sequence[int]) -> np.ndarray:
        """−1 for a rollout of an older batch."""
        places = {rollout: row for row, rollout in enumerate(self.ids)}
        return np.array([places.get(rollout, -1) for rollout in ids])

    def expect(self, rows: np.ndarray, are_sound: Flags, as_sampled: Flags = True) -> None:
        """Count these rows as having been through a pass of the loss."""
        self._passed[rows[rows >= 0]] = True
        self._is_trained[rows[(rows >= 0) & are_sound]] = True
        self.is_scored[rows[(rows >= 0) & are_sound & as_sampled]] = True

    def put_trained(
        self, rows: np.ndarray, tally: Tally, are_sound: Flags, as_sampled: Flags
    ) -> None:
        """From a pass of the loss, which may not have scored every rollout as it was sampled."""
        self.expect(rows, are_sound, as_sampled)
        taken = (rows >= 0) & are_sound
        self._copy(rows, tally, taken & as_sampled, taken)

    def put(self, rows: np.ndarray, tally: Tally) -> None:
        """From a scoring pass."""
        self.is_scored[rows] = True
        self._copy(rows, tally, np.ones(len(rows), bool), ~self._is_trained[rows])

    def draw_more(self, share: float, seed: int) -> np.ndarray:
        """Choose rollouts for a pass of their own: on average, at most this `share` of the batch.

        Where a batch feeds several updates, the first takes a random part of it. That part stands
        for the rest, unless all can be afforded.
        """
        count, offered = len(self.is_scored), self._passed
        if np.sum(~self.is_scored) <= share * count or not offered.any():
            offered = np.ones(count, bool)
        (silent,) = np.nonzero(offered & ~self.is_scored)
        chance = min(1.0, share * count / max(len(silent), 1))
        self.chance[:] = self._offered = offered.mean()
        self.chance[silent] *= chance
        ticks = np.floor(np.random.default_rng(seed).random() + chance * np.arange(len(silent) + 1))
        return silent[np.diff(ticks) > 0]

    @property
    def stands_for(self) -> np.ndarray:
        """How many rollouts each row of the opening matrix stands for."""
        return np.where(self._is_trained, 1 / self._offered, self.is_scored / self.chance)

    def uncovered(self, sketch: Sketch) -> list[str]:
        """The parameters whose scores the passes did not give in full."""
        covered = self._heard - self._missed
        return [name for name in sketch.blocks if name not in covered]

    def scores(self, sketch: Sketch) -> Tensor:
        """With zeros for those parameters. Shape (rollouts, coordinates)."""
        for name in self.uncovered(sketch):
            self.matrices[sketch][:, sketch.blocks[name].place] = 0
        return self.matrices[sketch]

    def _copy(
        self, rows: np.ndarray, tally: Tally, closing: np.ndarray, opening: np.ndarray
    ) -> None:
        for sketch, scores in tally.matrices.items():
            for place in np.flatnonzero(opening if sketch is self._opening else closing).tolist():
                self.matrices[sketch][int(rows[place])] = scores[place]
        self._heard |= tally.heard
        self._missed |= tally.missed
