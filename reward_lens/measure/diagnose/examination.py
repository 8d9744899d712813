"""Everything that a practitioner asks of a run: faults, findings, behaviours and the books."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.measure.diagnose.diagnosis import Diagnosis, ordered
from reward_lens.measure.diagnose.examples import examples_of
from reward_lens.measure.diagnose.health import Health, health_of
from reward_lens.measure.diagnose.length import length_faults
from reward_lens.measure.diagnose.overpowered import overpowered
from reward_lens.measure.diagnose.signal import signal_faults
from reward_lens.measure.discovery.findings import Discovery, Finding
from reward_lens.measure.frame.run import Run
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.reconcile.credit import Credits
from reward_lens.result import Result, arrow_table, bullets, noted, plain
from reward_lens.wording import books as wording
from reward_lens.wording.notes import say

SHOWN_PROMPTS = 50
SHOWN_LEADS = 5  # in full


@dataclass(frozen=True)
class TiedPrompt:
    prompt: str
    groups: int
    reward: float


@dataclass(frozen=True, repr=False)
class Examination(Result):
    """`tied_prompts` lists the most-seen of the `tied_prompt_count` whose groups all tied."""

    diagnoses: tuple[Diagnosis, ...]
    discovery: Discovery | None  # a control run has no text
    health: Health | None
    reconciliation: Reconciliation
    tied_prompts: tuple[TiedPrompt, ...]
    tied_prompt_count: int
    rollouts: int
    groups: int
    updates: int
    _routine: str = ""  # a note that every run has, which the summary leaves out

    @property
    def leads(self) -> list[Diagnosis | Finding]:
        """What is most likely wrong, in order. Only a broken run comes before a flawed reward."""
        findings = self.discovery.unexpected if self.discovery else []
        first = [d for d in self.diagnoses if d.severity == 0 and not _is_symptom(d, findings)]
        return [*first, *findings, *(d for d in self.diagnoses if d not in first)]

    def to_dict(self) -> dict[str, Any]:
        """It begins with the `findings`, which are the `leads` in brief."""
        brief = ("kind", "headline", "evidence", "rollouts")
        leads = [{name: plain(getattr(lead, name)) for name in brief} for lead in self.leads]
        return {"findings": leads} | super().to_dict()

    def __str__(self) -> str:
        books = self.reconciliation
        if self.discovery is None:
            return str(books)
        alarms = wording.alarms(books)
        behaviours = bullets(line for line in books.headlines if line not in alarms)
        shown, others = self.leads[:SHOWN_LEADS], self.leads[SHOWN_LEADS:]
        first = [*map(str, shown), bullets(lead.headline for lead in others)]
        return noted(
            [note for note in books.notes if note != self._routine],
            "\n".join(filter(None, [*first, bullets([*alarms, self.discovery.summary])])),
            behaviours and "Behaviours\n" + behaviours,
            "Checks\n" + bullets([books.summary]),
        )

    def to_table(self) -> pa.Table:
        """The diagnoses."""
        blank = dict.fromkeys(("kind", "headline", "evidence", "remedy"))
        return arrow_table(
            ({name: getattr(d, name) for name in blank} for d in self.diagnoses), blank
        )


def examine(
    run: Run, books: Reconciliation, credits: Credits | None, discovery: Discovery | None
) -> Examination:
    """The checks are of text, as discovery is."""
    diagnoses: tuple[Diagnosis, ...] = ()
    tied: tuple[tuple[TiedPrompt, ...], int] = (), 0
    if discovery is not None:
        of_forces = overpowered(credits, books.movement) if credits else ()
        found = [*signal_faults(run), *of_forces, *length_faults(run, books)]
        diagnoses = ordered(replace(each, rollouts=examples_of(run, each)) for each in found)
        tied = _tied_prompts(run)
    stop = books.movement.stop
    return Examination(
        diagnoses=diagnoses,
        discovery=discovery,
        health=None if discovery is None else health_of(run),
        reconciliation=books,
        tied_prompts=tied[0],
        tied_prompt_count=tied[1],
        rollouts=len(run.advantage),
        groups=len(run.groups),
        updates=len(run.updates),
        _routine=say("unmeasured", count=np.count_nonzero(run.updates.steps > stop), step=stop),
    )


def _is_symptom(diagnosis: Diagnosis, findings: list[Finding]) -> bool:
    """A judge that pays for refusals looks reversed wherever they are common."""
    return diagnosis.kind == "reversed_grader" and any(
        finding.reward == diagnosis.subject[0] and finding.where != diagnosis.where
        for finding in findings
    )


def _tied_prompts(run: Run) -> tuple[tuple[TiedPrompt, ...], int]:
    _, firsts, seen = np.unique(run.prompts, return_index=True, return_counts=True)
    reward = run.groups.mean(np.nansum(run.weights * run.scores, axis=1))
    mean = np.bincount(run.prompts, reward) / seen
    (always,) = np.nonzero(np.bincount(run.prompts, ~run.tied) == 0)
    shown = always[np.argsort(-seen[always], kind="stable")[:SHOWN_PROMPTS]]
    texts = run.rows["prompt"].take(run.groups.starts[firsts[shown]]).to_pylist()
    prompts = map(TiedPrompt, texts, seen[shown].tolist(), mean[shown].tolist(), strict=True)
    return tuple(prompts), len(always)
