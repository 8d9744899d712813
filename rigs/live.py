"""Give a finished record to the live watch, batch by batch."""

from collections import defaultdict
from concurrent.futures import wait
from unittest import mock

import numpy as np

from reward_lens.recorder.intended import Intended
from reward_lens.recorder.language import examiner, watch


def replayed(record, window=watch.WINDOW_ROWS, finds=True):
    """The warnings of a run whose steps are slow enough for every look to finish."""
    watcher, alerts = watch.Watch(record.settings[0], Intended()), []
    metrics, updates = defaultdict(list), defaultdict(list)
    for by_step, table in ((metrics, record.metrics), (updates, record.updates)):
        for row in table.to_pylist():
            by_step[row["step"]].append(row)
    if "grad_norm" in record.metrics["name"].to_pylist():  # a made-up run's updates are blanks
        updates.clear()
    (rows,) = record.table("rollouts").combine_chunks().to_batches()
    with (
        mock.patch.object(watch, "WINDOW_ROWS", window),
        mock.patch.object(examiner, "MOST_FINDINGS", examiner.MOST_FINDINGS * finds),
    ):
        for step in range(rows["step"][-1].as_py() + 2):
            watcher.history.add(metrics[step])
            for update in updates[step]:
                watcher.add_update(update)
            if len(batch := rows.take(np.flatnonzero(rows["step"].to_numpy() == step))):
                watcher.add_rollouts(batch)
            wait(watcher._pending)
            alerts += watcher.ready()
        watcher.close()
    return [*alerts, *watcher.ready()]
