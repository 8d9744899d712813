"""A table on disk: numbered parts, each an Arrow stream while open and Parquet once sealed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

OPEN, SEALED = ".arrows", ".parquet"


class Part(NamedTuple):
    rows: pa.Table
    # Rows are written before their ledger entry, so an open part's last batch may have none yet.
    last_batch: int


def list_parts(folder: Path) -> list[Path]:
    """The parts of the table in `folder`, in order and without their suffix."""
    files = (file for suffix in (OPEN, SEALED) for file in folder.glob(f"[0-9]*{suffix}"))
    return sorted({file.with_suffix("") for file in files})


def read_part(part: Path) -> Part:
    if not part.with_suffix(SEALED).exists():
        with suppress(FileNotFoundError):  # the writer sealed it just now
            return _read_stream(part.with_suffix(OPEN))
    with pq.ParquetFile(part.with_suffix(SEALED)) as file:
        return Part(file.read(), 0)


def seal(part: Path, rows: int) -> None:
    """Rewrite the first `rows` rows of an open part as Parquet, and remove the stream."""
    table = read_part(part).rows.slice(0, rows)
    if rows:
        draft = part.with_suffix(".draft")
        with draft.open("wb") as file:
            pq.write_table(table, file, compression="zstd", write_statistics=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(part.with_suffix(SEALED))
    part.with_suffix(OPEN).unlink()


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
    return Part(rows.combine_chunks(), batches[-1].num_rows)
