"""The analyses, in a process of their own so that they never hold up a page."""

import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import parent_process
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reward_lens.measure import Analysis, Comparison, Examination
from reward_lens.record.schema import REWARD
from reward_lens.report import charts
from reward_lens.report.page import report_page

Place = tuple[Path, int]  # a record's folder and branch

_analyses: dict[Place, Analysis] = {}
_open: Callable[[Place], Analysis]


class Findings(NamedTuple):
    """`values` has each feature for each rollout, and `charts` its curve."""

    result: Examination
    values: dict[str, np.ndarray]
    charts: dict[str, str]


def begin(opener: Callable[[Place], Analysis]) -> None:
    global _open
    _open = opener
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_server, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)


def findings(place: Place) -> Findings:
    analysis = _latest(place)
    result, run = analysis.diagnose(), analysis.run
    moved = result.reconciliation.movement
    own = [] if analysis.record.is_control else [n for n in run.names if not n.startswith(REWARD)]
    return Findings(
        result,
        {name: run.column(name).astype(np.float32) for name in own},
        {
            name: charts.curve_chart(f.curve)
            for name, f in moved.items()
            if f.total.stderr and f.curve.steps
        },
    )


def report(place: Place) -> str:
    return report_page(_latest(place))


def comparison(before: Place, after: Place | None) -> Comparison:
    """A record alone is split at its last resume."""
    if after is None:
        return Analysis.compare(*_latest(before).halves())
    return _latest(before).compare(_latest(after))


def _end_with_server() -> None:
    if server := parent_process():
        server.join()
        os._exit(0)


def _latest(place: Place) -> Analysis:
    if place not in _analyses:
        _analyses[place] = _open(place)
    elif (old := _analyses[place]).record.has_changed():
        old.refresh()
    return _analyses[place]
