"""Check stored rows against the ledger, and the ledger against a head kept elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass

from reward_lens.record.ledger import Entry
from reward_lens.record.parallel import over_parts
from reward_lens.record.tables import Layout, Piece
from reward_lens.result import Result, bullets, noted
from reward_lens.wording.notes import say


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


def check_tables(layouts: Mapping[str, Layout]) -> list[str]:
    """Read every part, and name the first entry of each table that its rows do not bear out."""
    problems = []
    for table, (pieces, missing, _) in layouts.items():
        checked = over_parts(Piece.altered, [(piece,) for piece in pieces], f"Verifying {table}")
        if altered := [claim for claims in checked for claim in claims]:
            code = "also_altered" if altered[1:] else "altered"
            problems.append(say(code, table=table, step=altered[0].step, more=len(altered) - 1))
        elif missing:
            problems.append(say("missing", table=table, step=missing[0].step))
    return problems


def check_head(entries: list[Entry], head: str) -> list[str]:
    if any(entry.hash == head for entry in entries):
        return []
    return [say("unknown_head", head=head, step=entries[-1].core["step"] if entries else 0)]
