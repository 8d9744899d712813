"""Which updates are probed and digested. Both depend on the configuration alone."""

import math
from typing import Literal

import numpy as np

from reward_lens.errors import InputError

Every = int | Literal["auto"]

FEWEST_PROBES = 10
BATCHES_PER_PROBE = 48
SHORT_RUN, ADJOINING = 256, 3
FEWEST_COSTLY_PROBES = 3
BATCHES_PER_COSTLY_PROBE = 160
DIGESTED_BYTES_PER_UPDATE = 16 * 2**20


def check_every(name: str, every: object) -> None:
    if every != "auto" and (type(every) is not int or every < 0):
        raise InputError(f'{name} is {every!r}. Use "auto", 0 for never, or a stride such as 1.')


def probed_spans(every: Every, batches: int) -> set[int] | range:
    """The fresh batches that open a probed span. A span ends at the next fresh batch."""
    spans = batches - 1
    if every == "auto":
        count = math.ceil(spans / BATCHES_PER_PROBE)
        if count >= FEWEST_PROBES or spans < SHORT_RUN:
            return _spread(min(spans, max(FEWEST_PROBES, count)), spans)
        # Adjoining spans share a probe. A short run is past the overhead target either way, and
        # keeps its spans apart so that the gaps between them stay short.
        apart = sorted(_spread(FEWEST_PROBES - ADJOINING, spans))
        return {*apart, *(span + 1 for span in apart[1::2][:ADJOINING])}
    return range(0, spans, every) if every else range(0)


def sparse_spans(batches: int) -> set[int]:
    """For a host whose spans are costly: none at all, unless there are enough to test closure."""
    count = (batches - 1) // BATCHES_PER_COSTLY_PROBE
    return _spread(count, batches - 1) if count >= FEWEST_COSTLY_PROBES else set()


def _spread(count: int, spans: int) -> set[int]:
    return set(np.linspace(0, spans - 1, max(count, 0)).round().astype(int).tolist())


def digest_stride(every: Every, trainable_bytes: int) -> int:
    return math.ceil(trainable_bytes / DIGESTED_BYTES_PER_UPDATE) if every == "auto" else every
