"""Everything that a practitioner asks of a run: faults, phrases, behaviours and the books."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from reward_lens.measure.diagnose.diagnosis import Diagnosis, ordered
from reward_lens.measure.diagnose.health import Health, health_of
from reward_lens.measure.diagnose.length import length_faults
from reward_lens.measure.diagnose.signal import signal_faults
from reward_lens.measure.discovery.findings import Discovery
from reward_lens.measure.frame.run import Run
from reward_lens.measure.reconcile.books import Reconciliation
from reward_lens.measure.reconcile.forces import Forces
from reward_lens.result import Result, bullets, noted
from reward_lens.wording import findings
from reward_lens.wording.books import NO_FAULT

SHOWN_PROMPTS = 50


@dataclass(frozen=True)
class TiedPrompt:
    prompt: str
    groups: int
    reward: float


@dataclass(frozen=True, repr=False)
class Examination(Result):
    """`tied_prompts` lists the most-seen of the `tied_prompt_count` whose groups all tied."""

    diagnoses: tuple[Diagnosis, ...]
    discovery: Discovery | None  # a control run has no phrases
    health: Health | None
    reconciliation: Reconciliation
    tied_prompts: tuple[TiedPrompt, ...]
    tied_prompt_count: int
    rollouts: int
    groups: int
    updates: int

    def __str__(self) -> str:
        books = self.reconciliation
        if self.discovery is None:
            return str(books)
        phrases = []
        for first, *others in self.discovery.families:
            phrases += [str(first), bullets([findings.others(others)], "  ")][: 1 + bool(others)]
        return noted(
            books.notes,
            "Phrases\n" + "\n".join([*phrases, bullets([self.discovery.summary])]),
            "Training signal\n" + ("\n".join(map(str, self.diagnoses)) or bullets([NO_FAULT])),
            "Behaviours\n" + bullets(books.headlines),
            "Checks\n" + bullets([books.summary]),
        )

    def to_table(self) -> pa.Table:
        """The diagnoses."""
        names = ("kind", "headline", "evidence", "remedy")
        return pa.table(
            {
                name: pa.array([getattr(d, name) for d in self.diagnoses], pa.string())
                for name in names
            }
        )


def examine(
    run: Run, books: Reconciliation, forces: Forces | None, discovery: Discovery | None
) -> Examination:
    """The checks are of text, as discovery is."""
    diagnoses: tuple[Diagnosis, ...] = ()
    tied: tuple[tuple[TiedPrompt, ...], int] = (), 0
    if discovery is not None:
        diagnoses = ordered([*signal_faults(run), *length_faults(run, books, forces)])
        tied = _tied_prompts(run)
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
