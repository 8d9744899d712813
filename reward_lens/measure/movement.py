"""Effect: how far each feature's mean moved, by the paired route and the batch route."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import numpy as np

from reward_lens.errors import InputError
from reward_lens.measure.batch import BatchMeans
from reward_lens.measure.curve import Changes, Curve, Fit
from reward_lens.measure.forces import Forces, measure_forces
from reward_lens.measure.loading import load
from reward_lens.measure.paired import PairedSpans, Probe, read_probes
from reward_lens.measure.run import Features, Run
from reward_lens.measure.stats import (
    UNKNOWN,
    ZERO,
    Estimate,
    running_total,
    satterthwaite,
    t_quantile,
)
from reward_lens.record import RecordLike
from reward_lens.result import PerFeature, Result, bullets, require_choice, sections, table

Route = Literal["auto", "batch"]
DISAGREEMENT_RATE = 0.01  # how often a run's routes are said to disagree when they do not
FEWEST_TRUSTED = 0.9  # of a control run's spans


@dataclass(frozen=True, repr=False)
class Span(Result):
    """z(θ_stop) − z(θ_start). A `flag` says why the estimate is not to be trusted."""

    start: int
    stop: int
    change: Estimate
    flag: str | None

    def __str__(self) -> str:
        flag = f" ({self.flag})" if self.flag else ""
        return f"steps {self.start} to {self.stop}: {self.change}{flag}"


class Spans(Sequence[Span]):
    """Builds each span when it is asked for, as a long run has very many."""

    def __init__(self, changes: Changes, dof: np.ndarray, flags: Sequence[str | None]) -> None:
        self._changes, self._dof, self._flags = changes, dof, flags

    def __len__(self) -> int:
        return len(self._flags)

    @overload
    def __getitem__(self, index: int) -> Span: ...
    @overload
    def __getitem__(self, index: slice) -> list[Span]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, stop, value, variance = (column[index] for column in self._changes)
        change = Estimate.of(value, variance, self._dof[index])
        return Span(int(start), int(stop), change, self._flags[index])

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


@dataclass(frozen=True, repr=False)
class FeatureMovement(Result):
    """How far one feature's mean moved between the first batch and the last.

    Attributes:
        total: The best estimate, from the routes that `route` names.
        paired: The sum of the unflagged paired spans. None without probes.
        batch: The total from batch means alone.
        agreement: Paired less batch route over the same spans. It should include 0.
        spans: The probed spans, or without probes the differences of consecutive batch means.
        by_reward: Each reward function's push, summed over the probed updates.
    """

    total: Estimate
    route: Literal["combined", "paired", "batch", "disputed"]
    paired: Estimate | None
    batch: Estimate
    agreement: Estimate | None
    curve: Curve
    spans: Sequence[Span]
    by_reward: Mapping[str, Estimate]

    def __str__(self) -> str:
        rows = [(f"total ({self.route})", self.total), ("batch route", self.batch)]
        rows += [("paired route", self.paired)] if self.paired else []
        rows += [(f"probed push of {name}", push) for name, push in self.by_reward.items()]
        return table(("", "estimate [95% interval]"), rows)


@dataclass(frozen=True, repr=False)
class Movement(PerFeature[FeatureMovement]):
    start: int
    stop: int

    def __str__(self) -> str:
        header = ("feature", f"moved, steps {self.start} to {self.stop}", "route", "batch alone")
        rows = [(name, f.total, f.route, f.batch) for name, f in self.items()]
        return sections(table(header, rows), bullets(self.notes))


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
    paired = PairedSpans(run, probes) if probes else None
    estimate = _control_feature if run.is_control else _feature
    features = {
        name: estimate(run, means, paired, forces.by_reward(i) if forces else {}, i)
        for i, name in enumerate(run.names)
    }
    notes = (*_notes(run, probes, features), *run.notes)
    return Movement(features, notes, int(run.steps[0]), int(run.steps[-1]))


def _feature(
    run: Run, means: BatchMeans, paired: PairedSpans | None, pushes: dict[str, Estimate], i: int
) -> FeatureMovement:
    mean, variance, dof = means.mean[:, i], means.variance[:, i], means.dof[i]
    if np.count_nonzero(~np.isnan(mean)) < 2:
        return FeatureMovement(UNKNOWN, "batch", None, UNKNOWN, None, Curve((), (), ()), (), pushes)
    is_constant = np.nanmin(run.values[:, i]) == np.nanmax(run.values[:, i])

    def total(fit: Fit, dof: float) -> Estimate:
        if is_constant or not np.any(variance[np.isfinite(variance)]):
            return ZERO
        return Estimate.of(*fit.change(means.steps[:1], means.steps[-1:]), dof)

    alone = Fit(means.steps, mean, variance)
    batch = total(alone, dof)
    if paired is None:
        ends = means.steps[:-1], means.steps[1:]
        steps = Changes(*ends, np.diff(mean), variance[1:] + variance[:-1])
        spans = Spans(steps, np.full(len(mean) - 1, dof), [None] * (len(mean) - 1))
        return FeatureMovement(batch, "batch", None, batch, None, alone.curve(), spans, pushes)

    changes, spans = _changes(paired, i), _spans(paired, i)
    # Where a feature was never present its scores say nothing, rather than that it stood still.
    present = run.presence[np.searchsorted(run.steps, paired.stops), i] > 0
    usable = paired.trusted & present & np.isfinite(changes.variance)
    if not usable.any():
        return FeatureMovement(batch, "batch", None, batch, None, alone.curve(), spans, pushes)
    starts, stops, value, scatter = (column[usable] for column in changes)
    paired_dof = satterthwaite(scatter, paired.own_dof[usable])
    summed = Estimate.of(value.sum(), scatter.sum(), paired_dof)
    expected, uncertainty = alone.change(starts, stops)
    both_dof = satterthwaite(np.array([scatter.sum(), uncertainty]), np.array([paired_dof, dof]))
    gap = Estimate.of(summed.value - expected, scatter.sum() + uncertainty, both_dof)
    limit = t_quantile(1 - DISAGREEMENT_RATE / 2 / len(run.names), both_dof)
    if run.config["truncated_sampling"]:
        return FeatureMovement(batch, "batch", summed, batch, gap, alone.curve(), spans, pushes)
    if abs(gap.value) > limit * gap.stderr:
        corrected = Estimate.of(batch.value + gap.value, batch.stderr**2 + gap.stderr**2, both_dof)
        either = _spanning(summed, batch) if usable.all() else _spanning(batch, corrected)
        return FeatureMovement(either, "disputed", summed, batch, gap, alone.curve(), spans, pushes)
    both = Fit(run.steps, mean, variance, changes.merged(usable))
    combined = total(both, min(paired_dof, dof) if not usable.all() else paired_dof)
    return FeatureMovement(combined, "combined", summed, batch, gap, both.curve(), spans, pushes)


def _changes(paired: PairedSpans, i: int) -> Changes:
    return Changes(paired.starts, paired.stops, paired.value[:, i], paired.variance[:, i])


def _spans(paired: PairedSpans, i: int) -> Spans:
    return Spans(_changes(paired, i), paired.dof, paired.flags)


def _spanning(first: Estimate, second: Estimate) -> Estimate:
    """The first's value, with an interval that holds whichever of the two is right."""
    low, high = min(first.low, second.low), max(first.high, second.high)
    return Estimate(first.value, max(first.value - low, high - first.value) / 1.96, low, high)


def _control_feature(
    run: Run, means: BatchMeans, paired: PairedSpans | None, pushes: dict[str, Estimate], i: int
) -> FeatureMovement:
    """The paired route holds the states fixed and batch means do not, so the two never combine."""
    by_batch = _feature(run, means, None, pushes, i)
    if paired is None or paired.trusted.mean() < FEWEST_TRUSTED or np.isnan(run.values[:, i]).all():
        return by_batch
    if np.sum(paired.stops - paired.starts) < run.steps[-1] - run.steps[0]:
        return replace(by_batch, spans=_spans(paired, i))
    # The log-ratios are exact, so a long span is noisy but unbiased, and leaving it out is not.
    changes, spans = _changes(paired, i), _spans(paired, i)
    dof = satterthwaite(changes.variance, paired.own_dof)
    total = Estimate.of(changes.value.sum(), changes.variance.sum(), dof)
    pieces = changes.merged(np.ones(len(changes.value), bool))
    start = next(mean for mean in means.mean[:, i] if not np.isnan(mean))
    curve = Curve(
        (int(changes.starts[0]), *pieces.stops.tolist()),
        tuple((start + running_total(pieces.value)).tolist()),
        tuple(np.sqrt(running_total(pieces.variance)).tolist()),
    )
    return replace(by_batch, total=total, route="paired", paired=total, curve=curve, spans=spans)


def _control_note(run: Run, probes: Sequence[Probe], is_paired: bool) -> str:
    if is_paired:
        return (
            "Movement holds the state distribution fixed: each span is the change in what the "
            "policy does in the states of the buffer that ends it. The batch route does not."
        )
    reason = "The probed spans leave gaps, as after loading a model or stopping early." * bool(
        probes
    )
    if probes and np.mean([probe.flag is None for probe in probes]) < FEWEST_TRUSTED:
        reason = "The spans were too long for the paired route. Lower probe_every."
    return (
        "Movement comes from batch means, which also move when the policy reaches other states. "
        f"{reason or run.config['no_probes'] or ''}"
    ).strip()


def _notes(run: Run, probes: Sequence[Probe], features: Mapping[str, FeatureMovement]) -> list[str]:
    notes = []
    if late := np.count_nonzero(run.updates.steps > run.steps[-1]):
        notes.append(f"The {late} update(s) after the last fresh batch are unmeasured.")
    if run.is_control:
        return [_control_note(run, probes, any(f.paired for f in features.values())), *notes]
    if not probes:
        if len(run.steps) < 2:
            return notes
        reason = run.config.get("no_probes") or ""
        return [f"Movement comes from batch means alone. {reason}".strip(), *notes]
    flags = Counter(probe.flag for probe in probes)
    if flags["too long"]:
        notes.append(
            f"In {flags['too long']} of {len(probes)} probed spans the policy moved too far for "
            "the paired route, so batch means stand in there. A smaller probe_every shortens them."
        )
    if (share := max(probe.uncovered_share for probe in probes)) > 1e-6:
        notes.append(
            f"Parameters that the probe cannot score held up to {share:.2%} of a span's squared "
            "update. Batch means stand in where that is above 1%, and the budget leaves them out."
        )
    if run.config["truncated_sampling"]:
        notes.append(
            "Sampling was truncated (top-k, top-p or min-p), so the paired spans hold the kept "
            "tokens fixed. Totals and curves come from batch means."
        )
    elif disagreeing := [n for n, f in features.items() if f.route == "disputed"]:
        notes.append(
            f"The two routes disagree on {', '.join(disagreeing)}, so the interval covers both. "
            "Prompts or rewards that change during the run move batch means, but not the policy."
        )
    if run.config["dropout"]:
        notes.append(
            "Dropout was on while sampling and the probes score without it, so the paired route "
            "is approximate. With the model's dropout at 0 it is exact."
        )
    return notes
