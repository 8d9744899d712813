"""The report's figures, as SVG data URIs. They hold none of the user's text."""

import base64
import io
import threading
from collections.abc import Iterator, Sequence
from itertools import batched, cycle, groupby
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reward_lens.measure.diagnose.health import Health, Trace
from reward_lens.measure.frame.series import Series
from reward_lens.measure.movement.curve import Curve
from reward_lens.measure.reconcile.budget import FeatureClosure
from reward_lens.measure.reconcile.lande import Lande
from reward_lens.wording.health import SERIES

UP, DOWN, INK, GREY = "#b4531a", "#2563a8", "#1f2933", "#8793a1"
SOURCES = (DOWN, UP, "#2f855a", "#805ad5", "#b7950b", "#0f9bb0", "#d53f8c", INK)
MOST_POINTS = 1500
SMOOTH_POINTS = 40
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "reward-lens"}
_DRAWING = threading.Lock()  # the style is global, and the viewer draws on several threads


class Panel(NamedTuple):
    title: str
    meaning: str
    lines: list[tuple[Trace, str]]  # each with its colour


def health_panels(health: Health) -> Iterator[Panel]:
    """One for each series, and for each reward one for each column of sources."""
    for (name, column), own in groupby(
        health.shown, lambda t: (t.name, t.where and t.where.column)
    ):
        title, meaning = SERIES.get(name, (name, f"by {column}" if column else ""))
        for traces in batched(own, len(SOURCES), strict=False):
            yield Panel(title, meaning, list(zip(traces, SOURCES, strict=False)))


def health_chart(panel: Panel) -> str:
    """A running mean, over the range of the values so that no spike is smoothed away."""
    axes = _axes(3.4, 1.7)
    for trace, colour in panel.lines:
        series = trace.series.finite()
        if not trace.where and len(series.steps) > SMOOTH_POINTS:
            starts = np.arange(0, len(series.steps), 1 + len(series.steps) // 300)
            ends = [f.reduceat(series.values, starts) for f in (np.minimum, np.maximum)]
            steps, values = np.repeat(series.steps[starts], 2), np.ravel(ends, "F")
            axes.plot(steps, values, color=colour, alpha=0.3, linewidth=0.7)
        mark = "." if len(series.steps) < 12 else ""
        axes.plot(*series.binned(SMOOTH_POINTS), color=colour, linewidth=1.4, marker=mark)
    axes.set_xlabel("step", fontsize=8)
    return _uri(axes)


def series_chart(lines: Sequence[Series], unit: str = "step") -> str:
    """Each in its turn of the colours in SOURCES."""
    axes = _axes(5.2, 1.9)
    for series, colour in zip(lines, cycle(SOURCES)):
        axes.plot(*series.binned(2 * SMOOTH_POINTS), color=colour, linewidth=1.4, marker=".")
    axes.set_xlabel(unit, fontsize=8)
    return _uri(axes)


def curve_chart(curve: Curve) -> str:
    axes = _axes(3.4, 1.9)
    change = np.array(curve.level) - curve.level[0]
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.fill_between(
        curve.steps, curve.change_low, curve.change_high, color=DOWN, alpha=0.18, lw=0
    )
    axes.plot(curve.steps, change, color=DOWN, linewidth=1.5)
    axes.set_xlabel("step", fontsize=8)
    axes.set_ylabel("change", fontsize=8)
    return _uri(axes)


def waterfall_chart(budget: FeatureClosure, labels: dict[str, str]) -> str:
    """From the prediction, through each measured term, to what was observed."""
    terms = {labels[n]: t.total.value for n, t in budget.terms.items() if not (t.absent or t.zero)}
    ends = np.cumsum([budget.predicted, *terms.values()])
    axes = _axes(4.6, 0.6 + 0.24 * (len(terms) + 2))
    axes.barh("predicted", budget.predicted, color=GREY)
    colours = [UP if value > 0 else DOWN for value in terms.values()]
    axes.barh(list(terms), list(terms.values()), left=ends[:-1], color=colours)
    observed = budget.observed
    reach = observed.high - observed.value
    axes.barh(
        "observed",
        observed.value,
        xerr=reach if np.isfinite(reach) else None,
        color=INK,
        ecolor=GREY,
    )
    axes.vlines(ends, np.arange(len(ends)) - 0.4, np.arange(len(ends)) + 1.4, GREY, lw=0.6)
    axes.axvline(0, color=INK, linewidth=0.6)
    axes.use_sticky_edges = False
    axes.invert_yaxis()
    return _uri(axes)


def lande_chart(lande: Lande) -> str:
    predicted, observed = (points.ravel() for points in lande.points)
    shown = np.random.default_rng(0).permutation(len(predicted))[:MOST_POINTS]
    axes = _axes(4.6, 3.2)
    axes.plot(predicted[shown], observed[shown], ".", color=DOWN, alpha=0.35, markersize=4)
    ends = np.array([predicted.min(), predicted.max()])
    axes.plot(ends, ends, "--", color=GREY, linewidth=1, label="slope 1")
    axes.plot(ends, lande.slope.value * ends, color=UP, linewidth=1.4, label="fitted")
    axes.set_xlabel("predicted movement, in standard deviations", fontsize=8)
    axes.set_ylabel("observed movement", fontsize=8)
    axes.legend(fontsize=8, frameon=False)
    return _uri(axes)


def overlap_chart(pairs: Sequence[Any]) -> str:
    axes = _axes(4.6, 3.4)
    real = [pair.agreement for pair in pairs]
    axes.plot((0, 1), (0, 1), "--", color=GREY, linewidth=1)
    axes.plot([p.jaccard for p in pairs], real, "x", color=UP, label="rule overlap (Jaccard)")
    axes.plot([p.predicted for p in pairs], real, ".", color=DOWN, label="the banks' prediction")
    axes.set_xlabel("from the banks", fontsize=8)
    axes.set_ylabel("real agreement", fontsize=8)
    axes.legend(fontsize=8, frameon=False)
    return _uri(axes)


def _axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="tight").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=4)
    axes.ticklabel_format(scilimits=(-3, 5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_offset_text().set_fontsize(8)
    return axes


def _uri(axes: Axes) -> str:
    image, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    with _DRAWING, matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure.savefig(image, format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
