"""Effect: how far each feature's mean moved, by the best route that the record supports."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from reward_lens.measure.frame.probes import Probe
from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.paired import PairedSpans
from reward_lens.measure.movement.routes import FeatureMovement, Routes
from reward_lens.result import PerFeature, arrow_table, noted, table
from reward_lens.stats.estimates import Estimate
from reward_lens.wording.notes import say

Route = Literal["auto", "batch"]
MOSTLY_SCORED = 0.5  # of a probed batch
FEWEST_TRUSTED = 0.9  # of the spans, where they alone give the total


@dataclass(frozen=True, repr=False)
class Movement(PerFeature[FeatureMovement]):
    start: int
    stop: int

    def __str__(self) -> str:
        header = ("feature", f"moved, steps {self.start} to {self.stop}", "route", "batch alone")
        rows = [(name, f.total, f.route, f.batch) for name, f in self.items()]
        return noted(self.notes, table(header, rows))

    def to_table(self) -> pa.Table:
        return arrow_table(
            {"feature": name, "moved": f.total, "route": f.route, "batch": f.batch}
            for name, f in self.items()
        )


def move(
    run: Run,
    means: BatchMeans,
    probes: Sequence[Probe],
    pushes: Callable[[int], dict[str, Estimate]] | None = None,
) -> Movement:
    """`pushes` gives each reward's push on the feature in a column."""
    routes = [Routes(run, means, i) for i in range(len(run.names))]
    start, stop = run.steps[[0, -1]].tolist()
    if (reason := _why_batch_alone(run, probes)) is not None:
        moved = [feature.by_batch() for feature in routes]
        notes = [say("batch_alone_drifting" if run.states_drift else "batch_alone", reason=reason)]
    elif run.states_drift:
        paired, stop = PairedSpans(run, probes), probes[-1].stop
        moved = [feature.summed(paired) for feature in routes]
        notes = [say("fixed_states")]
    else:
        paired = PairedSpans(run, probes)
        moved = [feature.combined(paired) for feature in routes]
        notes = list(_paired_notes(run, probes, moved))
    if stop < run.steps[-1]:  # no run measures its last batch's updates
        late = np.count_nonzero(run.updates.steps > stop)
        notes.append(say("unmeasured", count=late, step=stop))
    notes += _sampler_notes(run)
    if pushes:
        moved = [replace(each, by_reward=pushes(i)) for i, each in enumerate(moved)]
    features = dict(zip(run.names, moved, strict=True))
    return Movement(features, (*notes, *run.notes), start, stop)


def _why_batch_alone(run: Run, probes: Sequence[Probe]) -> str | None:
    """None if the probes can be used. Where the states drift they must serve for the whole run."""
    if len(run.steps) < 2:
        return say("one_batch")
    if not probes:
        return run.settings.no_probes or ""
    if run.updates.mismatch and run.importance is None:
        return say("cannot_weight")
    if run.states_drift:
        if np.mean([probe.flag is None for probe in probes]) < FEWEST_TRUSTED:
            return say("spans_too_long")
        lengths, last = [probe.stop - probe.start for probe in probes], probes[-1].stop
        # A run that is stopped early ends part of the way through a span.
        if sum(lengths) < last - run.steps[0] or run.steps[-1] - last > max(lengths):
            return say("spans_apart")
    return None


def _sampler_notes(run: Run) -> Iterator[str]:
    """Whose movement it is, if another engine sampled."""
    if run.importance is not None:
        yield say("sampler_weighted")
    elif run.updates.mismatch:
        yield say("sampler_too_far")
    elif any(settings.sampled_apart for settings in run.every_setting):
        yield say("sampler_unknown")


def _paired_notes(
    run: Run, probes: Sequence[Probe], moved: Sequence[FeatureMovement]
) -> Iterator[str]:
    if long := sum(probe.flag == "too long" for probe in probes):
        yield say("some_too_long", count=long, spans=len(probes))
    if (scored := np.mean([probe.is_scored.mean() for probe in probes])) < MOSTLY_SCORED:
        yield say("few_scored", share=scored)
    if (share := max(probe.uncovered_share for probe in probes)) > 1e-6:
        yield say("unscored", share=share)
    if any(settings.truncated_sampling for settings in run.every_setting):
        yield say("truncated_sampling")
    if disputed := [n for n, f in zip(run.names, moved, strict=True) if f.route == "disputed"]:
        yield say("disputed", features=", ".join(disputed))
    if any(settings.dropout for settings in run.every_setting):
        yield say("dropout")
