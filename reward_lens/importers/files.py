"""Read Parquet, JSON Lines and CSV files as rows that know where they came from."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from reward_lens.errors import InputError

MOST_BYTES = 4 * 2**30
MOST_ROWS = 5_000_000
SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # rows
_PARQUET, _JSON, _CSV = (".parquet",), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt")
_IN_A_FOLDER = (
    "completions/completions_*.parquet",
    "completions_*.parquet",
    "results.jsonl",
    "[0-9]*.jsonl",
    "*.parquet",
    "*.jsonl",
    "*.csv",
)


class Row(NamedTuple):
    place: str  # such as "run.csv line 12"
    cells: dict[str, Any]


def find_files(source: Path) -> list[Path]:
    if not source.exists():
        raise InputError(f"{source} does not exist. Name a file, or a folder of them.")
    if source.is_file():
        files = [source]
    else:
        files = next(filter(None, (list(source.glob(pattern)) for pattern in _IN_A_FOLDER)), [])
        if not files:
            raise InputError(f"{source} holds no .parquet, .jsonl or .csv file. Name the file.")
        if len({re.sub(r"\d+", "", file.name) for file in files}) > 1:
            names = ", ".join(sorted(file.name for file in files)[:4])
            raise InputError(f"{source} holds unrelated files ({names}). Name the one to import.")
    _require_small(sum(file.stat().st_size for file in files), source)
    return sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", file.name)])


def read_rows(file: Path, is_header: Callable[[list[str]], bool]) -> list[Row]:
    """The file's rows, less the empty ones. `is_header` finds a CSV header below any title."""
    suffix = file.suffix.lower()
    if suffix not in (*_PARQUET, *_JSON, *_CSV):
        raise InputError(f"Cannot read {file.name}. Save it as .parquet, .jsonl or .csv.")
    try:
        reader = _parquet(file) if suffix in _PARQUET else _json_lines(file)
        rows = list(islice(_csv(file, is_header) if suffix in _CSV else reader, MOST_ROWS + 1))
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from None
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {file.name}: {error}") from None
    if len(rows) > MOST_ROWS:
        raise InputError(f"{file.name} has over {MOST_ROWS:,} rows. Import it in parts.")
    return rows


def _require_small(size: int, source: Path) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{source} holds over {MOST_BYTES >> 30} GiB. Import it in parts.")


def _parquet(file: Path) -> Iterator[Row]:
    with pq.ParquetFile(file) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        _require_small(sum(group.total_byte_size for group in groups), file)
        _require_distinct(table.schema_arrow.names, file.name)
        if table.metadata.num_rows > MOST_ROWS:
            raise InputError(f"{file.name} has over {MOST_ROWS:,} rows. Import it in parts.")
        # Repeated values are stored once, so the unpacked size is known only by unpacking.
        size = 0
        for batch in table.iter_batches(256):
            _require_small(size := size + batch.nbytes, file)
        rows = (row for batch in table.iter_batches() for row in batch.to_pylist())
        yield from (Row(f"{file.name} row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(file: Path) -> Iterator[Row]:
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            place = f"{file.name} line {number}"
            try:
                cells = json.loads(line)
            except ValueError, RecursionError:
                cells = None
            if not isinstance(cells, dict):
                raise InputError(
                    f"{place} is not a whole JSON object. The file needs one object on each line. "
                    "If a run was cut off while writing, delete that line."
                )
            yield Row(place, cells)


def _csv(file: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    text = file.read_bytes().decode("utf-8-sig")
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    separator, skip, header = _find_header(text, is_header, file.name)
    _require_distinct([name for name in header if name], file.name)
    reader = _reader(text, separator, strict=True)
    line = 1
    try:
        for index, cells in enumerate(reader):
            place, line = f"{file.name} line {line}", reader.line_num + 1
            stripped = [cell.strip() for cell in cells]
            if index <= skip or not any(stripped) or stripped == header:
                continue
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                raise InputError(
                    f"{place} has {len(cells)} cells and the header has {len(header)}. Quote any "
                    f"cell that holds {separator!r} or a line break, and delete any footer."
                )
            yield Row(
                place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            )
    except csv.Error as error:
        raise InputError(f"{file.name} line {line} has a broken quote: {error}.") from None


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    lines = io.StringIO(text, newline=None)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(
    text: str, is_header: Callable[[list[str]], bool], name: str
) -> tuple[str, int, list[str]]:
    """The separator, the header's index and its names. Failing a match, the widest early row."""
    candidates = [
        (separator, index, [cell.strip() for cell in cells])
        for separator in SEPARATORS
        for index, cells in enumerate(islice(_reader(text[: 2**20], separator), HEADER_WITHIN))
    ]
    if not candidates:
        raise InputError(f"{name} is empty.")
    headers = [c for c in candidates if len(c[2]) > 1 and is_header(c[2])]
    return min(headers or candidates, key=lambda c: (c[1], -len(c[2])))


def _require_distinct(names: list[str], file: str) -> None:
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{file} has two columns named {repeated[0]!r}. Rename one.")
