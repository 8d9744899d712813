"""A description of each kind of file that trainers and evaluators leave, and telling them apart."""

from collections.abc import Sequence
from pathlib import Path

from reward_lens.errors import InputError
from reward_lens.importers.files import JSON, PARQUET, kind_of
from reward_lens.importers.formats import any_table
from reward_lens.importers.formats.atropos import ATROPOS
from reward_lens.importers.formats.nemo import NEMO
from reward_lens.importers.formats.traces import TRACES
from reward_lens.importers.formats.trl import SWIFT, TRL
from reward_lens.importers.formats.verifiers import VERIFIERS
from reward_lens.importers.formats.verl import VERL
from reward_lens.importers.imported import Format
from reward_lens.importers.roles import Roles, is_header, names_the_step
from reward_lens.importers.table import Row

KNOWN = {each.name: each for each in (TRACES, NEMO, ATROPOS, SWIFT, TRL, VERL, VERIFIERS)}
NAMES = ("auto", *KNOWN, "table")


def choose(name: str, given: Roles, file: Path, head: Sequence[Row]) -> Format:
    """The format of that name, or the one that the first rows of the first file show."""
    columns = list(dict.fromkeys(column for row in head for column in row.cells))
    if name == "auto" and not given:
        fitting = (each for each in KNOWN.values() if not each.lacking(columns))
        name = next((each.name for each in fitting if _is_its_own(each, file, head[0])), "table")
    if name in ("auto", "table"):
        return any_table.describe(head, given, file)
    if given:
        raise InputError(f"Columns are mapped only for the format 'table', not {name!r}.")
    if missing := KNOWN[name].lacking(columns):
        raise InputError(f"A {name} file needs the columns {', '.join(missing)}.")
    return KNOWN[name]


def _is_its_own(format: Format, file: Path, first: Row) -> bool:
    """Whether that program wrote the file. Someone's own table may have the same columns."""
    cells, is_wandb = first.cells, file.name.lower().endswith(".table.json")
    if format is TRL:
        return (is_wandb or kind_of(file) in PARQUET) and "group" not in cells
    if kind_of(file) not in JSON:
        return False
    if format is TRACES:
        return not is_header(list(cells), {})
    if format is SWIFT:
        return is_wandb or isinstance(cells.get("step", cells.get("gen_step")), list)
    if format is VERIFIERS:
        return bool(cells.keys() & {"example_id", "id"}) and not any(map(names_the_step, cells))
    return True
