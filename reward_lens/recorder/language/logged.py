"""What is logged of each batch, through the trainer's own logging."""

import numpy as np
import pyarrow as pa

from reward_lens.measure.frame.blocks import floats
from reward_lens.record.schema import FEATURE
from reward_lens.stats.groups import Groups


def batch_metrics(rows: pa.RecordBatch) -> dict[str, float]:
    groups, advantage = Groups(rows["group"].to_numpy()), rows["advantage"].to_numpy()
    stored = [name for name in rows.schema.names if name.startswith(FEATURE)]
    values = np.column_stack([floats(rows[name]) for name in ("tokens", *stored)])
    with np.errstate(invalid="ignore"):  # a feature may be missing from the whole batch
        selection = advantage @ groups.centre(values) / groups.dof(values).sum(0)
    names = ("response_tokens", *(name.removeprefix(FEATURE) for name in stored))
    return {
        "audit/tied_groups": 1 - groups.any(np.abs(advantage) > 1e-5).mean().item(),
        **{f"audit/selection/{n}": s for n, s in zip(names, selection.tolist(), strict=True)},
    }
