"""All the books at once: what was selected, what moved, and whether the two add up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reward_lens.measure.reconcile import budget
from reward_lens.measure.reconcile import lande
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.reconcile.budget import FeatureClosure
from reward_lens.measure.reconcile.closure import Verdict
from reward_lens.measure.reconcile.cost import Cost, cost_of
from reward_lens.measure.reconcile.forces import Forces, measure_forces
from reward_lens.measure.reconcile.lande import Lande
from reward_lens.measure.loading import load
from reward_lens.measure.movement.totals import Movement, move
from reward_lens.measure.movement.paired import Probe, read_probes
from reward_lens.measure.frame.run import Features, Run
from reward_lens.measure.selection.differential import Selection, select
from reward_lens.record import RecordLike
from reward_lens.record.schema import REWARD
from reward_lens.result import PerFeature, bullets, noted, table

SELECTED_RATE = 0.01  # how often a run with random rewards is said to select a behaviour
_WORST_FIRST: tuple[Verdict, ...] = ("unmodelled", "incomplete", "over", "closed", "undetermined")


@dataclass(frozen=True, repr=False)
class Reconciliation(PerFeature[FeatureClosure]):
    """Maps each feature to its budget. `verdict` is the worst of theirs."""

    verdict: Verdict
    route: Literal["paired", "batch"]
    head: str
    selection: Selection
    movement: Movement
    lande: Lande
    cost: Cost

    @property
    def summary(self) -> str:
        """The verdict as a sentence, taken from a feature whose test could have failed."""
        name = min(
            (name for name, feature in self.items() if feature.verdict == self.verdict),
            key=lambda name: (self[name].label, name not in self.selected[:1]),
        )
        count = sum(feature.verdict == self.verdict for feature in self.values())
        which = "every feature" if count == len(self) else f"{count} of {len(self)} features"
        return f"For {which}, such as {name}, the budget is {self[name].summary}"

    def __str__(self) -> str:
        header = ("feature", "selection S", "moved", "budget")
        rows = [
            (name, self.selection[name].mean, self.movement[name].total, feature.label)
            for name, feature in self.items()
        ]
        return noted(
            self.notes,
            bullets(self.headlines),
            table(header, rows),
            bullets([self.summary, self.lande.summary, self.cost.summary]),
        )

    @property
    def selected(self) -> list[str]:
        """The behaviours that were clearly selected, for or against, strongest first."""
        behaviours = {n: f for n, f in self.selection.items() if not n.startswith(REWARD)}
        clear = [
            n
            for n, f in behaviours.items()
            if f.mean.excludes_zero(SELECTED_RATE / len(behaviours))
        ]
        return sorted(clear, key=lambda n: -abs(behaviours[n].mean.value) / behaviours[n].spread)

    @property
    def headlines(self) -> list[str]:
        if not self.selection.groups:
            return ["Selection was not measured."]
        return list(map(self.headline, self.selected)) or ["No behaviour was clearly selected."]

    def headline(self, name: str) -> str:
        """What happened to one behaviour, in plain words."""
        cause, moved = self.selection[name], self.movement[name].total
        direction = "for" if cause.mean.value > 0 else "against"
        source = f", mostly by {cause.source}" if cause.source else ""
        effect = f"It moved by {moved}"
        if not moved.excludes_zero():
            effect = "It has not clearly moved"
        elif moved.value * cause.mean.value < 0:
            effect = f"Yet other forces won, and it moved by {moved}"
        return f"{name} was selected {direction}{source}." + f" {effect}." * math.isfinite(
            moved.value
        )


def reconcile(record: RecordLike, features: Features = None) -> Reconciliation:
    """Measure selection and movement, and test whether known forces account for the difference.

    With probes, G is the optimiser's metric and all nine terms are measured. Without them the
    record reconciles by the batch route, at rung 0.
    """
    run = load(record, features)
    probes = read_probes(run)
    return reconcile_run(run, probes, measure_forces(run, probes))


def reconcile_run(run: Run, probes: Sequence[Probe], forces: Forces | None) -> Reconciliation:
    means = BatchMeans(run)
    movement = move(run, means, probes, forces)
    if forces:
        budgets = [budget.paired_budget(forces, i) for i in range(len(run.names))]
        slope = lande.paired_lande(forces)
    elif run.is_control:
        reason = run.no_selection or budget.why_no_forces(run)
        budgets = [budget.unmeasured_budget(run, reason, movement[n].total) for n in run.names]
        slope = lande.absent("It needs the budget.", 0)
    else:
        predicted = lande.rung_0_prediction(run)
        budgets = [
            budget.batch_budget(run, means, predicted[:, i], movement[name].batch, i)
            for i, name in enumerate(run.names)
        ]
        slope = lande.batch_lande(run, means, predicted)
    notes = movement.notes
    if probes and not forces and run.config["no_budget"] and not run.is_control:
        notes = (f"The budget uses batch means alone. {run.config['no_budget']}", *notes)
    return Reconciliation(
        dict(zip(run.names, budgets, strict=True)),
        notes,
        min((feature.verdict for feature in budgets), key=_WORST_FIRST.index),
        "paired" if forces else "batch",
        run.tables.head,
        select(run, run.advantage, run.parts),
        movement,
        slope,
        cost_of(run, probes),
    )
