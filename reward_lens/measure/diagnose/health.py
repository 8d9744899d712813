"""The series that show how a run is going."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from reward_lens.measure.diagnose.changes import FEWEST_POINTS
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import Series
from reward_lens.measure.frame.slices import Slice
from reward_lens.record.schema import EVALUATION, REWARD
from reward_lens.result import Result, noted, table
from reward_lens.wording import health as wording

MOST_SOURCES = 24
PARTS = 4  # of the run, in the printed table
_ORDER = ("entropy", "kl", "grad_norm", "clip_fraction", "diversity", "truncated")


@dataclass(frozen=True)
class Trace:
    """One quantity's mean at each step where it is known, in one source or in all the data."""

    name: str
    where: Slice | None
    steps: tuple[int, ...]
    values: tuple[float, ...]

    @property
    def series(self) -> Series:
        return Series(np.array(self.steps), np.array(self.values))


@dataclass(frozen=True, repr=False)
class Health(Result):
    """`health["entropy"]` is a trace, and so is `health["reward/judge", source]`.

    Attributes:
        absent: What the record does not hold.
        scores: The evaluation metrics in which higher is better.
    """

    traces: tuple[Trace, ...]
    absent: tuple[str, ...]
    scores: tuple[str, ...]
    notes: tuple[str, ...]

    def __getitem__(self, key: str | tuple[str, Slice]) -> Trace:
        wanted = (key, None) if isinstance(key, str) else key
        for trace in self.traces:
            if (trace.name, trace.where) == wanted:
                return trace
        names = ", ".join(dict.fromkeys(trace.name for trace in self.traces))
        raise KeyError(f"No series {key!r}. This run has: {names}.")

    @property
    def shown(self) -> list[Trace]:
        """Without the side statistics of evaluations, of which TRL logs over a dozen."""
        return [
            t for t in self.traces if t.name in self.scores or not t.name.startswith(EVALUATION)
        ]

    def __str__(self) -> str:
        steps = np.unique([step for trace in self.shown for step in trace.steps])
        parts = [(p[0], p[-1]) for p in np.array_split(steps, PARTS) if len(p)]
        rows = [
            (f"  {t.where}" if t.where else t.name, *(_mean(t.series, *part) for part in parts))
            for t in self.shown
        ]
        return noted(self.notes, table(("steps", *(f"{a} to {b}" for a, b in parts)), rows))

    def to_table(self) -> pa.Table:
        """A row for each value. `source` is null for all the data."""
        rows = [
            {"name": t.name, "source": t.where and str(t.where), "step": step, "value": value}
            for t in self.traces
            for step, value in zip(t.steps, t.values, strict=True)
        ]
        kinds = {"name": "string", "source": "string", "step": "int64", "value": "float64"}
        return pa.Table.from_pylist(rows, pa.schema(kinds))


def health_of(run: Run) -> Health:
    found: dict[tuple[str, Slice | None], Series] = {}
    for name, scores in zip(run.rewards, run.scores.T, strict=True):
        series = Series(run.rows["step"].to_numpy(), scores)
        found[REWARD + name, None] = series.finite().by_step()
        for source, members in list(run.sources.items())[:MOST_SOURCES]:
            found[REWARD + name, source] = (
                series.where(members[run.groups.index]).finite().by_step()
            )
    own = {"diversity": Series(run.steps[run.by_step.index], run.diversity)}
    if "truncated" in run.names:
        own["truncated"] = Series(run.rows["step"].to_numpy(), run.column("truncated"))
    known = run.metrics | {name: series.finite().by_step() for name, series in own.items()}
    evaluations = [name for name in known if name.startswith(EVALUATION)]
    found |= {(name, None): known[name] for name in (*_ORDER, *evaluations) if name in known}
    traces = tuple(
        Trace(name, where, tuple(steps.tolist()), tuple(values.tolist()))
        for (name, where), (steps, values) in found.items()
        if len(steps)
    )
    absent = [name for name in _ORDER if all(trace.name != name for trace in traces)]
    absent += [] if evaluations else ["evaluation"]
    notes = [wording.absent(absent, run.settings.trainer)] if absent else []
    if run.scored_metrics and all(len(known[n].steps) < FEWEST_POINTS for n in run.scored_metrics):
        notes.append(wording.few_evaluations(FEWEST_POINTS))
    return Health(traces, tuple(absent), tuple(run.scored_metrics), tuple(notes))


def _mean(series: Series, first: int, last: int) -> str:
    values = series.values[(series.steps >= first) & (series.steps <= last)]
    return f"{values.mean():.3g}" if len(values) else "-"
