"""Lay imported rollouts out by step and group, and write them with what was inferred."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from reward_lens.errors import InputError
from reward_lens.importers.imported import Imported
from reward_lens.importers.inference import MATCH, MODES
from reward_lens.importers.words import Words
from reward_lens.progress import progress
from reward_lens.record.schema import FEATURE, REWARD, WEIGHT
from reward_lens.recorder.language.recorder import LanguageRecorder
from reward_lens.recorder.session import Session
from reward_lens.stats.advantage import GRPO, Scaling, advantage_parts
from reward_lens.stats.groups import Groups, together
from reward_lens.wording.notes import Coded, coded

BYTES_AN_ENTRY = 4 * 2**20


class Layout:
    """The rollouts in the record's order. A batch is all those of one step.

    Attributes:
        steps: Each batch's.
        config: For the record's `start` entry.
    """

    def __init__(self, source: Imported, format: str) -> None:
        steps = np.zeros(len(source.rows), np.int64) if source.steps is None else source.steps
        self.source, self.format = source, format
        self._order, group = together(source.groups, steps)
        self.groups, self.batches = Groups(group), Groups(steps[self._order])
        self.steps: list[int] = steps[self._order[self.batches.starts]].tolist()
        self._numbers = _numbers(source, self._order, self.groups, self.batches, format == "table")
        scaling = source.scaling.by if source.scaling else None
        self.config = {"host": "import", "source": format, "scaling": scaling}
        self._words = Words(source)

    def require_groups(self) -> None:
        if self.groups.sizes.max() < 2:
            raise InputError(
                "The file has no groups: no two rows of one step share a prompt or group id, and "
                "selection compares completions of one prompt. Name the column that they share, "
                "as in --column group=question_id."
            )

    def notes(self, rollouts: int, groups: int, steps: int) -> list[Coded]:
        """For a record of this size."""
        lone = int(np.sum(self.groups.sizes == 1))
        return [
            coded("imported", format=self.format, rollouts=rollouts, groups=groups, steps=steps),
            *self.source.inferred,
            *([coded("lone_groups", count=lone)] if lone else []),
            coded("no_updates_imported"),
            *([coded("one_step_imported")] if steps == 1 else []),
        ]

    def summary(self, batch: int) -> dict[str, Any]:
        """Its sizes, its first row's file and checksum, and a digest of all that it would write."""
        part = self.batches.rows(batch)
        checksums, groups = self.source.rows.checksums[self._order[part]], self.groups.index[part]
        columns = {"rows": checksums, "groups": groups - groups[0]}
        columns |= {name: np.ma.filled(v[part] + 0.0, np.nan) for name, v in self._numbers.items()}
        digest = blake3(repr((self.config, list(columns))).encode())
        for values in columns.values():
            digest.update(values.tobytes())
        return {
            "rollouts": len(checksums),
            "groups": int(groups[-1] - groups[0]) + 1,
            "file": self.source.rows[int(self._order[part.start])].file,
            "first": int(checksums[0]),
            "digest": digest.hexdigest(16),
        }

    def write(self, batch: int, recorder: LanguageRecorder) -> None:
        recorder.session.step, self._words.has_cut_turns = self.steps[batch], False
        parts = self._entries(self.batches.rows(batch))
        for part in parts:
            rows = [self.source.rows[row] for row in self._order[part].tolist()]
            groups = self.groups.index[part]
            columns = self._words.columns(rows, groups.tolist())
            columns |= {name: values[part] for name, values in self._numbers.items()}
            try:
                recorder.append(columns, groups - groups[0], is_whole_batch=part == parts[-1])
            except InputError as error:
                raise InputError(f"In the rows from {rows[0].place} on: {error}") from None
        if self._words.has_cut_turns:
            recorder.session.note("other_turns")

    def _entries(self, batch: slice) -> list[slice]:
        """Runs of whole groups."""
        groups = Groups(self.groups.index[batch])
        sizes = groups.sum(self.source.rows.sizes[self._order[batch]])
        bounds = batch.start + groups.bounds[Groups(np.cumsum(sizes) // BYTES_AN_ENTRY).bounds]
        return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]


def write_record(layout: Layout, path: Path) -> None:
    layout.require_groups()
    notes = layout.notes(len(layout.source.rows), len(layout.groups), len(layout.steps))
    session = Session(path, {}, 0, {"config": layout.config | {"notes": notes}}, allows_gaps=False)
    try:
        recorder = LanguageRecorder.within(session, None)
        for batch in progress(range(len(layout.steps)), "Writing steps"):
            layout.write(batch, recorder)
        session.note("end")
    finally:
        session.close()


def _numbers(
    source: Imported, order: np.ndarray, groups: Groups, batches: Groups, tests_scaling: bool
) -> dict[str, Any]:
    """The table's numeric columns. It also settles the source's scaling and weights."""
    scores = {name: values[order] for name, values in source.rewards.items()}

    def recomputed(scaling: Scaling) -> np.ndarray:
        matrix = np.column_stack(list(scores.values()))
        matrix[np.isinf(matrix)] = np.nan
        weights = np.array([source.weights.get(name, np.nan) for name in scores])
        return advantage_parts(matrix, weights, groups, batches, scaling).sum(1)

    if source.advantage is None:
        advantage = recomputed(GRPO)
        source.inferred.append(coded("advantages_computed"))
    else:
        advantage = np.nan_to_num(source.advantage[order], posinf=0, neginf=0)
        if tests_scaling and scores:
            fits = (mode for mode in MODES if np.abs(recomputed(mode) - advantage).max() < MATCH)
            if mode := next(fits, None):
                source.scaling = mode
            else:
                source.weights = {}
                source.inferred.append(coded("no_scaling_fits"))
    numbers = {
        "advantage": advantage,
        **{name: values[order] for name, values in source.lengths.items()},
        **{REWARD + name: values for name, values in scores.items()},
        **{WEIGHT + n: np.full(len(order), source.weights.get(n, np.nan)) for n in scores},
        **{FEATURE + name: values[order] for name, values in source.features.items()},
    }
    if (flags := numbers.get("truncated")) is not None:
        numbers["truncated"] = np.ma.array(flags != 0, mask=np.isnan(flags))
    return numbers
