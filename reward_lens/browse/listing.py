"""A small row for each rollout: what can be filtered, sorted and listed without its text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reward_lens.measure.frame.blocks import floats, prefixed, prompt_digests
from reward_lens.measure.frame.slices import data_values
from reward_lens.record.schema import REWARD, WEIGHT

OPENING = 160  # characters
_STORED = ("id", "step", "batch", "group", "tokens", "truncated", "advantage")


def listed(rows: pa.Table) -> pa.Table:
    """`reward` is the weighted sum, `length` counts characters, and `opening` begins the text."""
    names = (name for name in rows.column_names if name.startswith((REWARD, WEIGHT)))
    columns = {name: rows[name] for name in (*_STORED, *names)}
    weighted = [
        scores * np.nan_to_num(floats(rows[WEIGHT + name]), nan=1.0)
        for name, scores in prefixed(rows, REWARD).items()
    ]
    matrix = np.reshape(weighted, (-1, rows.num_rows))
    text = rows["text"].fill_null("")
    columns |= {
        "reward": pa.array(np.nansum(matrix, 0), mask=np.isnan(matrix).all(0)),
        "length": pc.utf8_length(text),
        "opening": pc.utf8_slice_codeunits(text, 0, OPENING),
        "prompt_digest": prompt_digests(rows["prompt"]),
    }
    return pa.table(columns | data_values(rows["data"]))


def joined(listings: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(listings, promote_options="permissive")
