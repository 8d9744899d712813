"""A feature's curve and its total, which are one estimate: the total is where the curve ends."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from reward_lens.measure.movement.levels import Levels
from reward_lens.result import Result, table
from reward_lens.stats.estimates import Estimate, t_quantile


@dataclass(frozen=True, repr=False)
class Curve(Result):
    """The feature's mean at each of `steps`, and the error and 95% band of its change so far."""

    steps: tuple[int, ...] = ()
    level: tuple[float, ...] = ()
    change_stderr: tuple[float, ...] = ()
    change_low: tuple[float, ...] = ()
    change_high: tuple[float, ...] = ()

    def __str__(self) -> str:
        rows = zip(self.steps, self.level, self.change_stderr, strict=True)
        header = ("step", "level", "stderr of change")
        return table(header, [(step, f"{level:.6g}", f"{se:.2g}") for step, level, se in rows])

    def to_table(self) -> pa.Table:
        names = ("level", "change_stderr", "change_low", "change_high")
        return pa.table({"step": self.steps} | {name: getattr(self, name) for name in names})


def traced(
    levels: Levels, bounds: tuple[float, float], rival: Levels | None = None
) -> tuple[Curve, Estimate]:
    """The curve within the feature's `bounds`, and its total. The band also holds a `rival`'s."""
    width = bounds[1] - bounds[0]
    change = np.clip(levels.change, -width, width)
    # The change is often known far better than the level, so it is the level that gives way.
    start = np.clip(levels.start, bounds[0] - min(change[-1], 0), bounds[1] - max(change[-1], 0))
    change = np.clip(change, bounds[0] - start, bounds[1] - start)

    stderr, quantile = levels.stderr, t_quantile(0.975, levels.dof)
    low, high = change - quantile * stderr, change + quantile * stderr
    if rival:
        reach = t_quantile(0.975, rival.dof) * rival.stderr
        low, high = np.minimum(low, rival.change - reach), np.maximum(high, rival.change + reach)
        stderr = np.maximum(change - low, high - change) / quantile
    low, high = np.clip((low, high), -width, width)
    columns = levels.steps, np.clip(start + change, *bounds), stderr, low, high
    curve = Curve(*(tuple(column.tolist()) for column in columns))
    total = Estimate.of(change[-1], stderr[-1] ** 2, levels.dof)
    return curve, replace(total, low=curve.change_low[-1], high=curve.change_high[-1])
