"""One analysis of one record: it reads the text once, and computes each quantity once."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from reward_lens.errors import InputError
from reward_lens.measure.diagnose.examination import Examination, examine
from reward_lens.measure.diagnose.health import Health, health_of
from reward_lens.measure.discovery import phrases
from reward_lens.measure.discovery.findings import FALSE_DISCOVERY_RATE, Discovery, discover_in
from reward_lens.measure.discovery.phrases import Counts
from reward_lens.measure.discovery.screen import Survey
from reward_lens.measure.frame import blocks
from reward_lens.measure.frame.control import ControlRun
from reward_lens.measure.frame.reading import Also, Reading
from reward_lens.measure.frame.run import Features, Frame, Run
from reward_lens.measure.frame.text import Cut
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import Movement, Route, move
from reward_lens.measure.reconcile.books import Reconciliation, reconcile_run
from reward_lens.measure.reconcile.cost import Cost, cost_of
from reward_lens.measure.reconcile.forces import Forces, measure_forces
from reward_lens.measure.selection import tasks
from reward_lens.measure.selection.differential import Selection, select
from reward_lens.measure.selection.tasks import SelectionByTask
from reward_lens.measure.selection.what_if import select_under
from reward_lens.record import Record, RecordLike, open_record
from reward_lens.record.rollout import check_features
from reward_lens.result import require_choice

SMALL_BYTES = 16 * 2**20  # of text, in which every phrase is counted in every rollout
SAMPLED_WINDOWS = 3


class Analysis:
    """Ask several questions of a record, or follow one that grows, without reading it again.

    Each method is the function of that name in `measure`. Ask for `diagnose` or `discover` first if
    you want them, since their pass over the text serves all the others.
    """

    def __init__(self, record: RecordLike, features: Features = None) -> None:
        self.record = open_record(record)
        self._reading = Reading(check_features(features))
        self._survey: Survey | None = None
        self._texts: list[pa.Table] = []  # of a small record, in its first `_texts_until` entries
        self._texts_until = 0
        self._discoveries: dict[float, Discovery] = {}

    def refresh(self) -> Analysis:
        """Take in the steps that were written since. Only their parts will be read."""
        old, new = self.record, Record(self.record.path, self.record.branch)
        read = self._reading.entries
        kept = {"_reading", "_survey", "_texts", "_texts_until"}
        has_grown = _hashes(old)[:read] == _hashes(new)[:read]  # and not gone back to a checkpoint
        state = {name: value for name, value in vars(self).items() if has_grown and name in kept}
        self.__dict__ = vars(Analysis(new, self._reading.features)) | state
        return self

    def selection(self) -> Selection:
        if reason := self.run.no_selection:
            raise InputError(reason)
        return self._selection

    def selection_by(self, column: str) -> SelectionByTask:
        self.require_text("by=")
        labels = list(self._read(partial(tasks.labels_of, column=column)))
        return tasks.select_by(self.run, column, labels)

    def what_if(
        self, weights: Mapping[str, float] | None = None, rewards: Features = None
    ) -> Selection:
        self.require_text("what_if")
        added, scores = check_features(rewards), {}
        if added:
            found = list(self._read(partial(blocks.Block.applied, features=added)))
            scores = {name: np.concatenate([each[name] for each in found]) for name in added}
        return select_under(self.run, weights, scores)

    def movement(self, route: Route = "auto") -> Movement:
        require_choice("route", route, ("auto", "batch"))
        if len(self.run.steps) < 2:
            raise InputError(
                "Movement needs samples from two steps or more, and this record has one."
            )
        return self._movement if route == "auto" else move(self.run, self._means, [])

    def cost(self) -> Cost:
        return self._cost

    def reconcile(self) -> Reconciliation:
        return self._books

    def discover(self, false_discovery_rate: float = FALSE_DISCOVERY_RATE) -> Discovery:
        rate = false_discovery_rate
        if not (isinstance(rate, float) and 0 < rate < 1):
            raise InputError(
                "discover takes no features, only a false_discovery_rate such as 0.02."
            )
        self.require_text("discover")
        if rate not in self._discoveries:
            counts, tested = self._count_phrases(rate)
            self._discoveries[rate] = discover_in(self.run, counts, self._fetch, rate, tested)
        return self._discoveries[rate]

    def diagnose(self) -> Examination:
        return self._examination

    def health(self) -> Health:
        self.require_text("health")
        return health_of(self.run)

    def require_text(self, task: str) -> None:
        if self.record.is_control:
            raise InputError(
                f"{task} needs a language model's record, and this is a control run's. "
                "Use selection, movement or reconcile."
            )

    @cached_property
    def run(self) -> Run:
        """The arrays that the estimators read."""
        record = self.record
        list(self._read(None))
        record.table("decisions")  # no estimator reads it, but it must verify too
        frame = Frame(
            self._reading.numbers,
            record.settings,
            updates=record.updates,
            probes=record.probes,
            gaps=record.gaps,
            notes=record.notes,
            head=record.head,
            metrics=record.metrics,
        )
        if record.is_control:
            return ControlRun(
                frame, record.config["action_space"][0], record.numbering("transitions")
            )
        return Run(frame)

    @cached_property
    def _means(self) -> BatchMeans:
        return BatchMeans(self.run)

    @cached_property
    def _forces(self) -> Forces | None:
        return measure_forces(self.run, self.run.probes)

    @cached_property
    def _selection(self) -> Selection:
        return select(self.run, self.run.advantage, self.run.parts, notes=self.run.notes)

    @cached_property
    def _movement(self) -> Movement:
        pushes = self._forces.by_reward if self._forces else None
        return move(self.run, self._means, self.run.probes, pushes)

    @cached_property
    def _cost(self) -> Cost:
        return cost_of(self.run, self.run.probes)

    @cached_property
    def _books(self) -> Reconciliation:
        parts = self._selection, self._movement, self._cost
        return reconcile_run(self.run, self._means, self._forces, *parts)

    @cached_property
    def _examination(self) -> Examination:
        discovery = None if self.record.is_control else self.discover()
        return examine(self.run, self._books, self._forces, discovery)

    def _read(self, also: Also | None, since: int = 0) -> Iterator[Any]:
        table = "transitions" if self.record.is_control else "rollouts"
        self.record.require_whole()
        if not self.record.entries_of(table):
            raise InputError(f"The record at {self.record.path} has no {table} yet. Train first.")
        return self._reading.extend(self.record, also, since)

    def _fetch(self, ids: np.ndarray) -> pa.Table:
        if not self._texts:
            return self.record.fetch(ids)
        return pa.concat_tables(self._texts).take(self.run.ids.searchsorted(ids))

    def _count_phrases(self, rate: float) -> tuple[Counts, int | None]:
        """The counts, and how many phrases they were chosen from, if they were."""
        record = self.record
        size = sum(piece.text_bytes for piece in record.pieces("rollouts") if piece.wanted_rows)
        if size <= SMALL_BYTES:
            self._texts += list(self._read(_text_of, self._texts_until))
            self._texts_until = len(record.lineage)
            texts = pa.concat_tables(self._texts)["text"].combine_chunks()
            return phrases.frequent(phrases.words_of(Cut(texts))), None
        survey = self._survey or Survey(_sample(record, size), record.settings, size)
        self._survey, self._texts, self._texts_until = (
            None,
            [],
            0,
        )  # in case the pass is interrupted
        survey.screen = replace(survey.screen, settings=record.settings)
        for found in self._read(survey.screen, survey.entries):
            survey.add(found)
        if screen := survey.recount(rate):
            for found in self._read(screen):
                survey.add(found)
        self._survey, survey.entries = survey, len(record.lineage)
        return survey.counts, survey.tested


def _hashes(record: Record) -> list[str]:
    return [record.entries[place].hash for place in record.lineage]


def _text_of(block: blocks.TextBlock) -> pa.Table:
    return block.rows.select(["id", "text"])


def _sample(record: Record, text_bytes: int) -> pa.Table:
    """About a block of rollouts, from the end of each third of the run."""
    _, firsts, counts = record.numbering("rollouts")
    ids = np.concatenate(list(map(np.arange, firsts, firsts + counts, strict=True)))
    window = 1 + len(ids) * blocks.BLOCK_BYTES // text_bytes // SAMPLED_WINDOWS
    return record.fetch(np.concatenate([p[-window:] for p in np.array_split(ids, SAMPLED_WINDOWS)]))
