"""The `results.jsonl` of verifiers 0.1: an evaluation, with a rollout on each line."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from reward_lens.importers import cells
from reward_lens.importers.imported import Format, Imported
from reward_lens.importers.reshape import unnest
from reward_lens.importers.table import Table
from reward_lens.wording.notes import coded

_COLUMNS = ("prompt", "completion", "reward")
_NO_METRICS = (*_COLUMNS, "example_id", "id", "answer", "advantage", "is_truncated")


def _understand(rows: Table, files: Sequence[Path]) -> Imported:
    key = next(name for name in ("example_id", "id", "prompt") if name in rows.columns)
    groups = cells.labels(rows, key)
    if key == "id" and max(Counter(groups).values()) == 1:  # it numbers the rows
        key, groups = "prompt", cells.labels(rows, "prompt")
    source = Imported(rows=rows, text="completion", prompt="prompt", groups=groups)
    source.inferred.append(coded("grouped_by", column=key))
    if "is_truncated" in rows.columns:
        source.lengths["truncated"] = cells.numbers(rows, "is_truncated")
    names = (name for name in rows.columns if name not in _NO_METRICS and not name.endswith("_ms"))
    return source.with_total("reward", cells.numeric(rows, names, "reward"))


VERIFIERS = Format("verifiers", _COLUMNS, [unnest("metrics")], _understand)
