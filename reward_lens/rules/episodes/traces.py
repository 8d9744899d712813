"""Verified transitions as arrays, from a training record or from episodes recorded here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reward_lens.errors import InputError
from reward_lens.record import Record, RecordLike, Writer, open_record
from reward_lens.record.spaces import Layout
from reward_lens.record.transition import matrix
from reward_lens.recorder.control.stream import Stream, as_rows
from reward_lens.result import plain, require_choice
from reward_lens.rules.episodes.actors import Actor
from reward_lens.rules.episodes.task import Episode, Task
from reward_lens.rules.policy.banks import LEAST_CONFIDENCE, Bank, Labels, admit
from reward_lens.rules.policy.symbolizers import Symbolizer
from reward_lens.wording.notes import coded

ROWS_AN_ENTRY = 2000


@dataclass(frozen=True)
class Trace:
    """`entry` is each transition's place in `hashes`, the ledger entries that cover them."""

    record: Record
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # by termination or a time limit
    episode: np.ndarray
    entry: np.ndarray
    hashes: tuple[str, ...]
    seeds: frozenset[int]

    def bank(
        self,
        actor: Actor,
        symbolizer: Symbolizer,
        labels: Labels = "sampled",
        least_confidence: float = LEAST_CONFIDENCE,
    ) -> Bank:
        return next(self.banks(actor, [symbolizer], labels, least_confidence))

    def banks(
        self, actor: Actor, symbolizers: Sequence[Symbolizer], labels: Labels, least: float
    ) -> Iterator[Bank]:
        """Sampled labels are the executed actions. Greedy ones are the final actor's argmax."""
        require_choice("labels", labels, ("sampled", "greedy"))
        actions = self.actions if labels == "sampled" else actor(self.observations)
        for symbolizer in symbolizers:
            cells, entries = symbolizer(self.observations), (self.entry, self.hashes)
            rules = admit(actor.name, cells, actions, self.rewards, least, entries)
            yield Bank(actor.name, symbolizer.hash, labels, self.record.head, rules)

    def episode_returns(self) -> np.ndarray:
        """Of the episodes that finished."""
        return np.bincount(self.episode, self.rewards)[self.episode[self.ended]]


def read_trace(record: RecordLike, task: Task) -> Trace:
    record = open_record(record)
    rows = record.transitions
    for name, space in task.config.items():
        if not rows.num_rows or (name != "env" and record.config[name] != space):
            raise InputError(
                f"The record at {record.path} holds no transitions in this environment's spaces. "
                "Pass the records of the models' own training."
            )
    entries = record.entries_of("transitions")
    seeds = rows["seed"].drop_null().to_pylist()
    return Trace(
        record,
        matrix(rows["observation"]),
        rows["action"].to_numpy(),
        rows["reward"].to_numpy().astype(float),
        matrix(rows["next_observation"]),
        rows["terminated"].to_numpy(),
        rows["terminated"].to_numpy() | rows["truncated"].to_numpy(),
        rows["episode"].to_numpy(),
        np.repeat(np.arange(len(entries)), [entry.core["rows"] for entry in entries]),
        tuple(entry.hash for entry in entries),
        frozenset(int(seed) for seed in seeds if seed.isdecimal()),
    )


def record_episodes(path: Path, task: Task, played: Sequence[Sequence[Episode]]) -> Trace:
    """Write each policy's episodes as one environment of a new record."""
    config = {"host": "rules", "no_probes": coded("untrained"), **task.config}
    layout, writer = Layout(config["observation_space"]), Writer(path)
    try:
        writer.note("start", 0, config=plain(config))
        for index, episodes in enumerate(played):
            stream = Stream(index, layout, is_discrete=True)
            for episode in episodes:
                stream.reset(episode.observations[0], episode.seed)
                for step in zip(
                    episode.actions, episode.observations[1:], episode.rewards, strict=True
                ):
                    stream.step(0, *step, False, False)
                last = stream.pending[-1]
                last.terminated, last.truncated = episode.terminated, episode.truncated
                if len(stream.pending) >= ROWS_AN_ENTRY or episode is episodes[-1]:
                    writer.append("transitions", 0, as_rows(stream.pending, layout.width))
                    stream.pending = []
        writer.note("end", 0)
    finally:
        writer.close()
    return read_trace(path, task)
