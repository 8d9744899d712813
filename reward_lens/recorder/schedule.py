"""Which updates are probed and digested. Both depend on the configuration alone."""

import math
from typing import Literal, NamedTuple

import numpy as np

from reward_lens.errors import InputError
from reward_lens.wording.notes import Coded, coded

Every = int | Literal["auto"]
Spans = set[int] | range

ALLOWANCE = 0.04  # of training's time, which leaves the rest of 5% for recording and digests
FOR_BUDGETS = 0.25  # of the allowance
FOR_RIDES = 0.8  # of what the budgets leave, at most
LEAST_RESCUED = 0.25  # of a batch on which closure is tested
SPANS_PER_BUDGET = 8  # for a tiny model
FEWEST_PROBES = 10
BATCHES_PER_PROBE = 48
SHORT_RUN, ADJOINING = 256, 3
FEWEST_COSTLY_PROBES = 3
BATCHES_PER_COSTLY_PROBE = 160
DIGESTED_BYTES_PER_UPDATE = 16 * 2**20


def check_every(name: str, every: object) -> None:
    if every != "auto" and (type(every) is not int or every < 0):
        raise InputError(f'{name} is {every!r}. Use "auto", 0 for never, or a stride such as 1.')


class Costs(NamedTuple):
    """What a language model's batch costs, in forward passes over it.

    Attributes:
        batch: Sampling it and training on it.
        scoring: Scoring it in a pass of our own.
        ride: Scoring it in the trainer's pass, or None if that cannot be done.
        budget: Replaying each part of its loss.
        is_tiny: Whether all of these take only milliseconds.
    """

    batch: float
    scoring: float
    ride: float | None
    budget: float
    has_loss_terms: bool
    is_tiny: bool


class Plan(NamedTuple):
    """Which of a run's fresh batches open a span. A span ends at the next fresh batch.

    Attributes:
        budgeted: Those of the `spans` in which each part of the loss is measured.
        rescued: The share of a batch that a probe may score in passes of its own.
    """

    batches: int
    spans: Spans
    budgeted: Spans
    rescued: float = 1.0
    note: Coded | None = None
    first: int = 0

    def is_due(self, batch: int) -> bool:
        is_end = batch in (self.first, self.batches - 1)
        return bool(self.spans) and (is_end or batch in self.spans or batch - 1 in self.spans)

    def resumed(self, first: int) -> Plan:
        """A budget that the checkpoint cut in two is taken again."""
        if first - 1 not in self.budgeted or first in self.budgeted:
            return self._replace(first=first)
        return self._replace(
            first=first, spans={*self.spans, first}, budgeted={*self.budgeted, first}
        )


def plan_probes(every: Every, batches: int, costs: Costs, has_budget: bool = True) -> Plan:
    """By default, as many probes as fit in ALLOWANCE of the run."""
    spans = max(batches - 1, 0)
    if every != "auto":
        plan = Plan(batches, range(0, spans, every), range(0, spans, every))
    elif costs.is_tiny:
        count = spans if costs.has_loss_terms else max(FEWEST_PROBES, spans // SPANS_PER_BUDGET)
        plan = Plan(batches, range(spans), _spread(min(count, spans), spans))
    else:
        plan = _affordable(batches, costs._replace(budget=costs.budget * has_budget))
    return plan if has_budget else plan._replace(budgeted=range(0))


def _affordable(batches: int, costs: Costs) -> Plan:
    spans, allowance = max(batches - 1, 0), ALLOWANCE * costs.batch * batches
    if costs.ride is None:
        count = int(allowance / (costs.budget + 2 * costs.scoring))
        probed = budgeted = _inner(count, spans)
        rescued = 1.0
    else:
        each = costs.budget + LEAST_RESCUED * costs.scoring
        count = int(allowance * FOR_BUDGETS / each)
        budgeted = _inner(count, spans)
        # A short run cannot afford even its budgets, and is not denied the cheap probes for that.
        left = max(allowance - len(budgeted) * each, allowance * FOR_BUDGETS)
        rides = min(spans, left * FOR_RIDES / costs.ride)
        probed = _ridden(int(rides), spans) | budgeted
        probes = max(min(2 * len(probed), spans), 1)
        rescued = min(1.0, (left - rides * costs.ride) / costs.scoring / probes)
    is_thinned = len(probed) < spans
    note = coded("thinned", count=len(probed), spans=spans) if is_thinned else None
    return Plan(batches, probed, budgeted, rescued, note)


def _ridden(rides: int, spans: int) -> set[int]:
    """A span takes a ride at each end, so leaving out one batch loses two spans."""
    skipped = spans - rides
    if skipped > spans / 3:
        return _spread(rides // 2, spans)
    return set(range(spans)) - {batch - i for batch in _middles(skipped, spans) for i in (0, 1)}


def probed_spans(every: Every, batches: int) -> Spans:
    """For a control policy: the fresh batches that open a probed span."""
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


def _inner(count: int, spans: int) -> set[int]:
    """Enough for closure, and away from the ends, where the learning rate is often 0."""
    return _middles(min(spans, max(FEWEST_COSTLY_PROBES, count)), spans)


def _middles(count: int, spans: int) -> set[int]:
    return {(2 * place + 1) * spans // (2 * count) for place in range(count)}


def _spread(count: int, spans: int) -> set[int]:
    return set(np.linspace(0, spans - 1, max(count, 0)).round().astype(int).tolist())


def digest_stride(every: Every, trainable_bytes: int) -> int:
    return math.ceil(trainable_bytes / DIGESTED_BYTES_PER_UPDATE) if every == "auto" else every
