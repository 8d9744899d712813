"""All the books at once: what was selected, what moved, and whether the two add up."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from reward_lens.measure import budget, lande
from reward_lens.measure.batch import BatchMeans
from reward_lens.measure.budget import FeatureClosure
from reward_lens.measure.closure import Verdict
from reward_lens.measure.cost import Cost, cost_of
from reward_lens.measure.forces import measure_forces
from reward_lens.measure.lande import Lande
from reward_lens.measure.movement import Movement, move
from reward_lens.measure.paired import read_probes
from reward_lens.measure.run import Features, Run
from reward_lens.measure.selection import Selection, select
from reward_lens.record import RecordLike
from reward_lens.record.schema import REWARD
from reward_lens.result import PerFeature, bullets, sections, table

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
        """The verdict as a sentence, taken from the feature that was tested most sharply."""
        name = min(
            (name for name, feature in self.items() if feature.verdict == self.verdict),
            key=lambda name: self[name].detectable_u / (self[name].predicted_rms or 1e-300),
        )
        count = sum(feature.verdict == self.verdict for feature in self.values())
        return f"Budget, for {count} of {len(self)} features such as {name}, {self[name].summary}"

    def __str__(self) -> str:
        header = ("feature", "selection S", "moved", "budget")
        rows = [
            (name, self.selection[name].mean, self.movement[name].total, _short(feature))
            for name, feature in self.items()
        ]
        return sections(
            bullets(list(self._headlines()) or ["No behaviour was clearly selected."]),
            table(header, rows),
            "\n".join([bullets([self.summary]), str(self.lande), str(self.cost)]).strip(),
            bullets(self.notes),
        )

    def _headlines(self) -> Iterator[str]:
        """The clearly selected behaviours, strongest first, each with the reward behind it."""
        selected = {
            name: feature
            for name, feature in self.selection.items()
            if not name.startswith(REWARD) and feature.mean.excludes_zero(among=len(self))
        }
        for name in sorted(
            selected, key=lambda n: -abs(selected[n].mean.value) / selected[n].spread
        ):
            strength, parts = selected[name].mean.value, selected[name].by_reward
            source = max(parts, key=lambda reward: parts[reward].value * strength, default=None)
            moved = self.movement[name].total
            yield (
                f"{name} was selected {'for' if strength > 0 else 'against'}"
                + (f", mostly by {source}" if source else "")
                + (f", and moved by {moved}." if moved.excludes_zero() else "; no clear movement.")
            )


def _short(feature: FeatureClosure) -> str:
    blind = feature.verdict == "closed" and feature.detectable_u > feature.predicted_rms
    return "closed (could not have failed)" if blind else feature.verdict


def reconcile(record: RecordLike, features: Features = None) -> Reconciliation:
    """Measure selection and movement, and test whether known forces account for the difference.

    With probes, G is the optimiser's metric and all nine terms are measured. Without them the
    record reconciles by the batch route, at rung 0.
    """
    return reconcile_run(Run(record, features))


def reconcile_run(run: Run) -> Reconciliation:
    probes, means = read_probes(run), BatchMeans(run)
    forces = measure_forces(run, probes)
    movement = move(run, means, probes, forces)
    if forces:
        budgets = [budget.paired_budget(forces, i) for i in range(len(run.names))]
        slope = lande.paired_lande(forces)
    else:
        predicted = lande.rung_0_prediction(run)
        budgets = [
            budget.batch_budget(run, means, predicted[:, i], movement[name].batch, i)
            for i, name in enumerate(run.names)
        ]
        slope = lande.batch_lande(run, means, predicted)
    notes = movement.notes
    if probes and not forces and run.config["no_budget"]:
        notes = (f"The budget uses batch means alone. {run.config['no_budget']}", *notes)
    return Reconciliation(
        dict(zip(run.names, budgets, strict=True)),
        notes,
        min((feature.verdict for feature in budgets), key=_WORST_FIRST.index),
        "paired" if forces else "batch",
        run.record.head,
        select(run, run.advantage, run.parts),
        movement,
        slope,
        cost_of(run, probes),
    )
