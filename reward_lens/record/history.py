"""What a reader should know of how a log came about: faults, resumes, gaps and outside changes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from reward_lens.wording.notes import changes, recalled, say

Core = dict[str, Any]

_TOLD = ("fault", "dropped", "unprobed", "other_turns", "stopped")


class Gap(NamedTuple):
    """Steps of which some rows could not be written. Both ends are included."""

    since: int
    until: int


def gaps(cores: Sequence[Core]) -> list[Gap]:
    merged: list[Gap] = []
    for gap in sorted(Gap(core["since"], core["step"]) for core in cores if core["kind"] == "gap"):
        if merged and gap.since <= merged[-1].until + 1:
            gap = Gap(merged[-1].since, max(gap.until, merged.pop().until))
        merged.append(gap)
    return merged


def notes(cores: Sequence[Core], updates: pa.Table) -> Iterator[str]:
    """For the entries of one branch, and its updates."""
    starts = [core for core in cores if core["kind"] == "start"]
    lost = gaps(cores)
    yield from (say("gap", **gap._asdict()) for gap in lost)
    # A record that follows another program's files starts again whenever its watcher does.
    followed = [core for core in cores if core["kind"] == "followed"]
    for before, after in pairwise([] if followed else starts):
        old, new = (_options(start, after["step"], updates) for start in (before, after))
        yield from changes(after["step"], old, new)
    for start in starts[:1]:
        yield from map(recalled, (followed[-1] if followed else start["config"]).get("notes", ()))
        if start["step"]:
            yield say("late_start", step=start["step"])
    yield from _outside_changes(updates, lost)
    told = (core for core in cores if core["kind"] in _TOLD)
    yield from dict.fromkeys(say(core["kind"], **core) for core in told)


def _options(start: Core, resumed: int, updates: pa.Table) -> dict[str, Any]:
    """A start's options, with the KL coefficient on its side of the resume."""
    options = {k: v for k, v in start["config"].items() if not k.startswith(("no_", "notes"))}
    steps = updates["step"].to_numpy()
    if len(steps) and steps[0] <= resumed < steps[-1]:
        near = steps.searchsorted(resumed, "right") - (start["step"] < resumed)
        options["the KL coefficient"] = updates["kl_coef"][near].as_py()
    return options


def _outside_changes(updates: pa.Table, lost: Sequence[Gap]) -> Iterator[str]:
    """Report weights that differ between the end of one update and the start of the next."""
    names = ("step", "optimizer", "weights_before", "weights_after")
    latest: dict[str | None, tuple[int, str | None]] = {}
    changed = []
    for step, optimizer, before, after in zip(
        *(updates[n].to_pylist() for n in names), strict=True
    ):
        ended_at, ended = latest.get(optimizer, (0, None))
        differs = ended and before and ended != before
        if differs and not any(ended_at <= gap.until and gap.since <= step for gap in lost):
            changed.append(ended_at)
        latest[optimizer] = step, after
    if changed:
        yield say("outside_changes", count=len(changed), step=changed[0])
