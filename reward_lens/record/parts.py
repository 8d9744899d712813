"""A table on disk: numbered parts, each an Arrow stream while open and Parquet once sealed."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reward_lens.record.transition import matrix

OPEN, SEALED = ".arrows", ".parquet"
WIDEST_SPREAD = 16


class Part(NamedTuple):
    rows: pa.Table
    # Rows are written before their ledger entry, so an open part's last batch may have none yet.
    last_batch: int


class Size(NamedTuple):
    rows: int
    last_batch: int
    text_bytes: int
    is_open: bool


def list_parts(folder: Path) -> list[Path]:
    """The parts of the table in `folder`, in order and without their suffix."""
    files = (file for suffix in (OPEN, SEALED) for file in folder.glob(f"[0-9]*{suffix}"))
    return sorted({file.with_suffix("") for file in files})


def read_part(part: Path, columns: list[str] | None = None) -> Part:
    if stream := _as_stream(part):
        return stream._replace(rows=stream.rows.select(columns)) if columns else stream
    with pq.ParquetFile(part.with_suffix(SEALED), buffer_size=2**20, pre_buffer=False) as file:
        return Part(_gathered(file.read(columns, use_threads=False)), 0)


def size_of(part: Path) -> Size:
    """Of a sealed part this reads only the footer."""
    if stream := _as_stream(part):
        rows = stream.rows
        text = rows["text"].nbytes if "text" in rows.column_names else 0
        return Size(rows.num_rows, stream.last_batch, text, is_open=True)
    footer = pq.read_metadata(part.with_suffix(SEALED))
    groups = map(footer.row_group, range(footer.num_row_groups))
    columns = (group.column(i) for group in groups for i in range(group.num_columns))
    text = sum(c.total_uncompressed_size for c in columns if c.path_in_schema == "text")
    return Size(footer.num_rows, 0, text, is_open=False)


def _as_stream(part: Path) -> Part | None:
    if not part.with_suffix(SEALED).exists():
        with suppress(FileNotFoundError):  # the writer sealed it just now
            return _read_stream(part.with_suffix(OPEN))
    return None


def seal(part: Path, rows: int) -> None:
    """Rewrite the first `rows` rows of a part as Parquet, and remove the rest."""
    if rows:
        table = _spread(read_part(part).rows.slice(0, rows))
        draft = part.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                pq.write_table(
                    table, file, compression="zstd", write_statistics=False, **_coding(table)
                )
                file.flush()
                os.fsync(file.fileno())
            draft.replace(part.with_suffix(SEALED))
        finally:
            draft.unlink(missing_ok=True)
    for suffix in (OPEN,) if rows else (OPEN, SEALED):
        part.with_suffix(suffix).unlink(missing_ok=True)


def _spread(table: pa.Table) -> pa.Table:
    """Give each number of a short observation a column, where it compresses among its like."""
    if "observation" not in table.column_names or not table.num_rows:
        return table
    values = matrix(table["observation"])
    if not 0 < values.shape[1] <= WIDEST_SPREAD:
        return table
    spread = pa.StructArray.from_arrays(list(values.T), list(map(str, range(values.shape[1]))))
    return table.set_column(table.column_names.index("observation"), "observation", spread)


def _gathered(table: pa.Table) -> pa.Table:
    for i, field in enumerate(table.schema):
        if pa.types.is_struct(field.type):
            values = np.column_stack([column.to_numpy() for column in table[i].flatten()])
            offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
            table = table.set_column(
                i, field.name, pa.ListArray.from_arrays(offsets, values.ravel())
            )
    return table


def _coding(table: pa.Table) -> dict[str, Any]:
    """Floats compress best with their bytes regrouped, and counters as differences."""
    coding = {}
    for field in table.flatten().schema:
        is_list = pa.types.is_list(field.type)
        kind = field.type.value_type if is_list else field.type
        path = f"{field.name}.list.element" if is_list else field.name
        if kind == pa.float32():
            coding[path] = "BYTE_STREAM_SPLIT"
        elif field.name in ("id", "rollout_ids"):
            coding[path] = "DELTA_BINARY_PACKED"
    repetitive = ["prompt", "prompt_messages", "data", "action", "step", "batch", "env"]
    # A slow level pays on these columns, which are also few enough to take little time.
    levels = {path: 15 for path in coding if re.fullmatch(r"observation\.\d+|advantage", path)}
    return {"column_encoding": coding, "use_dictionary": repetitive, "compression_level": levels}


def _read_stream(file: Path) -> Part:
    content = file.read_bytes()
    batches = []
    # A torn last batch ends the stream. Verification notices if the ledger needed it.
    with suppress(pa.ArrowException, OSError):
        for batch in pa.ipc.open_stream(content):
            batches.append(batch)
    if not batches:
        return Part(pa.table({}), 0)
    rows = pa.Table.from_batches(batches)
    rows.validate(full=True)  # a stream's offsets are otherwise trusted, and could point anywhere
    return Part(rows, batches[-1].num_rows)
