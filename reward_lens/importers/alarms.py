"""The callback's live warnings, for a record that is being filled from files."""

import numpy as np
from blake3 import blake3

from reward_lens.measure.discovery.findings import Finding
from reward_lens.record import Record
from reward_lens.recorder.alerts import Alert
from reward_lens.recorder.intended import Intended
from reward_lens.recorder.language.watch import Watch
from reward_lens.stats.groups import Groups


class Alarms:
    """It reads the record, so after a restart or a resume it knows what it knew before."""

    def __init__(self, intended: Intended) -> None:
        self._intended = intended
        self._watch: Watch | None = None
        self._seen: list[int] = []  # places in the ledger

    def new_in(self, record: Record) -> dict[str, Alert]:
        """The warnings that the ledger does not list yet, by a digest of what each is about."""
        places = record.numbering("rollouts")[0].tolist()
        if self._watch is None or places[: len(self._seen)] != self._seen:
            self.close()
            settings = record.settings[max(record.settings)]
            self._watch, self._seen = Watch(settings, self._intended), []
        unseen, self._seen = set(places[len(self._seen) :]), places
        alerts: list[Alert] = []
        for piece in record.pieces_under(unseen):
            (rows,) = piece.read().combine_chunks().to_batches()
            batches = Groups(rows["batch"].to_numpy())
            for batch in range(len(batches)):
                # A copy, so that the window does not hold on to the whole part.
                self._watch.add_rollouts(rows.take(np.r_[batches.rows(batch)]))
                alerts += self._watch.ready()
        self._watch.catch_up()
        told = {core["about"] for _, core in record.entries if core["kind"] == "warned"}
        found = {_about(alert): alert for alert in (*alerts, *self._watch.ready())}
        return {about: alert for about, alert in found.items() if about not in told}

    def close(self) -> None:
        if self._watch:
            self._watch.close(waits=False)


def _about(alert: Alert) -> str:
    cause = alert.cause
    subject = [cause.reward, cause.phrase] if isinstance(cause, Finding) else sorted(cause.subject)
    return blake3(repr((alert.kind, subject, cause.where)).encode()).hexdigest(8)
