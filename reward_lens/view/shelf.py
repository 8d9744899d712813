"""A record's rollouts, read and searched on threads so that no page waits for the whole of it."""

import threading
from collections.abc import Callable, Sequence

import pyarrow as pa

from reward_lens.browse.listing import joined, listed
from reward_lens.browse.search import Search
from reward_lens.errors import InputError
from reward_lens.record import Record
from reward_lens.record.tables import Piece

KEPT_SEARCHES = 4


class Scan:
    """Makes a small table of each piece in turn, on a thread of its own."""

    def __init__(self, work: Callable[[pa.Table], pa.Table]) -> None:
        self._work, self._progress = work, threading.Condition()
        self._pieces: Sequence[Piece] = ()
        self._error: Exception | None = None
        self._is_running = self.is_paused = False
        self.tables: list[pa.Table] = []

    @property
    def share(self) -> float:
        """Of the pieces, that is done."""
        return len(self.tables) / len(self._pieces) if self._pieces else 1.0

    def reach(self, pieces: Sequence[Piece]) -> None:
        """Go on to the end of these, which begin with those that it has had."""
        with self._progress:
            self._pieces, self.is_paused = pieces, False
            if not (self._is_running or self._error) and self.share < 1:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()

    def wait(self, seconds: float, has_enough: Callable[[], object] = bool) -> None:
        """Until it has enough or is done. A part that does not verify raises here."""
        with self._progress:
            self._progress.wait_for(lambda: not self._is_running or has_enough(), seconds)
        if self._error:
            raise self._error

    def _run(self) -> None:
        while piece := self._next():
            try:
                self.tables.append(self._work(piece.read()))
            except Exception as error:
                self._error = error

    def _next(self) -> Piece | None:
        with self._progress:
            self._is_running = self.share < 1 and not (self._error or self.is_paused)
            self._progress.notify_all()
            return self._pieces[len(self.tables)] if self._is_running else None


class Shelf:
    """`pieces` only grows, by the rows of the ledger's newer entries."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.listing = Scan(listed)
        self._entries = 0
        self._searches: dict[Search, Scan] = {}
        self._lock = threading.Lock()

    def extend(self, record: Record) -> None:
        new = set(record.lineage[self._entries :])
        self.pieces = [*self.pieces, *record.pieces_under(new)]
        self._entries = len(record.lineage)
        self.listing.reach(self.pieces)

    def listed(self) -> pa.Table:
        """As much as has been read, which is at least one part."""
        self.listing.wait(60, lambda: self.listing.tables)
        if not self.listing.tables:
            raise InputError("This record has no rollouts yet.")
        return joined(list(self.listing.tables))

    def searching(self, search: Search) -> Scan:
        """Only the latest search runs. An earlier one goes on from where it was when asked for."""
        with self._lock:
            scan = self._searches.pop(search, None) or Scan(search.hits)
            for other in self._searches.values():
                other.is_paused = True
            self._searches = dict([*self._searches.items(), (search, scan)][-KEPT_SEARCHES:])
            scan.reach(self.pieces)
        return scan
