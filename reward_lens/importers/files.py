"""Read Parquet, JSON and CSV files as rows that know where they came from."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from reward_lens.errors import InputError
from reward_lens.importers.places import shown
from reward_lens.importers.table import MOST_ROWS, Row

LONGEST_ROW = 64 * 2**20
LARGEST_DOCUMENT = 256 * 2**20  # which, unlike JSON Lines, is held whole
SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # rows
PARQUET, JSON, CSV = (".parquet",), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt")
_DOCUMENT = re.compile(r'\s*(\[|\{[ \t]*\n|\{\s*"columns")')
_NOT_SPACE = re.compile(r"\S")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class UnfinishedError(InputError):
    """The files stop short, as they do while a run is writing them."""


def kind_of(file: Path) -> str | None:
    """Its extension, less any .gz. None if it is not one that can be read."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in (*PARQUET, *JSON, *CSV) else None


def read_rows(file: Path, is_header: Callable[[list[str]], bool], skip: int = 0) -> Iterator[Row]:
    """The file's rows, less the empty ones.

    Args:
        is_header: Finds a CSV header below any title.
        skip: How many rows an earlier call gave.
    """
    kind, name = kind_of(file), shown(file)
    if not kind:
        raise InputError(f"Cannot read {name}. Save it as .parquet, .jsonl, .json or .csv.")
    try:
        if kind in PARQUET:
            yield from islice(_parquet(file, name), skip, None)
            return
        opened: Any = gzip.open if file.suffix.lower() == ".gz" else open
        with opened(file, "rt", encoding="utf-8-sig") as text:
            start = text.read(2**20)
            if kind in CSV and not start.strip():
                raise UnfinishedError(f"{name} is empty.")
            text.seek(0)
            if kind in CSV:
                yield from islice(_csv(text, start, is_header, name), skip, None)
            elif _DOCUMENT.match(start):
                yield from islice(_json_document(text, name), skip, None)
            else:
                yield from _json_lines(text, name, skip)
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise UnfinishedError(_cut_off(f"The last line of {name}")) from None
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except MemoryError:
        raise
    except (pa.ArrowInvalid, EOFError) as error:
        raise UnfinishedError(f"Cannot read {name}: {error}") from None
    except (pa.ArrowException, OSError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {error}") from None


def mended(value: Any) -> Any:
    """With U+FFFD for half an emoji, which a length cap can leave and UTF-8 cannot hold."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    if isinstance(value, list) and not set(map(type, value)) <= {int, float}:
        return list(map(mended, value))
    return value


def _parquet(file: Path, name: str) -> Iterator[Row]:
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        require_distinct(table.schema_arrow.names, name)
        if table.metadata.num_rows > MOST_ROWS:
            raise InputError(f"{name} has over {MOST_ROWS:,} rows. Import it in parts.")
        batches = table.iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from (Row(f"{name} row {number}", row) for number, row in enumerate(rows, 1))


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW), ""), 1):
        if len(line) == LONGEST_ROW:
            raise InputError(
                f"{name} line {number} is over {LONGEST_ROW >> 20} MiB long. "
                "The file needs one rollout on each line."
            )
        yield line


def _json_lines(text: IO[str], name: str, skip: int) -> Iterator[Row]:
    filled = (each for each in enumerate(_lines(text, name), 1) if not each[1].isspace())
    for number, line in islice(filled, skip, None):
        place = f"{name} line {number}"
        try:
            cells = json.loads(line)
            cells = mended(cells) if _ESCAPED_SURROGATE.search(line) else cells
        except ValueError, RecursionError:
            cells = None
        if not isinstance(cells, dict):
            raise (InputError if line.endswith("\n") else UnfinishedError)(_cut_off(place))
        yield Row(place, cells)


def _cut_off(place: str) -> str:
    return (
        f"{place} is not a whole JSON object. The file needs one object on each line. "
        "If a run was cut off while writing, delete that line."
    )


def _json_document(text: IO[str], name: str) -> Iterator[Row]:
    """An array of objects, or objects that span lines."""
    items = chain.from_iterable(
        value if isinstance(value, list) else [value] for value in _json_values(text, name)
    )
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise InputError(f"{name} item {number} is not a JSON object with named fields.")
        yield Row(f"{name} item {number}", mended(item))


def _json_values(text: IO[str], name: str) -> Iterator[Any]:
    whole, end = text.read(LARGEST_DOCUMENT + 1), 0
    if len(whole) > LARGEST_DOCUMENT:
        raise InputError(
            f"{name} is a JSON document of over {LARGEST_DOCUMENT >> 20} MiB. "
            "Save it as JSON Lines, with one object on each line."
        )
    while following := _NOT_SPACE.search(whole, end):
        try:
            value, end = json.JSONDecoder().raw_decode(whole, following.start())
        except json.JSONDecodeError as error:
            raise UnfinishedError(f"{name} is not whole JSON: {error}.") from None
        except ValueError, RecursionError:
            raise InputError(f"{name} nests too deeply, or holds too long a number.") from None
        yield value


def _csv(
    text: IO[str], start: str, is_header: Callable[[list[str]], bool], name: str
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    separator, skip, header = _find_header(start, is_header)
    require_distinct([column for column in header if column], name)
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
        problem = UnfinishedError if "end of data" in str(error) else InputError
        raise problem(f"{name} line {line} has a broken quote: {error}.") from None


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[str, int, list[str]]:
    """The separator, the header's index and its names. Failing a match, the widest early row."""
    candidates = [
        (separator, index, [cell.strip() for cell in cells])
        for separator in SEPARATORS
        for index, cells in enumerate(islice(_reader(io.StringIO(text), separator), HEADER_WITHIN))
    ]
    headers = [c for c in candidates if len(c[2]) > 1 and is_header(c[2])]
    return min(headers or candidates, key=lambda c: (c[1], -len(c[2])))


def require_distinct(names: list[str], file: str) -> None:
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{file} has two columns named {repeated[0]!r}. Rename one.")
