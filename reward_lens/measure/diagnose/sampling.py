"""Diagnoses of the groups that are sampled: cut off, tied, or all alike."""

from collections.abc import Iterator

import numpy as np

from reward_lens.measure.diagnose import progress
from reward_lens.measure.diagnose.changes import Change, clearest, exceeds, gain, located, rise
from reward_lens.measure.diagnose.diagnosis import Diagnosis
from reward_lens.measure.frame.run import Run
from reward_lens.measure.frame.series import Series

MOSTLY = 0.5
MANY = 0.25
NEARLY_ALL = 0.9
RESIDUE = 1e-5
ALIKE = 0.3  # the diversity of a group of eight that has seven copies, and a little more
OPENING = 16  # groups
NEAR = 32  # groups on each side of a change


def truncation(run: Run, rate: float) -> Iterator[Diagnosis]:
    if "truncated" not in run.names:
        return
    series = run.by_group(run.column("truncated"))

    def told(members: np.ndarray, before: float | None = None) -> Diagnosis:
        flags = run.column("truncated")[members[run.groups.index]]
        facts = {"cap": run.settings.length_cap, "masked": run.settings.masks_truncated}
        share, count = float(np.nanmean(flags)), len(flags)
        return Diagnosis.of(run, "truncation", share=share, rollouts=count, before=before, **facts)

    def began(members: np.ndarray, rate: float) -> Change | None:
        change = rise(series.where(members), rate, 0.6 * MANY)
        return change if change and change.after > MANY and change.before < MOSTLY else None

    def is_usual(members: np.ndarray, rate: float) -> bool:
        shares = series.where(members).finite().values
        return exceeds(shares, MANY, rate) and shares.mean() > MOSTLY

    everything = np.ones(len(run.groups), bool)
    if late := located(run, began, rate / 2):
        for where, change in late.items():
            members = (run.sources[where] if where else everything) & (series.steps >= change.since)
            yield told(members, change.before).at(change.steps, where)
    elif is_usual(everything, rate / 2):
        yield told(everything)
    else:
        sources, share = run.sources, rate / 2 / max(len(run.sources), 1)
        sizes = {source: own.sum() for source, own in sources.items() if is_usual(own, share)}
        yield from (told(sources[source]).at(where=source) for source in clearest(sizes))


def tied_groups(run: Run, rate: float) -> Iterator[Diagnosis]:
    counted = (run.groups.sizes > 1) & ~run.groups.any(run.broken)
    tied = run.tied[counted]
    if exceeds(tied, MOSTLY, rate):
        # Groups that come to tie at full marks are a task that has been learned.
        unsolved = tied & (progress.success(run).values[counted] < 1)
        was_so = not run.is_window and exceeds(tied[: max(OPENING, len(tied) // 20)], MOSTLY, 0.05)
        if was_so or unsolved.mean() > MOSTLY:
            totals = np.nansum(run.weights * run.scores, axis=1)
            facts = {"lowest": totals.min(), "highest": totals.max()}
            yield Diagnosis.of(run, "tied_groups", share=tied.mean(), groups=len(tied), **facts)
    residue = np.abs(run.advantage) * run.tied[run.groups.index]
    if residue.max() > RESIDUE:
        groups = int(run.groups.any(residue > RESIDUE).sum())
        yield Diagnosis.of(run, "rounding_advantage", groups=groups, largest=residue.max())


def lost_diversity(run: Run, rate: float) -> Iterator[Diagnosis]:
    is_alike = run.diversity < ALIKE
    if not is_alike.any():
        return
    steps, solved = progress.success(run)
    alike = Series(steps, np.where(np.isnan(run.diversity), np.nan, is_alike))
    reward = run.by_group(progress.total(run))

    def collapse(members: np.ndarray, rate: float) -> Change | None:
        change = rise(alike.where(members), rate, MOSTLY)
        if not change or not progress.is_short(run, late := members & (steps >= change.later[0])):
            return change
        # Short answers converge as a task is learned, but they do so by degrees.
        lead = alike.where(members & (steps < change.since)).finite().values[-NEAR:]
        onset = alike.where(members & (steps >= change.since)).finite().values[:NEAR]
        is_sudden = len(lead) > 0 and onset.mean() - lead.mean() > 1 - MANY
        share = solved[late].mean()
        has_learned = share > MOSTLY or gain(reward.where(members))
        return None if share > NEARLY_ALL or (has_learned and not is_sudden) else change

    found = located(run, collapse, rate / 2)
    for where, change in found.items():
        facts = {"share": change.after, "before": change.before}
        yield Diagnosis.of(run, "diversity_collapse", **facts).at(change.steps, where)
    copies = (is_alike & run.tied)[run.groups.sizes > 1]
    if not found and exceeds(copies, MOSTLY, rate / 2) and not progress.is_short(run, is_alike):
        yield Diagnosis.of(run, "diversity_collapse", share=float(copies.mean()), before=None)
