"""Tests of whether a series ends lower than it once stood, and of where in the data it does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
from scipy import special

from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import Series
from reward_lens.measure.frame.slices import Slice
from reward_lens.stats.arithmetic import divide, running_total
from reward_lens.stats.groups import Groups

FEWEST_UNITS = 6  # on each side of a comparison
FEWEST_POINTS = 4  # of a trend
MOST_POINTS = 24
LAX = 0.5  # a rate at which only the size of a change counts
LIKELY = 1.65  # standard errors

# Where stretches begin and end, as shares of the steps. They are finer near both ends.
_CUTS = np.array([0, 1, 2, 4, 8, 16, 24, 32, 40, 44, 46, 47, 47.6]) / 48
_TRIPLES = np.array(list(combinations_with_replacement(range(len(_CUTS)), 3)))
_CHI2_MEDIAN = 0.455


@dataclass(frozen=True)
class Change:
    """Means over an earlier and a final stretch of steps. `since` is when they began to part."""

    before: float
    after: float
    earlier: tuple[int, int]
    later: tuple[int, int]
    since: int
    strength: float  # in standard errors

    @classmethod
    def between(cls, series: Series, earlier: slice, final: int, strength: float) -> Change:
        """For a fall from the values in `earlier` to those from `final` on."""
        steps, values = series
        level = (2 * values[earlier].mean() + values[final:].mean()) / 3
        # The running sum peaks where the series leaves its earlier level for good.
        onset = earlier.start + 1 + int(np.cumsum(values[earlier.start : -1] - level).argmax())
        first = series.where(slice(earlier.start, min(earlier.stop, onset)))
        second = series.where(slice(max(final, onset), None))
        return cls(
            before=float(first.values.mean()),
            after=float(second.values.mean()),
            earlier=first.span,
            later=second.span,
            since=int(steps[onset]),
            strength=float(strength),
        )

    @property
    def steps(self) -> tuple[int, int]:
        return self.since, self.later[1]

    def negated(self) -> Change:
        return replace(self, before=0 - self.before, after=0 - self.after)


def fall(series: Series, rate: float, least: float = 0.0) -> Change | None:
    """The clearest fall of over `least`, from any stretch to a final one, among many units.

    The units, such as groups, are taken to be independent but for what a step's own have in common.
    Bonferroni's bound holds the chance of a false one to `rate`.
    """
    steps, values = series = series.finite()
    if (count := len(values)) < 2 * FEWEST_UNITS:
        return None
    by_step = Groups(steps)
    triples = np.unique(by_step.bounds[(_CUTS * len(by_step)).astype(int)][_TRIPLES], axis=0)
    start, stop, final = triples.T
    start, stop, final = triples[np.minimum(stop - start, count - final) >= FEWEST_UNITS].T
    if not len(start):
        return None
    centred = values - values.mean()
    totals = running_total(np.column_stack([np.ones(count), centred, centred**2]))
    early, late = totals[stop] - totals[start], totals[-1] - totals[final]
    drop = early[:, 1] / early[:, 0] - late[:, 1] / late[:, 0]
    # Welch's variance fails where a stretch happens not to vary, and the pooled where it is skewed.
    welch = _variance(early) / early[:, 0] + _variance(late) / late[:, 0]
    pooled = _variance(early + late) * (1 / early[:, 0] + 1 / late[:, 0])
    t = divide(drop, np.sqrt(np.maximum(welch, pooled) * _clustering(values, by_step)))
    is_clear = special.stdtr(early[:, 0] + late[:, 0] - 2, -t) < rate / len(t)
    if not (is_clear := is_clear & (drop > max(least, 1e-6 * np.abs(values).max()))).any():
        return None
    best = np.where(is_clear, t, 0).argmax()
    return Change.between(series, slice(start[best], stop[best]), final[best], t[best])


def rise(series: Series, rate: float, least: float = 0.0) -> Change | None:
    change = fall(series.negated(), rate, least)
    return change and change.negated()


def gain(series: Series) -> Change | None:
    """From the first third to the last, if it is likelier a rise than noise.

    It is lenient, since it only serves to explain or to sharpen another finding.
    """
    series = series.finite()
    if (third := len(series.steps) // 3) < 2:
        return None
    early, late = series.where(slice(third)), series.where(slice(-third, None))
    before, after = float(early.values.mean()), float(late.values.mean())
    noise = np.sqrt((early.values.var(ddof=1) + late.values.var(ddof=1)) / third)
    if after - before <= max(LIKELY * noise, 1e-6 * abs(before)):
        return None
    strength = float(divide(np.array(after - before), noise, np.inf))
    return Change(before, after, early.span, late.span, late.span[0], strength)


def decline(series: Series, rate: float, least: float = 0.0) -> Change | None:
    """As `fall`, for a few points whose noise shows only around a fitted slope or drop."""
    series = series.finite().binned(MOST_POINTS)
    count, found = len(series.values), []
    starts = [s for s in sorted({0, count // 4, count // 2}) if count - s >= FEWEST_POINTS]
    for start in starts:
        values = series.values[start:]
        size = len(values)
        shapes = np.vstack([np.arange(size), np.triu(np.ones((size, size)))[1:]])
        shapes -= shapes.mean(1, keepdims=True)
        centred = values - values.mean()
        r = divide(shapes @ centred, np.linalg.norm(shapes, axis=1) * np.linalg.norm(centred))
        t = -r * np.sqrt((size - 2) / np.maximum(1 - r**2, 1e-12))
        # The slope has half of the rate, and the drops share the rest. A drop that fits exactly
        # is no evidence, since scores on a small set often repeat.
        shares = np.append(1, np.full(size - 1, 1 / (size - 1))) / 2 / len(starts)
        is_exact = (np.arange(size) > 0) & (r**2 > 1 - 1e-9) & (size < 2 * FEWEST_POINTS)
        is_clear = special.stdtr(size - 2, -t) < rate * shares
        for shape in np.flatnonzero(is_clear & ~is_exact).tolist():
            ends = max(1, size // 5)
            stop, final = (start + shape,) * 2 if shape else (start + ends, count - ends)
            found.append(Change.between(series, slice(start, stop), final, t[shape]))
    large = (change for change in found if change.before - change.after > least)
    return max(large, key=lambda change: change.strength, default=None)


def exceeds(flags: np.ndarray, share: float, rate: float) -> bool:
    """Whether more than this share of independent units are flagged, beyond chance.

    A unit may be partly flagged, which only makes the test stricter.
    """
    if not len(flags) or flags.mean() <= share:
        return False
    return bool(special.betainc(flags.sum(), len(flags) - flags.sum() + 1, share) < rate)


def located(
    run: Run, test: Callable[[np.ndarray, float], Change | None], rate: float
) -> dict[Slice | None, Change]:
    """Try a test of some groups on the whole run and on each source, and say where it holds."""
    whole = test(np.ones(len(run.groups), bool), rate / (1 + bool(run.sources)))
    found = {}
    for source, members in run.sources.items():
        change = test(members, rate / 2 / len(run.sources))
        if change and not (whole and test(~members, LAX)):
            found[source] = change
    if found:
        return {s: found[s] for s in clearest({s: change.strength for s, change in found.items()})}
    return {None: whole} if whole else {}


def clearest(strengths: Mapping[Slice, float]) -> list[Slice]:
    """Columns overlap, so keep the slices of the one that shows a fault best."""
    ranked = sorted(strengths, key=lambda source: -strengths[source])
    return [source for source in ranked if source.column == ranked[0].column]


def _variance(totals: np.ndarray) -> np.ndarray:
    count, total, squares = totals.T
    return np.maximum(squares - total**2 / count, 0) / (count - 1)


def _clustering(values: np.ndarray, by_step: Groups) -> float:
    """How much more neighbouring steps differ than their units imply, as with unshuffled data."""
    if len(by_step) < 2 * FEWEST_POINTS or not (within := np.sum(by_step.centre(values) ** 2)):
        return 1.0
    expected = within / (len(values) - len(by_step)) / by_step.sizes
    jumps = np.diff(by_step.mean(values)) ** 2 / (expected[1:] + expected[:-1])
    return max(1.0, float(np.median(jumps)) / _CHI2_MEDIAN)
