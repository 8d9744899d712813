"""From a run's files to its rollouts: recognise the format, then reshape each row."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

from reward_lens.errors import InputError
from reward_lens.importers import formats, roles
from reward_lens.importers.build import Layout
from reward_lens.importers.files import UnfinishedError, read_rows
from reward_lens.importers.imported import Format
from reward_lens.importers.places import shown, step_of
from reward_lens.importers.reshape import SHARED, name_cells, through
from reward_lens.importers.table import Row, Table
from reward_lens.result import require_choice

HEAD = 16  # rows, which show the format


class Reading:
    """What the user said of the files, and the format once the first of them has shown it."""

    def __init__(self, format: str, columns: roles.ColumnMap | None) -> None:
        require_choice("format", format, formats.NAMES)
        self._name, self._given = format, roles.checked(columns or {})
        self._format: Format | None = None

    def rows(self, file: Path, skip: int = 0) -> Iterator[Row]:
        """As the file has them."""
        return read_rows(file, partial(roles.is_header, given=self._given), skip)

    def rollouts(self, file: Path, rows: Iterable[Row]) -> Iterable[Row]:
        """A row for each rollout in these rows of the file."""
        format = self._format = self._format or self._recognise(file)
        if format is None:
            return rows  # there are none, but reading them may say why
        rows = through([name_cells], rows)
        if format.takes_step_from_path and (step := step_of(file)) is not None:
            rows = (Row(row.place, row.cells | {"step": step}) for row in rows)
        return through(format.steps, rows)

    def lay_out(self, rollouts: Table, files: Sequence[Path]) -> Layout:
        if not (self._format and rollouts):
            raise InputError(f"{files[0]} has no rows.")
        if len(files) > 1:
            _require_no_copies(rollouts, files[-1])
        return Layout(self._format.understand(rollouts, files), self._format.name)

    def _recognise(self, file: Path) -> Format | None:
        head: list[Row] = []
        with suppress(UnfinishedError):
            head.extend(islice(through([name_cells], self.rows(file)), HEAD))
        return formats.choose(self._name, self._given, file, head) if head else None


def _require_no_copies(rows: Table, last: Path) -> None:
    """A table that is logged again as it grows begins each file with the rows of the one before."""
    first = rows[0].file
    count = sum(1 for _ in takewhile(lambda row: row.file == first, rows))

    def spelled(index: int) -> str:
        return repr(rows[index].cells | {SHARED: None})  # since NaN differs from itself

    if 2 <= count <= len(rows) / 2 and all(spelled(i) == spelled(count + i) for i in range(count)):
        raise InputError(
            f"{rows[count].file} repeats the rows of {first}, which would count them twice. "
            f"If each file holds all the rows so far, name only the last, {shown(last)}."
        )
