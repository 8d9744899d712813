"""Check stored rows against the ledger, and the ledger against a head kept elsewhere."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from reward_lens.record import parts
from reward_lens.record.digest import row_digests
from reward_lens.record.ledger import Entry
from reward_lens.result import Result, bullets, noted


@dataclass(frozen=True, repr=False)
class Verification(Result):
    """`problems` are differences from the ledger. `notes` also apply to a whole log."""

    ok: bool
    head: str
    entries: int
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        state = "verifies" if self.ok else "DOES NOT VERIFY"
        title = f"The record {state}: {self.entries:,} entries, head {self.head}"
        return noted(self.notes, title, bullets(self.problems))


class Checked(NamedTuple):
    """A table's parts, cut to the rows that the ledger covers, and what is wrong with them."""

    parts: list[pa.Table]
    problem: str | None
    surplus: int
    sound: int  # how many of its entries match, from the first on


def check_table(folder: Path, cores: list[dict[str, Any]]) -> Checked:
    """Read the table in `folder` and compare it with its ledger entries, in order."""
    tables: list[pa.Table] = []
    altered: list[int] = []
    done = surplus = 0
    for path in parts.list_parts(folder):
        try:
            part = parts.read_part(path)
            stop, covered = done, 0
            while stop < len(cores) and covered < part.rows.num_rows:
                covered += cores[stop]["rows"]
                stop += 1
            tables.append(part.rows.slice(0, covered))
            altered += [done + i for i in _altered(tables[-1], cores[done:stop])]
        except MemoryError:  # Arrow's own kind would otherwise pass for damage
            raise
        except pa.ArrowException, OSError, ValueError, TypeError:
            break
        surplus += max(0, part.rows.num_rows - covered - part.last_batch)
        done = stop
    if altered:
        later = f" So do {len(altered) - 1} later entries." if altered[1:] else ""
        step = cores[altered[0]]["step"]
        problem = f"The {folder.name} of step {step} differ from the ledger.{later}"
    elif done < len(cores):
        problem = f"The {folder.name} from step {cores[done]['step']} on are missing or unreadable."
    else:
        problem = None
    return Checked(tables, problem, surplus, min(altered, default=done))


def _altered(table: pa.Table, cores: list[dict[str, Any]]) -> list[int]:
    if not cores:
        return []
    (batch,) = table.combine_chunks().to_batches()
    ends = accumulate((core["rows"] for core in cores), initial=0)
    digests = row_digests(batch, [min(end, batch.num_rows) for end in ends])
    return [i for i, digest in enumerate(digests) if digest != cores[i]["sha256"]]


def check_head(entries: list[Entry], head: str) -> list[str]:
    if any(entry.hash == head for entry in entries):
        return []
    step = entries[-1].core["step"] if entries else 0
    return [
        f"The head {head} is not in the ledger, which ends at step {step}: "
        "its tail was cut off, it was rewritten, or the head is another run's."
    ]


def outside_changes(updates: pa.Table) -> list[str]:
    """Report weights that differ between the end of one update and the start of the next."""
    names = ("step", "optimizer", "weights_before", "weights_after")
    latest: dict[str | None, tuple[int, str | None]] = {}
    changed = []
    for step, optimizer, before, after in zip(
        *(updates[n].to_pylist() for n in names), strict=True
    ):
        ended_at, ended = latest.get(optimizer, (0, None))
        if ended and before and ended != before:
            changed.append(ended_at)
        latest[optimizer] = step, after
    if not changed:
        return []
    return [
        f"The weights changed outside the optimiser {len(changed)} time(s), "
        f"first after step {changed[0]}."
    ]
