"""One analysis of one record: it reads the text once, and computes each quantity once."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from reward_lens.errors import InputError
from reward_lens.measure.compare import comparison, rescoring, what_if
from reward_lens.measure.compare.comparison import Comparison
from reward_lens.measure.compare.faults import carried_faults
from reward_lens.measure.compare.pay import amounts_in
from reward_lens.measure.compare.rescoring import Rewards
from reward_lens.measure.compare.verdicts import Pair, Side
from reward_lens.measure.compare.what_if import Preview, Weights
from reward_lens.measure.diagnose.examination import Examination, examine
from reward_lens.measure.diagnose.health import Health, health_of
from reward_lens.measure.discovery.discover import FALSE_DISCOVERY_RATE, discover_in
from reward_lens.measure.discovery.findings import Discovery, Finding
from reward_lens.measure.frame.control import ControlRun
from reward_lens.measure.frame.reading import Also, Reading
from reward_lens.measure.frame.run import Features, Frame, Run
from reward_lens.measure.movement.batch import BatchMeans
from reward_lens.measure.movement.totals import Movement, Route, move
from reward_lens.measure.reconcile.books import Reconciliation, reconcile_run
from reward_lens.measure.reconcile.cost import Cost, cost_of
from reward_lens.measure.reconcile.credit import Credits
from reward_lens.measure.reconcile.forces import Forces, measure_forces
from reward_lens.measure.reconcile.terms import measure_terms
from reward_lens.measure.selection import tasks
from reward_lens.measure.selection.differential import Selection, select
from reward_lens.measure.selection.tasks import SelectionByTask
from reward_lens.record import Record, RecordLike, open_record
from reward_lens.record.rollout import check_features
from reward_lens.result import require_choice
from reward_lens.wording.notes import say


class Analysis:
    """Ask several questions of a record, or follow one that grows, without reading it again.

    Each method is the function of that name in `measure`.

    Args:
        encoder: A sentence-transformers model, by name or folder, for discovery.
    """

    def __init__(
        self, record: RecordLike, features: Features = None, *, encoder: str | None = None
    ) -> None:
        self.record, self._encoder = open_record(record), encoder and str(encoder)
        self._reading = Reading(check_features(features))
        self._discoveries: dict[float, Discovery] = {}

    def refresh(self) -> Analysis:
        """Take in the steps that were written since. Only discovery reads the others again."""
        old, new, reading = self.record, Record(self.record.path, self.record.branch), self._reading
        self.__dict__ = vars(Analysis(new, reading.features, encoder=self._encoder))
        if new.continues(old):
            self._reading = reading
        return self

    def selection(self) -> Selection:
        if reason := self.run.no_selection:
            raise InputError(reason)
        return self._selection

    def selection_by(self, column: str) -> SelectionByTask:
        self.require_text("by=")
        labels = list(self._read(partial(tasks.labels_of, column=column)))
        return tasks.select_by(self.run, column, labels)

    def what_if(self, weights: Weights = None, rewards: Rewards = None) -> Preview:
        self.require_text("what_if")
        added = rescoring.named(rewards)
        weighted = what_if.weighted(self.run, weights, added)
        notes = (*what_if.caveats(self.run, added), *self.run.notes)
        run = what_if.rescored(self.run, weighted, rescoring.rescore(self.record, added))
        findings = self.discover().unexpected
        side = self._side(findings)
        pair, changed = Pair(side, side._replace(run=run)), {*added, *(weights or ())}
        return Preview(
            **vars(select(run, run.advantage, run.parts, notes=notes)),
            findings=tuple(pair.preview(f, i, changed) for i, f in enumerate(findings)),
            faults=tuple(carried_faults(self.run, run)),
        )

    def compare(self, after: Analysis) -> Comparison:
        """This is the run before."""
        self.require_text("compare")
        after.require_text("compare")
        old, new = self.discover().unexpected, after.discover().unexpected
        runs = self.run, after.run
        is_continued = bool(self.run.steps[-1] < after.run.steps[0])
        pair = Pair(self._side(old + new), after._side(old + new), is_continued)
        return Comparison(
            features=comparison.differences(runs, (self._selection, after._selection)),
            notes=(say("one_run_each"),),
            findings=tuple(comparison.carried(pair, old, new)),
            faults=tuple(carried_faults(*runs)),
            settings=comparison.differing((self.record, after.record), runs),
            summary=f"After: {after.discover().summary}",
        )

    def halves(self, step: int | None = None) -> tuple[Analysis, Analysis]:
        """Before and from `step`. By default that is the last resume or change of weights."""
        self.require_text("compare")
        first, last = self.run.steps[[0, -1]].tolist()
        changes = [*self.record.settings, *(stretch.start for stretch in self.run.stretches)]
        marks = sorted({first, *(each for each in changes if first < each <= last)})
        if step is None and len(marks) == 1:
            raise InputError(
                "This run was never resumed and its weights never changed. Give a second record, "
                "or the step at which the reward changed."
            )
        step = marks[-1] if step is None else step
        if not first < step <= last:
            raise InputError(f"The step must be from {first + 1} to {last}, and is {step}.")
        start = max(each.start for each in self.run.stretches if each.start < step)
        before, after = (
            Analysis(self.record.between(*steps), self._reading.features, encoder=self._encoder)
            for steps in ((start, step), (step, math.inf))
        )
        return before, after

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
            size = sum(p.text_bytes for p in self.record.pieces("rollouts") if p.wanted_rows)
            # Its many small products gain nothing from threads, which would spin between them.
            with threadpool_limits({"libscipy_openblas": 1}):
                found = discover_in(self.run, self._read, size, rate, self._encoder)
            self._discoveries[rate] = found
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
    def _credits(self) -> Credits | None:
        return Credits(self._forces, measure_terms(self._forces)) if self._forces else None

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
        return reconcile_run(self.run, self._means, self._credits, *parts)

    @cached_property
    def _examination(self) -> Examination:
        discovery = None if self.record.is_control else self.discover()
        return examine(self.run, self._books, self._credits, discovery)

    def _side(self, findings: Sequence[Finding]) -> Side:
        count = partial(amounts_in, [(finding.feature, finding.per_use) for finding in findings])
        blocks = self._read(count) if findings else [np.zeros((len(self.run.ids), 0))]
        return Side(self.run, np.concatenate(list(blocks)))

    def _read(self, also: Also | None) -> Iterator[Any]:
        table = "transitions" if self.record.is_control else "rollouts"
        self.record.require_whole()
        if not self.record.entries_of(table):
            raise InputError(f"The record at {self.record.path} has no {table} yet. Train first.")
        return self._reading.extend(self.record, also)
