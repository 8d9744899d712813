"""The report's own checks and detectors, on a window of a run that is still training."""

from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

import pyarrow as pa

from reward_lens.measure.diagnose.signal import RATE, signal_faults
from reward_lens.measure.discovery.discover import discover_in
from reward_lens.measure.discovery.findings import Finding
from reward_lens.measure.discovery.picks import is_part
from reward_lens.measure.discovery.texts import Texts
from reward_lens.measure.frame.blocks import TextBlock
from reward_lens.measure.frame.run import Frame, Run
from reward_lens.record.schema import UPDATES
from reward_lens.record.settings import Settings
from reward_lens.recorder.alerts import Alert
from reward_lens.recorder.intended import Intended
from reward_lens.wording import findings as wording

FALSE_ALARMS = 0.01
FEWEST_ROLLOUTS = 32  # in which a finding could pass its test
MOST_FINDINGS = 5


class Window(NamedTuple):
    batches: tuple[pa.RecordBatch, ...]
    updates: tuple[dict[str, Any], ...]
    metrics: pa.Table


class Examiner:
    """Each warning is given once, and the error rate holds however often it looks."""

    def __init__(self, settings: Settings, intended: Intended) -> None:
        self.settings, self._intended, self._looks = settings, intended, 0
        self._faults: set[object] = set()
        self._findings: list[Finding] = []

    def examine(self, window: Window) -> list[Alert]:
        self._looks += 1
        share = 5 / (self._looks + 4) / (self._looks + 5)  # of the rate. These sum to 1.
        rows = _joined(pa.Table.from_batches([batch]) for batch in window.batches)

        def read[T](work: Callable[[TextBlock], T]) -> Iterator[T]:
            return map(work, TextBlock.each_of(rows))

        numbers = _joined(read(lambda block: block.numbers({}))).combine_chunks()
        updates = pa.Table.from_pylist(list(window.updates), UPDATES)
        run = Run(Frame(numbers, {0: self.settings}, updates, metrics=window.metrics))
        step = int(run.steps[-1])
        alerts = list(self._new_faults(run, share * RATE, step))
        if len(self._findings) < MOST_FINDINGS and rows.num_rows >= FEWEST_ROLLOUTS:
            found = discover_in(run, read, rows["text"].nbytes, share * FALSE_ALARMS)
            *_, latest = TextBlock.each_of(rows)
            alerts += self._new_findings(found.unexpected, Texts.of(latest.rows), step)
        return alerts

    def _new_faults(self, run: Run, rate: float, step: int) -> Iterator[Alert]:
        for fault in signal_faults(run, rate):
            if not (fault.key in self._faults or self._intended.covers(fault)):
                self._faults.add(fault.key)
                yield Alert(fault.kind, step, fault.headline, " ".join(fault.told), fault)

    def _new_findings(self, found: list[Finding], texts: Texts, step: int) -> Iterator[Alert]:
        """With more data a behaviour may be named otherwise, but it marks the same rollouts."""
        for finding in filterfalse(self._intended.covers, found):
            holds = finding.feature.over(texts)
            is_known = any(
                told.phrase == finding.phrase or is_part(told.feature.over(texts), holds)
                for told in self._findings
                if told.reward == finding.reward
            )
            if not is_known and finding.ended is None and len(self._findings) < MOST_FINDINGS:
                self._findings.append(finding)
                yield Alert("finding", step, finding.headline, wording.warning(finding), finding)


def _joined(tables: Iterator[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")
