"""A run as it would have been scored under other rewards."""

import difflib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pyarrow as pa

from reward_lens.errors import AuditWarning, InputError
from reward_lens.measure.compare.faults import CarriedFault
from reward_lens.measure.compare.verdicts import Carried
from reward_lens.measure.frame.run import UNATTRIBUTED, Run
from reward_lens.measure.selection.differential import Selection
from reward_lens.record.schema import REWARD, WEIGHT
from reward_lens.result import noted
from reward_lens.stats.arithmetic import rms
from reward_lens.wording.notes import say

MOST_UNATTRIBUTED = 0.01
NEARLY = 0.7  # as difflib measures two names

Weights = Mapping[str, float] | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Preview(Selection):
    """The selection under other rewards, and what they would do to each finding and diagnosis."""

    findings: tuple[Carried, ...]
    faults: tuple[CarriedFault, ...]

    def __str__(self) -> str:
        leads = "\n".join(map(str, (*self.findings, *self.faults)))
        return noted(self.notes, leads, self._table(), *self.each_stretch())


def weighted(run: Run, weights: Weights, added: Iterable[str]) -> dict[str, np.ndarray]:
    """Every reward's weight on each rollout. It fails before any reward is called."""
    if not isinstance(weights, Mapping | None):
        raise InputError(
            f"weights must map names to numbers. The names are: {', '.join(run.rewards)}."
        )
    unexplained = rms(run.parts.get(UNATTRIBUTED, np.zeros(1)))
    if not _is_guessed(run) and unexplained > MOST_UNATTRIBUTED * rms(run.advantage):
        raise InputError(
            "The recorded rewards do not reproduce this run's advantages, as with clipped rewards "
            "or a trainer's own advantage formula, so other rewards cannot be previewed."
        )
    found = dict(zip(run.rewards, run.weights.T, strict=True))
    found |= {name: np.ones(len(run.ids)) for name in added if name not in found}
    for name, weight in (weights or {}).items():
        if name not in found:
            raise InputError(f"There is no reward {name!r}. The rewards are: {', '.join(found)}.")
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise InputError(f"The weight of {name!r} is {weight!r}. Give a finite number.")
        found[name] = np.full(len(run.ids), float(weight))
    if unknown := [name for name, each in found.items() if np.isnan(each).all()]:
        raise InputError(
            f"The record has no weight for {', '.join(unknown)}. Give each in weights=."
        )
    if not found:
        raise InputError("The record has no reward scores. Give a reward function in rewards=.")
    return found


def caveats(run: Run, added: Iterable[str]) -> Iterator[str]:
    """It also warns of a name that may have been meant to replace a reward."""
    yield say("no_forecast")
    if _is_guessed(run):
        yield say("guessed_scaling")
    for name in (name for name in added if name not in run.rewards):
        if near := [old for old in run.rewards if _is_near(name.lower(), old.lower())]:
            note = say("added_beside", name=name, near=near[0])
            warnings.warn(note, AuditWarning, stacklevel=4)
            yield note


def rescored(run: Run, weights: Mapping[str, np.ndarray], added: Mapping[str, np.ndarray]) -> Run:
    scores = dict(zip(run.rewards, run.scores.T, strict=True)) | dict(added)
    matrices = (np.column_stack([each[name] for name in scores]) for each in (scores, weights))
    columns = dict(zip(run.rows.column_names, run.rows.columns, strict=True))
    columns |= {REWARD + name: values for name, values in added.items()}
    columns |= {WEIGHT + name: values for name, values in weights.items()}
    columns["advantage"] = run.split(*matrices).sum(1)
    return Run(run.frame._replace(rows=pa.table(columns)))


def _is_guessed(run: Run) -> bool:
    return bool(np.isnan(run.weights).all(0).any() or not run.rewards)


def _is_near(new: str, old: str) -> bool:
    return new in old or old in new or difflib.SequenceMatcher(None, new, old).ratio() >= NEARLY
