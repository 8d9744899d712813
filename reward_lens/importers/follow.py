"""Keep a record equal to an import of files that a trainer is still writing.

Each change is read into the same layout that an import would make. A step that the record lacks is
added. If one that it has now reads otherwise, the record goes back to there, as on a resume.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from reward_lens.errors import InputError
from reward_lens.importers import disk
from reward_lens.importers.alarms import Alarms
from reward_lens.importers.build import Layout
from reward_lens.importers.files import UnfinishedError, kind_of
from reward_lens.importers.growing import Growing, refreshed
from reward_lens.importers.places import shown
from reward_lens.importers.reading import Reading
from reward_lens.importers.roles import ColumnMap
from reward_lens.importers.table import Table
from reward_lens.record import Record, folders
from reward_lens.recorder import resuming
from reward_lens.recorder.alerts import Alert
from reward_lens.recorder.intended import Intended, Marks
from reward_lens.recorder.language.recorder import LanguageRecorder
from reward_lens.recorder.session import Session
from reward_lens.wording.notes import Coded, coded

SETTLED = 1.0  # seconds without a write, after which a step of the usual size is whole
PATIENCE = 30.0  # the same for a smaller step, and for giving up on a file that stops short

Summaries = dict[int, dict[str, Any]]


def default_path(source: Path) -> Path:
    """Hidden from the Hub by its underscore, and found by `open_record` of the run's folder."""
    is_file = source.is_file() or (not source.exists() and kind_of(source))
    return source.with_name(f"_watch-{source.stem}") if is_file else source / "_watch"


@contextmanager
def following(
    source: Path,
    path: Path,
    on_warning: Callable[[Alert], None],
    format: str = "auto",
    columns: ColumnMap | None = None,
    intended: Marks = None,
) -> Iterator[Follower]:
    reading = Reading(format, columns)
    with (
        disk.spool_beside(path) as spool,
        closing(
            Follower(source, path, reading, spool, on_warning, Intended.of(intended))
        ) as follower,
    ):
        yield follower


class Follower:
    """Call `poll` now and then, and `finish` at the end.

    Attributes:
        steps: A summary of each that the record holds.
        notes: What was inferred in reading them.
    """

    def __init__(
        self,
        source: Path,
        path: Path,
        reading: Reading,
        spool: IO[bytes],
        on_warning: Callable[[Alert], None],
        intended: Intended,
    ) -> None:
        self.source, self.path, self._on_warning = source, path, on_warning
        self._reading, self._spool, self._alarms = reading, spool, Alarms(intended)
        self._files: list[Growing] = []
        self._began = time.monotonic()
        self._considered: object = None
        self._recorder: LanguageRecorder | None = None
        self.steps: Summaries = {}
        self.notes: list[Coded] = []
        self._config: dict[str, Any] = {}
        self._is_known_run = not folders.manifest_of(path)
        if self._is_known_run:
            folders.require_free(path)
        else:
            self._recall(Record(path))

    @property
    def quiet(self) -> float:
        """For how many seconds no file has changed or appeared."""
        return min((file.quiet for file in self._files), default=time.monotonic() - self._began)

    def poll(self, is_last: bool = False) -> None:
        """Bring the record up to date, and give any new warnings."""
        self._files = refreshed(self.source, self._files, self._reading, self._spool, is_last)
        # A file that stops short before later ones is being written anew, or was given up.
        short = [file for file in self._files[:-1] if file.cut]
        if not is_last and any(file.quiet < PATIENCE for file in short):
            return
        files = [file for file in self._files if file not in short and any(file.parts)]
        quiet = math.inf if is_last else files[-1].quiet if files else 0
        state = [(f.path, f.state) for f in self._files], quiet >= SETTLED, quiet >= PATIENCE
        if not files or (state == self._considered and not is_last):
            return
        self._considered = state
        try:
            layout, held = self._whole_steps(files, quiet)
        except UnfinishedError:
            if is_last:
                raise
            return
        if layout:
            cut = (file for file in self._files if file.cut) if is_last else short
            layout.source.inferred += [coded("file_cut", file=shown(file.path)) for file in cut]
            self._extend(layout, held)
            self._warn()

    def finish(self) -> None:
        """Take the last step unless it is cut short, and mark the record as ended."""
        self.poll(is_last=True)
        if self._recorder or (self.steps and not Record(self.path).has_ended):
            self._opened().session.note("end")

    def close(self) -> None:
        self._alarms.close()
        self._close_record()

    def _recall(self, record: Record) -> None:
        if not record.config.get("follows"):
            raise InputError(f"{self.path} holds a record that watch did not write. Name another.")
        for core in record.events("followed"):
            self.steps[core["step"]], self.notes = core["summary"], core["notes"]
        self._config = record.config
        self._is_known_run = not self.steps

    def _whole_steps(self, files: list[Growing], quiet: float) -> tuple[Layout | None, int | None]:
        """The layout, and the newest step if it was held back because more of it may come."""
        paths = [file.path for file in files]
        rows = Table.joined([part for file in files for part in file.parts])
        layout = self._reading.lay_out(rows, paths)
        source, newest, sizes = layout.source, layout.steps[-1], layout.batches.sizes
        if source.steps is None:
            raise InputError(
                f"{self.source} does not say at which step each rollout was sampled, so there are "
                "no steps to follow. Use reward-lens import, or --column step=NAME."
            )
        is_full = len(sizes) > 1 and sizes[-1] >= sizes[-2]
        is_whole = quiet >= SETTLED if is_full else quiet >= PATIENCE and not files[-1].cut
        if is_whole or self.steps.get(newest, {}).get("rollouts") == sizes[-1]:
            return layout, None
        if len(sizes) == 1:
            return None, newest
        earlier = rows.without(source.rows.take(source.steps == newest))
        return self._reading.lay_out(earlier, paths), newest

    def _extend(self, layout: Layout, held: int | None) -> None:
        layout.require_groups()
        wanted = {step: layout.summary(batch) for batch, step in enumerate(layout.steps)}
        self._require_same_run(wanted)
        # A trainer may delete its older files, and their steps stay.
        names = {shown(file.path) for file in self._files}
        own = {
            step: summary
            for step, summary in self.steps.items()
            if step != held and (step >= layout.steps[-1] or summary["file"] in names)
        }
        differing = [step for step in own if step not in wanted]
        differing += [step for step in wanted if wanted[step] != self.steps.get(step)]
        first = min(differing, default=max([*self.steps, *wanted]) + 1)
        if any(step >= first for step in self.steps):
            self._close_record()
            self.steps = {step: each for step, each in self.steps.items() if step < first}
            self.notes = []
        self._config = layout.config | {"follows": True}
        for batch, step in enumerate(layout.steps):
            if step >= first:
                layout.write(batch, self._opened())
                self.steps[step] = wanted[step]
                self._mark(layout, step)
        if self._notes_of(layout) != self.notes:
            self._mark(layout, max(self.steps))

    def _require_same_run(self, wanted: Summaries) -> None:
        shared = wanted.keys() & self.steps.keys()
        self._is_known_run |= any(wanted[s]["first"] == self.steps[s]["first"] for s in shared)
        if not self._is_known_run:
            raise InputError(
                f"{self.path} holds a run that shares no step with {self.source}. "
                "Name another path for this one's record."
            )

    def _notes_of(self, layout: Layout) -> list[Coded]:
        rollouts = sum(summary["rollouts"] for summary in self.steps.values())
        groups = sum(summary["groups"] for summary in self.steps.values())
        return layout.notes(rollouts, groups, len(self.steps))

    def _mark(self, layout: Layout, step: int) -> None:
        """Only a step with this entry counts as written."""
        self.notes = self._notes_of(layout)
        self._opened().session.note("followed", summary=self.steps[step], notes=self.notes)

    def _warn(self) -> None:
        for about, alert in self._alarms.new_in(Record(self.path)).items():
            self._on_warning(alert)
            self._opened().session.note("warned", about=about)
        if self._recorder:
            self._recorder.session.sync()

    def _opened(self) -> LanguageRecorder:
        """The recorder, going on from the last step that counts."""
        if not self._recorder:
            if not folders.manifest_of(self.path):
                self._create()
            last = max(self.steps, default=None)
            point = resuming.before_step(self.path, 0 if last is None else last + 1)
            facts = {"config": self._config}
            session = Session(point or self.path, {}, last or 0, facts, allows_gaps=False)
            self._recorder = LanguageRecorder.within(session, None)
        return self._recorder

    def _create(self) -> None:
        """All at once, so that no kill leaves a folder that is neither empty nor a record."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="_import-", dir=self.path.parent) as scratch:
            draft = Path(scratch) / "record"
            Session(draft, {}, 0, {"config": self._config}, allows_gaps=False).close()
            draft.rename(self.path)

    def _close_record(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.session.close()
