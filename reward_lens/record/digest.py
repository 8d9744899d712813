"""Digests of rows, taken over their values so that they survive a change of file format."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa


def row_digests(batch: pa.RecordBatch, bounds: Sequence[int]) -> Iterator[str]:
    """SHA-256 of each run of rows between consecutive `bounds`.

    A digest covers the column names and types, then each cell's size in bytes row by row (−1 for
    null), then the cells' bytes column by column.
    """
    header = hashlib.sha256(
        "".join(f"{field.name}\0{_type_name(field.type)}\0" for field in batch.schema).encode()
    )
    sizes = np.empty((batch.num_rows, batch.num_columns), "<i4")
    values = [_encode(column, sizes[:, i]) for i, column in enumerate(batch.columns)]
    offsets = np.zeros((batch.num_rows + 1, batch.num_columns), np.int64)
    np.cumsum(np.maximum(sizes, 0), axis=0, out=offsets[1:])
    edges = offsets[list(bounds)].tolist()
    for (first, last), (starts, stops) in zip(pairwise(bounds), pairwise(edges), strict=True):
        digest = header.copy()
        digest.update(sizes[first:last].data)
        digest.update(b"".join([v[a:b] for v, a, b in zip(values, starts, stops, strict=True)]))
        yield digest.hexdigest()


def _type_name(kind: pa.DataType) -> str:
    return f"list<{kind.value_type}>" if isinstance(kind, pa.ListType) else str(kind)


def _encode(column: pa.Array, sizes: np.ndarray) -> memoryview:
    """Return the column's bytes, and write each cell's size into `sizes`."""
    nulls = column.null_count
    if nulls == len(column):
        sizes[:] = -1
        return memoryview(b"")
    if pa.types.is_string(column.type) or pa.types.is_list(column.type):
        buffers = column.buffers()
        offsets = np.frombuffer(buffers[1], "<i4", len(column) + 1, 4 * column.offset)
        if pa.types.is_string(column.type):
            values = np.frombuffer(buffers[2], np.uint8)
        else:
            values = column.values.to_numpy(zero_copy_only=False)
        values = values[offsets[0] : offsets[-1]]
        sizes[:] = (offsets[1:] - offsets[:-1]) * values.itemsize
    else:
        values = (column.drop_null() if nulls else column).to_numpy(zero_copy_only=False)
        sizes[:] = values.itemsize
    if nulls:
        sizes[column.is_null().to_numpy(zero_copy_only=False)] = -1
    return values.view(np.uint8).data
