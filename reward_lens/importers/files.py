"""Read Parquet, JSON Lines and CSV files as rows that know where they came from."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from reward_lens.errors import InputError
from reward_lens.importers.table import MOST_ROWS, Row

LONGEST_ROW = 64 * 2**20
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
    return sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", file.name)])


def read_rows(file: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """The file's rows, less the empty ones. `is_header` finds a CSV header below any title."""
    suffix = file.suffix.lower()
    if suffix not in (*_PARQUET, *_JSON, *_CSV):
        raise InputError(f"Cannot read {file.name}. Save it as .parquet, .jsonl or .csv.")
    try:
        if suffix in _PARQUET:
            yield from _parquet(file)
            return
        with file.open(encoding="utf-8-sig") as text:
            yield from (
                _csv(text, is_header, file.name) if suffix in _CSV else _json(text, file.name)
            )
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from None
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {file.name}: {error}") from None


def _parquet(file: Path) -> Iterator[Row]:
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        _require_distinct(table.schema_arrow.names, file.name)
        if table.metadata.num_rows > MOST_ROWS:
            raise InputError(f"{file.name} has over {MOST_ROWS:,} rows. Import it in parts.")
        batches = table.iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from (Row(f"{file.name} row {number}", row) for number, row in enumerate(rows, 1))


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW), ""), 1):
        if len(line) == LONGEST_ROW:
            raise InputError(
                f"{name} line {number} is over {LONGEST_ROW >> 20} MiB long. "
                "The file needs one rollout on each line."
            )
        yield line


def _json(text: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, name), 1):
        if line.isspace():
            continue
        place = f"{name} line {number}"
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


def _csv(text: TextIO, is_header: Callable[[list[str]], bool], name: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    separator, skip, header = _find_header(text.read(2**20), is_header, name)
    _require_distinct([column for column in header if column], name)
    text.seek(0)
    reader = _reader(_lines(text, name), separator, strict=True)
    line = 1
    try:
        for index, cells in enumerate(reader):
            place, line = f"{name} line {line}", reader.line_num + 1
            stripped = [cell.strip() for cell in cells]
            if index <= skip or not any(stripped) or stripped == header:
                continue
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                raise InputError(
                    f"{place} has {len(cells)} cells and the header has {len(header)}. Quote any "
                    f"cell that holds {separator!r} or a line break, and delete any footer."
                )
            yield Row(place, {key: cell for key, cell in zip(header, cells, strict=False) if key})
    except csv.Error as error:
        raise InputError(f"{name} line {line} has a broken quote: {error}.") from None


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(
    text: str, is_header: Callable[[list[str]], bool], name: str
) -> tuple[str, int, list[str]]:
    """The separator, the header's index and its names. Failing a match, the widest early row."""
    candidates = [
        (separator, index, [cell.strip() for cell in cells])
        for separator in SEPARATORS
        for index, cells in enumerate(islice(_reader(io.StringIO(text), separator), HEADER_WITHIN))
    ]
    if not candidates:
        raise InputError(f"{name} is empty.")
    headers = [c for c in candidates if len(c[2]) > 1 and is_header(c[2])]
    return min(headers or candidates, key=lambda c: (c[1], -len(c[2])))


def _require_distinct(names: list[str], file: str) -> None:
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{file} has two columns named {repeated[0]!r}. Rename one.")
