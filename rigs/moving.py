"""Made-up runs in memory, whose policy moves by a known amount. They take milliseconds."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy import special

from reward_lens.measure.frame.run import Frame, Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import move
from reward_lens.record.schema import PROBES, SAMPLER_COLUMNS, UPDATES
from reward_lens.record.settings import Settings

SIZE = 8
SHAPES = {
    "no change": lambda t: 0 * t,
    "straight": lambda t: t,
    "S-shaped": lambda t: special.expit(12 * (t - 0.5)),
    "sudden": lambda t: 1.0 * (t > 0.4),
    "sudden and late": lambda t: 1.0 * (t > 0.85),
    "early plateau": lambda t: 1 - np.exp(-10 * t),
    "rise and fall": lambda t: np.sin(0.85 * np.pi * t),
}


class Moving:
    """One parameter θ moves a binary feature, `correct`, and a skewed one, `length`.

    Each prompt adds its own ease to θ. With a `pool`, the prompts recur in shuffled epochs.
    """

    def __init__(self, seed, shape, rise, steps, groups, pool=None, start=0.0, unequal=1.5):
        self.rng = rng = np.random.default_rng(seed)
        self.steps, self.batch, count = steps, groups * SIZE, steps * groups
        self.theta = start + rise * SHAPES[shape](np.linspace(0, 1, steps))
        distinct = pool or count
        eases = rng.normal(0, unequal, distinct)
        prompts = np.concatenate([rng.permutation(distinct) for _ in range(-(-count // distinct))])
        self.prompts = np.repeat(prompts[:count], SIZE)
        level = eases[self.prompts] + np.repeat(self.theta, self.batch)
        luck = rng.normal(size=len(level))
        correct = 1.0 * (rng.random(len(level)) < special.expit(level))
        self.features = {"correct": correct, "length": np.exp(level / 4 + luck / 2)}
        self.scores = correct - special.expit(level) + luck / 2  # ∂ log π / ∂θ

        every = eases if pool else unequal * special.ndtri((np.arange(2000) + 0.5) / 2000)
        ends = every + self.theta[[0, -1], None]
        means = {"correct": special.expit(ends), "length": np.exp(ends / 4 + 1 / 8)}
        self.exact = {name: np.diff(mean.mean(1))[0] for name, mean in means.items()}

    def probes(self, stride=1, chance=1.0, sketch=0.0, elsewhere=0.0):
        """First-order spans of one update at every `stride`, and longer ones in between.

        Args:
            chance: Of scoring a group that is tied on `correct`.
            sketch: The relative error that a span's rollouts share.
            elsewhere: How far each update moves parameters that no feature depends on.
        """
        rng, rows = self.rng, []
        marks = np.flatnonzero(np.arange(self.steps) % stride < 2)
        marks = np.union1d(marks, [self.steps - 1]).tolist()
        for start, stop in pairwise(marks):
            batch = slice(stop * self.batch, (stop + 1) * self.batch)
            change, other = self.theta[stop] - self.theta[start], elsewhere * (stop - start)
            delta = change * (1 + sketch * rng.normal()) * self.scores[batch]
            delta += other * rng.normal(size=self.batch)
            tied = np.ptp(self.features["correct"][batch].reshape(-1, SIZE), axis=1) == 0
            chances = np.where(tied, chance, 1.0)
            is_scored = np.repeat(rng.random(len(tied)) < chances, SIZE)
            rows.append(
                {
                    "start": start,
                    "step": stop,
                    "first_row": batch.start,
                    "distance": np.hypot(change, other),
                    "uncovered_share": 0.0,
                    "sketched_share": 0.01 if sketch else 1.0,
                    "chance": np.repeat(chances, SIZE),
                    "is_scored": is_scored,
                    "delta": delta * is_scored,
                }
            )
        return pa.Table.from_pylist(rows, PROBES)

    def run(self, probes=None, rounding=None):
        """`rounding` is the spread of a sampler's log-ratios, which shift no feature."""
        row = np.arange(len(self.prompts))
        columns = {
            "id": row,
            "step": row // self.batch,
            "group": row // SIZE,
            "prompt_digest": self.prompts,
            "advantage": 0.0 * row,
            **dict.fromkeys(("tokens", "truncated"), pa.nulls(len(row))),
            **{f"feature/{name}": values for name, values in self.features.items()},
        }
        frame = Frame(pa.table(columns), {0: Settings(sampled_apart=rounding is not None)})
        if probes is not None:
            frame = frame._replace(probes=probes)
        if rounding is not None:
            frame = frame._replace(updates=self._updates(rounding))
        return Run(frame)

    def _updates(self, rounding):
        shape = self.steps, self.batch
        log_ratios = self.rng.normal(-(rounding**2) / 2, rounding, shape)
        values = np.zeros(shape), log_ratios, np.ones(shape)
        given = {
            "step": 1 + np.arange(self.steps),
            "rollout_ids": list(np.arange(log_ratios.size).reshape(shape)),
            **{name: list(each) for name, each in zip(SAMPLER_COLUMNS, values, strict=True)},
        }
        return pa.table({f.name: given.get(f.name, pa.nulls(self.steps)) for f in UPDATES}, UPDATES)


def movement(run):
    return move(run, BatchMeans(run), run.probes)


def holds(estimate, exact):
    return estimate.low <= exact <= estimate.high


def classical(values, rate=0.05):
    """Whether a t-test of the first third of the groups against the last sees a change, and whether
    a test of the trend does."""
    means = values.reshape(-1, SIZE).mean(1)
    first, last, count = means[: len(means) // 3], means[-(len(means) // 3) :], len(means)
    if not (error := np.sqrt((first.var(ddof=1) + last.var(ddof=1)) / len(first))):
        return first[0] != last[0], False
    r = np.corrcoef(np.arange(count), means)[0, 1]
    return (
        abs(last.mean() - first.mean()) > special.stdtrit(2 * len(first) - 2, 1 - rate / 2) * error,
        abs(r) * np.sqrt((count - 2) / (1 - r**2)) > special.stdtrit(count - 2, 1 - rate / 2),
    )
