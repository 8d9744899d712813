"""verl's `rollout_data_dir`: a file for each step, and a rollout on each line."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reward_lens.importers import cells
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.table import Table
from reward_lens.wording.notes import Coded, coded

_COLUMNS = ("input", "output", "score", "step")
_KEY = re.compile(r"(.+)_(\d+)_(\d+)")  # the group, the rollout in it, and which of its outputs


def _understand(rows: Table, files: Sequence[Path]) -> Imported:
    key, notes = "uid" if "uid" in rows.columns else "input", list[Coded]()
    groups = cells.labels(rows, key) if key == "uid" else rows.columns[key]
    named = list(zip(rows.columns["step"], groups, strict=True))
    if key == "uid" and len(set(named)) > len(rows) / 2:
        is_last = _last_outputs(named)
        if not is_last.all():
            notes.append(coded("last_outputs_only", count=int(np.sum(~is_last))))
        rows = rows.take(is_last)
        groups = [uid.rsplit("_", 2)[0] for uid in cells.labels(rows, key)]
    source = Imported(rows=rows, text="output", prompt="input", groups=groups, is_decoded=True)
    source.inferred += [coded("grouped_by", column=key), *notes]
    others = (name for name in rows.columns if name not in (*_COLUMNS, "gts", "uid"))
    return source.with_logged_steps().with_total("score", cells.numeric(rows, others, "score"))


def _last_outputs(named: list[tuple[object, str]]) -> np.ndarray:
    """An agent's rollout may have several outputs, and verl compares only its last."""
    present = set(named)

    def is_last(step: object, uid: str) -> bool:
        key = _KEY.fullmatch(uid)
        return not key or (step, f"{key[1]}_{key[2]}_{int(key[3]) + 1}") not in present

    return np.array([is_last(*each) for each in named])


VERL = Format("verl", _COLUMNS, [], _understand)
