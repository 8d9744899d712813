"""Effect: how far each feature's mean moved, by the best route that the record supports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from reward_lens.errors import InputError
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.reconcile.forces import Forces, measure_forces
from reward_lens.measure.loading import load
from reward_lens.measure.movement.paired import PairedSpans, Probe, read_probes
from reward_lens.measure.movement.routes import FeatureMovement, Routes
from reward_lens.measure.frame.run import Features, Run
from reward_lens.record import RecordLike
from reward_lens.result import PerFeature, noted, require_choice, table

Route = Literal["auto", "batch"]
FEWEST_TRUSTED = 0.9  # of a control run's spans


@dataclass(frozen=True, repr=False)
class Movement(PerFeature[FeatureMovement]):
    start: int
    stop: int

    def __str__(self) -> str:
        header = ("feature", f"moved, steps {self.start} to {self.stop}", "route", "batch alone")
        rows = [(name, f.total, f.route, f.batch) for name, f in self.items()]
        return noted(self.notes, table(header, rows))


def movement(record: RecordLike, features: Features = None, route: Route = "auto") -> Movement:
    """Estimate how far each feature's mean under the policy moved.

    Args:
        route: "auto" combines the probes with the batch means. "batch" ignores the probes.
    """
    require_choice("route", route, ("auto", "batch"))
    run = load(record, features)
    if len(run.steps) < 2:
        raise InputError("Movement needs samples from two steps or more, and this record has one.")
    probes = read_probes(run) if route == "auto" else []
    return move(run, BatchMeans(run), probes, measure_forces(run, probes))


def move(run: Run, means: BatchMeans, probes: Sequence[Probe], forces: Forces | None) -> Movement:
    routes = [Routes(run, means, i) for i in range(len(run.names))]
    start, stop = run.steps[[0, -1]].tolist()
    if (reason := _why_batch_alone(run, probes)) is not None:
        moved = [feature.by_batch() for feature in routes]
        caveat = ", which also move when the policy reaches other states" * run.is_control
        notes = [f"Movement comes from batch means alone{caveat}. {reason}".strip()]
    elif run.is_control:
        paired, stop = PairedSpans(run, probes), probes[-1].stop
        moved = [feature.summed(paired) for feature in routes]
        notes = [
            "Movement holds the state distribution fixed: each span is the change in what the "
            "policy does in the states of the buffer that ends it. The batch route does not."
        ]
    else:
        paired = PairedSpans(run, probes)
        moved = [feature.combined(paired) for feature in routes]
        notes = list(_paired_notes(run, probes, moved))
    if late := np.count_nonzero(run.updates.steps > stop):
        notes.append(f"The {late} update(s) after step {stop} are unmeasured.")
    if forces:
        moved = [replace(each, by_reward=forces.by_reward(i)) for i, each in enumerate(moved)]
    features = dict(zip(run.names, moved, strict=True))
    return Movement(features, (*notes, *run.notes), start, stop)


def _why_batch_alone(run: Run, probes: Sequence[Probe]) -> str | None:
    """None if the probes can be used. In a control run they must serve for all of it."""
    if len(run.steps) < 2:
        return "It takes two batches."
    if not probes:
        return run.config.get("no_probes") or ""
    if run.is_control:
        if np.mean([probe.flag is None for probe in probes]) < FEWEST_TRUSTED:
            return "The spans were too long for the paired route. Lower probe_every."
        lengths, last = [probe.stop - probe.start for probe in probes], probes[-1].stop
        # A run that is stopped early ends part of the way through a span.
        if sum(lengths) < last - run.steps[0] or run.steps[-1] - last > max(lengths):
            return "The probed spans leave gaps, as after loading a model."
    return None


def _paired_notes(
    run: Run, probes: Sequence[Probe], moved: Sequence[FeatureMovement]
) -> Iterator[str]:
    if long := sum(probe.flag == "too long" for probe in probes):
        yield (
            f"In {long} of {len(probes)} probed spans the policy moved too far for the paired "
            "route, so batch means stand in there. A smaller probe_every shortens them."
        )
    if (share := max(probe.uncovered_share for probe in probes)) > 1e-6:
        yield (
            f"Parameters that the probe cannot score held up to {share:.2%} of a span's squared "
            "update. Batch means stand in where that is above 1%, and the budget leaves them out."
        )
    if run.config["truncated_sampling"]:
        yield (
            "Sampling was truncated (top-k, top-p or min-p), so the paired spans hold the kept "
            "tokens fixed. Totals and curves come from batch means."
        )
    if disputed := [n for n, f in zip(run.names, moved, strict=True) if f.route == "disputed"]:
        yield (
            f"The two routes disagree on {', '.join(disputed)}, so the interval covers both. "
            "Prompts or rewards that change during the run move batch means, but not the policy."
        )
    if run.config["dropout"]:
        yield (
            "Dropout was on while sampling and the probes score without it, so the paired route "
            "is approximate. With the model's dropout at 0 it is exact."
        )
