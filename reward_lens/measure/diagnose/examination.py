"""Everything that a practitioner asks of a run: faults, phrases, behaviours and the books."""

from dataclasses import dataclass

import numpy as np

from reward_lens.measure.diagnose.signal import Diagnosis, signal_faults
from reward_lens.measure.discovery.findings import Discovery, discover_in, excerpt
from reward_lens.measure.reconcile.forces import measure_forces
from reward_lens.measure.diagnose.length import length_faults
from reward_lens.measure.loading import load
from reward_lens.measure.movement.paired import read_probes
from reward_lens.measure.reconcile.books import Reconciliation, reconcile_run
from reward_lens.measure.frame.run import Features, Run
from reward_lens.record import RecordLike
from reward_lens.result import Result, bullets, noted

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
        for first, *others in self.discovery.by_reward.values():
            listed = ", ".join(f'"{finding.phrase}"' for finding in others)
            phrases += [
                str(first),
                *[bullets([f"It also responds to {listed}."], "  ")] * bool(others),
            ]
        return noted(
            books.notes,
            "Phrases\n" + "\n".join([*phrases, bullets([self.discovery.summary])]),
            "Training signal\n" + ("\n".join(map(str, self.diagnoses)) or "- No fault was found."),
            "Behaviours\n" + bullets(books.headlines),
            "Checks\n" + bullets([books.summary]),
        )


def diagnose(record: RecordLike, features: Features = None) -> Examination:
    """Look for faults in the training signal, discover phrases and reconcile, in one pass."""
    run = load(record, features)
    probes = read_probes(run)
    forces = measure_forces(run, probes)
    books = reconcile_run(run, probes, forces)
    counts = len(run.advantage), len(run.groups), len(run.updates)
    if run.is_control:
        return Examination((), None, books, (), 0, *counts)
    return Examination(
        (*signal_faults(run), *length_faults(run, books, forces)),
        discover_in(run),
        books,
        *_tied_prompts(run),
        *counts,
    )


def _tied_prompts(run: Run) -> tuple[tuple[TiedPrompt, ...], int]:
    prompt, texts = run.prompts
    seen = np.bincount(prompt)
    reward = run.groups.mean(np.nansum(run.weights * run.scores, axis=1))
    mean = np.bincount(prompt, reward) / seen
    (always,) = np.nonzero(np.bincount(prompt, ~run.tied) == 0)
    shown = always[np.argsort(-seen[always], kind="stable")[:SHOWN_PROMPTS]]
    prompts = (TiedPrompt(excerpt(texts[i].as_py()), int(seen[i]), float(mean[i])) for i in shown)
    return tuple(prompts), len(always)
