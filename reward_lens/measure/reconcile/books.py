"""All the books at once: what was selected, what moved, and whether the two add up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import pyarrow as pa

from reward_lens.measure.frame.run import Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import Movement
from reward_lens.measure.reconcile import budget, lande
from reward_lens.measure.reconcile.budget import FeatureClosure
from reward_lens.measure.reconcile.closure import Verdict
from reward_lens.measure.reconcile.cost import Cost
from reward_lens.measure.reconcile.credit import Credit, Credits
from reward_lens.measure.reconcile.doubts import doubt
from reward_lens.measure.reconcile.lande import Lande
from reward_lens.measure.selection.differential import Selection
from reward_lens.record.schema import REWARD
from reward_lens.result import PerFeature, arrow_table, bullets, noted, table
from reward_lens.wording import books as wording
from reward_lens.wording.notes import say

SELECTED_RATE = 0.01  # how often a run with random rewards is said to select a behaviour
_WORST_FIRST: tuple[Verdict, ...] = ("unmodelled", "incomplete", "over", "closed", "undetermined")


@dataclass(frozen=True, repr=False)
class Reconciliation(PerFeature[FeatureClosure]):
    """Maps each feature to its budget. `verdict` is the worst of theirs.

    Attributes:
        credit: For each feature, how far each force moved it. Empty without probes.
    """

    verdict: Verdict
    route: Literal["paired", "batch"]
    head: str
    selection: Selection
    movement: Movement
    lande: Lande
    cost: Cost
    credit: Mapping[str, Credit]

    @property
    def summary(self) -> str:
        """The verdict in plain words, taken from a feature that varies."""
        first = self.selected[:1]
        name = min(
            (name for name, feature in self.items() if feature.verdict == self.verdict),
            key=lambda name: (math.isinf(self[name].detectable_u), name not in first),
        )
        return wording.verdict(self, name)

    def __str__(self) -> str:
        header = ("feature", "selection S", "moved", "mostly by", "budget")
        rows = [
            (
                name,
                self.selection[name].mean,
                self.movement[name].total,
                wording.mover(self, name) or "",
                feature.verdict,
            )
            for name, feature in self.items()
        ]
        return noted(
            self.notes,
            bullets(self.headlines),
            table(header, rows),
            *self.selection.each_stretch(),
            bullets([self.summary, self.lande.summary, self.cost.summary]),
        )

    @property
    def selected(self) -> list[str]:
        """The behaviours that were clearly selected, for or against, strongest first."""
        parts = [each.selection for each in self.selection.stretches] or [self.selection]
        names = [name for name in self.selection if not name.startswith(REWARD)]
        rate, strength = SELECTED_RATE / len(names) / len(parts), dict[str, float]()
        for name, part in product(names, parts):
            if (cause := part[name]).mean.excludes_zero(rate):
                strength[name] = max(strength.get(name, 0), abs(cause.mean.value) / cause.spread)
        return sorted(strength, key=lambda name: -strength[name])

    @property
    def driven(self) -> list[str]:
        """The behaviours that a steady force clearly moved, whether or not they were selected."""
        names = [name for name in self if not name.startswith(REWARD)]
        return [name for name in names if self.mover(name, SELECTED_RATE / len(names))]

    def mover(self, name: str, rate: float = 0.05) -> str | None:
        """The force that clearly moved a feature: "rewards", a term such as "u_KL", or None."""
        if name not in self.credit or self.verdict == "unmodelled":
            return None
        return self.credit[name].mover(self.movement[name].total, rate)

    @property
    def headlines(self) -> list[str]:
        return wording.headlines(self)

    def headline(self, name: str) -> str:
        """What happened to one behaviour, in plain words."""
        return wording.headline(self, name)

    def to_table(self) -> pa.Table:
        return arrow_table(
            {
                "feature": name,
                "selection": self.selection[name].mean,
                "moved": self.movement[name].total,
                "verdict": feature.verdict,
                "detectable_u": feature.detectable_u,
            }
            for name, feature in self.items()
        )


def reconcile_run(
    run: Run,
    means: BatchMeans,
    credits: Credits | None,
    selection: Selection,
    movement: Movement,
    cost: Cost,
) -> Reconciliation:
    terms = credits.terms if credits else None
    notes, unsure = movement.notes, doubt(run, terms)
    if terms:
        budgets = [budget.paired_budget(terms, i, unsure) for i in range(len(run.names))]
    elif run.states_drift:
        reason = run.no_selection or budget.why_no_forces(run)
        budgets = [budget.unmeasured_budget(run, reason, movement[n].total) for n in run.names]
    else:
        predicted = lande.rung_0_prediction(run)
        budgets = [
            budget.batch_budget(run, means, predicted[:, i], movement[name].batch, i, unsure)
            for i, name in enumerate(run.names)
        ]
        if run.probes and run.settings.no_budget:
            notes = (say("batch_budget", reason=run.settings.no_budget), *notes)
    if credits:
        slope = lande.paired_lande(credits.forces, credits.loss_terms)
    else:
        slope = lande.batch_lande(run, means)
    return Reconciliation(
        features=dict(zip(run.names, budgets, strict=True)),
        notes=notes,
        verdict=min((feature.verdict for feature in budgets), key=_WORST_FIRST.index),
        route="paired" if terms else "batch",
        head=run.frame.head,
        selection=selection if run.no_selection else replace(selection, notes=()),
        movement=movement,
        lande=slope,
        cost=cost,
        credit=credits.by_feature() if credits else {},
    )
