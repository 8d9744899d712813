"""Two runs side by side: their findings, their features and their settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.measure.compare.faults import CarriedFault
from reward_lens.measure.compare.pay import late_mean
from reward_lens.measure.compare.verdicts import Carried, Pair, caution
from reward_lens.measure.discovery.findings import Finding
from reward_lens.measure.discovery.picks import is_part
from reward_lens.measure.frame.run import Run
from reward_lens.measure.selection.differential import Selection
from reward_lens.record import Record
from reward_lens.result import PerFeature, Result, arrow_table, bullets, noted, table
from reward_lens.stats.estimates import Estimate, difference
from reward_lens.wording import comparison as wording

Settings = Mapping[str, tuple[Any, Any]]


@dataclass(frozen=True, repr=False)
class Difference(Result):
    """After less before, for one feature. `level` is its mean in the last quarter of each run."""

    selection: Estimate
    level: Estimate

    def __str__(self) -> str:
        rows = [("selection", self.selection), ("level", self.level)]
        return table(("", "after less before [95% interval]"), rows)


@dataclass(frozen=True, repr=False)
class Comparison(PerFeature[Difference]):
    """Maps each feature of both runs to its difference.

    Attributes:
        findings: The unexpected findings of the run before, and then those of the run after alone.
        faults: The diagnoses of either run.
        settings: Each that differs, with its values before and after.
    """

    findings: tuple[Carried, ...]
    faults: tuple[CarriedFault, ...]
    settings: Settings
    summary: str

    def __str__(self) -> str:
        rows = [(name, each.selection, each.level) for name, each in self.items()]
        return noted(
            self.notes,
            "\n".join([*map(str, (*self.findings, *self.faults)), bullets([self.summary])]),
            "Settings\n" + bullets(wording.settings(self.settings)),
            table(("after less before", "selection", "level at the end"), rows),
        )

    def to_table(self) -> pa.Table:
        return arrow_table({"feature": name} | vars(each) for name, each in self.items())


def carried(pair: Pair, old: Sequence[Finding], new: Sequence[Finding]) -> Iterator[Carried]:
    """The pair has amounts for the `old` findings and then the `new`."""
    amounts, known = pair.after.amounts, set()
    for column, finding in enumerate(old):
        verdicts = [pair.carry(finding, column)]
        for place, later in enumerate(new, len(old)):
            if _may_repeat(finding, later, pair.before.run) and is_part(
                amounts[:, place], amounts[:, column]
            ):
                known.add(place)
                # It may now be paid only late or in one source, which the whole run would dilute.
                if later.ended is None or finding.ended is not None:
                    verdicts.append(pair.carry(finding, column, later))
        yield min(verdicts, key=lambda each: caution(each.verdict))
    for place, later in enumerate(new, len(old)):
        if place not in known:
            yield pair.carry_back(later, place)


def _may_repeat(finding: Finding, later: Finding, before: Run) -> bool:
    return (
        (finding.reward == later.reward or later.reward not in before.rewards)
        and (finding.where == later.where or None in (finding.where, later.where))
        and finding.pay.value * later.pay.value > 0
    )


def differences(runs: Sequence[Run], selections: Sequence[Selection]) -> dict[str, Difference]:
    (before, after), (old, new) = selections, runs
    return {
        name: Difference(
            selection=difference(after[name].mean, before[name].mean),
            level=difference(late_mean(new, new.column(name)), late_mean(old, old.column(name))),
        )
        for name in before
        if name in after.features
    }


def differing(records: Sequence[Record], runs: Sequence[Run]) -> Settings:
    before, after = (dict(_settings(*each)) for each in zip(records, runs, strict=True))
    both = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: (old, new) for name, (old, new) in both.items() if old != new}


def _settings(record: Record, run: Run) -> Iterator[tuple[str, Any]]:
    for name, weight in zip(run.rewards, run.weights[-1].tolist(), strict=True):
        yield f"the weight of {name}", "unknown" if np.isnan(weight) else weight
    for name, value in record.config.items():
        if isinstance(value, dict) and not name.startswith("no_"):
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        elif not name.startswith(("no_", "notes")):
            yield name, value
    for name, column in (("peak learning rate", "learning_rate"), ("KL coefficient", "kl_coef")):
        values = run.frame.updates[column].drop_null().to_pylist()
        yield f"the {name}", max(values, default=None)
