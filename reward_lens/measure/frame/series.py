"""Numbers by step, and the metrics of a record in that form."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.frame.blocks import floats

NEW_DATA = "new_data"  # marks, for the live checks, a step at which another source took over


class Series(NamedTuple):
    """Values in order of their steps, which may repeat."""

    steps: np.ndarray
    values: np.ndarray

    @property
    def span(self) -> tuple[int, int]:
        return int(self.steps[0]), int(self.steps[-1])

    def where(self, chosen: np.ndarray | slice) -> Series:
        return Series(self.steps[chosen], self.values[chosen])

    def finite(self) -> Series:
        return self.where(np.isfinite(self.values))

    def negated(self) -> Series:
        return Series(self.steps, -self.values)

    def by_step(self) -> Series:
        """The mean at each step. The steps may come in any order."""
        steps, index, counts = np.unique(self.steps, return_inverse=True, return_counts=True)
        return Series(steps, np.bincount(index, self.values) / counts)

    def binned(self, most: int) -> Series:
        """At most this many means of neighbouring values, each at its last step."""
        if len(self.steps) <= most:
            return self
        bounds = np.arange(most + 1) * len(self.steps) // most
        means = np.add.reduceat(self.values, bounds[:-1]) / np.diff(bounds)
        return Series(self.steps[bounds[1:] - 1], means)


EMPTY = Series(np.zeros(0, np.int64), np.zeros(0))


def metrics_of(metrics: pa.Table, updates: pa.Table) -> dict[str, Series]:
    """Each that was measured at all. NaN is a value that was not a number, and not an unknown."""
    # The fp16 scaler skips an update whose gradient overflows, as a matter of course.
    applied = updates.select(["step", "grad_norm", "clip_fraction"]).filter(
        pc.invert(updates["skipped"].fill_null(False))
    )
    tables = {name: applied.select(["step", name]) for name in ("grad_norm", "clip_fraction")}
    for name in pc.unique(metrics["name"]).to_pylist():
        tables[name] = metrics.filter(pc.equal(metrics["name"], name)).select(["step", "value"])
    known = {name: table.drop_null() for name, table in tables.items()}
    found = {name: Series(t[0].to_numpy(), floats(t[1])).by_step() for name, t in known.items()}
    return {name: series for name, series in found.items() if not np.isnan(series.values).all()}
