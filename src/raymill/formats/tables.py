"""The one reader of records: JSONL, JSON, CSV, TSV, parquet and Arrow, in slices that separate processes can read."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats import walkers
from raymill.formats.walkers import MAX_RECORD_BYTES

LINES = (".jsonl", ".ndjson")
_WALKERS: dict[str, Any] = {".json": walkers.json_values, ".arrow": walkers.arrow_batches}
_WALKERS |= dict.fromkeys((".csv", ".tsv"), walkers.csv_rows)
SUFFIXES = (*LINES, ".parquet", *_WALKERS)
_NOT_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{|[^\n]*\}\r\{")  # a list, or lines that end with CR alone
_BATCH_ROWS = 1024
SLICE_BYTES = 16 << 20
_UNNUMBERED = re.compile(r"\0([^\0]+)\0(\d+)\0(\d+)\0")

# A record, or why it cannot be read.
type Record = dict[str, Any] | InputError
# A slice as plain values: the file's format, where it starts and stops, and the number of its first record.
type Cut = tuple[str, int, int, int]


class Batch(NamedTuple):
    """Records as Arrow holds them."""

    table: pa.RecordBatch
    names: Sequence[str]  # of all the file's columns


@dataclass(frozen=True)
class Slice:
    """Part of a file. Records are numbered from 0 within it, and `where` gives their place in the file."""

    location: str

    def chunks(self, columns: Sequence[str]) -> Iterator[tuple[int, Record | Batch]]:
        """Records as the file has them, alone or in batches, after the number of the first."""
        raise NotImplementedError

    def records_in(
        self, first: int, chunk: Record | Batch, columns: Sequence[str], raw: bool = False
    ) -> Iterator[tuple[int, Record]]:
        if not isinstance(chunk, Batch):
            yield first, chunk
            return
        with _damage(self.location):
            yield from enumerate(_rows(*chunk, columns, raw), first)

    def records(self, columns: Sequence[str], raw: bool = False) -> Iterator[tuple[int, Record]]:
        """Other columns may be null. With `raw`, nested values are as Arrow holds them, not as they were written."""
        return (each for first, chunk in self.chunks(columns) for each in self.records_in(first, chunk, columns, raw))

    def whole_records(self, columns: Sequence[str]) -> Iterator[tuple[int, Record]]:
        """A table names all of its columns in each record, and reads only those that it is asked for."""
        first = next((record for _, record in self.records(columns) if isinstance(record, dict)), {})
        return self.records([*first, *columns])

    def parsed[T](
        self, records: Iterable[tuple[int, Record]], parse: Callable[[dict[str, Any]], T], problems: list[str]
    ) -> Iterator[tuple[int, T]]:
        """What `parse` makes of this slice's records. Those that are unreadable or refused go to `problems`."""
        for number, record in records:
            try:
                if isinstance(record, InputError):
                    raise record
                yield number, parse(record)
            except InputError as error:
                problems.append(f"{self.where(number)}: {error}")

    def where(self, number: int) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class _Lines(Slice):
    """The lines that begin in a range of bytes."""

    start: int
    stop: int

    def chunks(self, columns: Sequence[str]) -> Iterator[tuple[int, Record | Batch]]:
        with storage.open_input(self.location) as unbuffered:
            unbuffered.seek(max(0, self.start - 1))
            file = io.BufferedReader(unbuffered, 1 << 20)
            at = max(0, self.start - 1)
            number = 0
            while at < self.stop and (line := file.readline(MAX_RECORD_BYTES + 1)):
                if len(line) > MAX_RECORD_BYTES:
                    (where,) = number_lines([self.where(number - (at < self.start))])
                    raise InputError(f"{where}: a line may have {MAX_RECORD_BYTES:,} bytes")
                if at >= self.start:
                    # Files joined with `cat` have a BOM in the middle too.
                    if content := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield number, _parse_line(content)
                    number += 1
                at += len(line)

    def where(self, number: int) -> str:
        """Counting the lines before each slice would take quadratic time, so `number_lines` does it for all at once."""
        return f"{self.location}: line " + (
            f"\0{self.location}\0{self.start}\0{number}\0" if self.start else f"{number + 1}"
        )


def number_lines(messages: Sequence[str]) -> list[str]:
    """Puts the line numbers into messages that have a `Slice.where` in them, reading each file once at most."""
    before: dict[tuple[str, int], int] = {}
    reached: dict[str, tuple[int, int]] = {}
    for location, start in sorted({(at[1], int(at[2])) for text in messages for at in _UNNUMBERED.finditer(text)}):
        counted, lines = reached.get(location, (0, 1))
        for at in range(counted, start - 1, SLICE_BYTES):
            lines += storage.read_ranges(location, [(at, min(SLICE_BYTES, start - 1 - at))])[0].count(b"\n")
        reached[location], before[location, start] = (start - 1, lines), lines
    return [_UNNUMBERED.sub(lambda at: str(before[at[1], int(at[2])] + int(at[3]) + 1), text) for text in messages]


def _as_record(value: Any) -> Record:
    return value if isinstance(value, dict | InputError) else InputError(f"should be a JSON object, not {value!r:.40}")


def _parse_line(line: bytes) -> Record:
    try:
        return _as_record(json.loads(line.decode()))
    except UnicodeDecodeError as error:
        return walkers.not_utf8(line[error.start])
    except json.JSONDecodeError as error:
        if b"\0" in line:
            return walkers.not_utf8(0)
        return InputError(f"not one JSON object on one line: {error.msg} at column {error.colno}")
    except (RecursionError, ValueError) as error:
        return InputError(f"not readable JSON: {error}")


@dataclass(frozen=True)
class _Walked(Slice):
    """The records in a range of bytes, in a format whose records can be found only by walking from the start."""

    walk: Callable[[Any, int], Iterator[tuple[int, int, Any]]] = field(repr=False)  # see `walkers`
    start: int
    stop: int
    first: int

    def chunks(self, columns: Sequence[str]) -> Iterator[tuple[int, Record | Batch]]:
        number = 0
        with storage.open_input(self.location) as file, _damage(self.location):
            for end, count, value in self.walk(file, self.start):
                if isinstance(value, pa.RecordBatch):
                    yield number, Batch(value, value.schema.names)
                elif value is not walkers.NOTHING:
                    yield number, _as_record(value)
                number += count
                if end >= self.stop:
                    return

    def where(self, number: int) -> str:
        return f"{self.location}: {'record' if self.walk is walkers.json_values else 'row'} {self.first + number + 1}"


def _walked(location: str, size: int, walk: Any) -> Iterator[list[int]]:
    start = first = count = 0
    if size > SLICE_BYTES:
        with storage.open_input(location) as file, _damage(location):
            for end, more, _ in walk(file, 0):
                count += more
                if end - start >= SLICE_BYTES:
                    yield [start, end, first]
                    start, first = end, count
    yield [start, size + 1, first]


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives each object every key that any has, as null, and `datasets` keeps uneven values as JSON text."""
    if isinstance(kind, pa.JsonType) and value is not None:
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _rows(batch: pa.RecordBatch, names: Sequence[str], columns: Sequence[str], raw: bool) -> Iterator[Record]:
    others = dict.fromkeys(names)  # not read, but a message may list them
    batch = batch.select([name for name in batch.schema.names if name in columns])
    batch.validate(full=True)
    kinds = {field.name: field.type for field in batch.schema}
    for start in range(0, len(batch), _BATCH_ROWS):
        for row in batch.slice(start, _BATCH_ROWS).to_pylist():
            yield others | (row if raw else {name: _as_written(row[name], kinds[name]) for name in row})


def table_records(table: pa.Table, columns: Sequence[str]) -> Iterator[Any]:
    return (row for batch in table.to_batches() for row in _rows(batch, table.column_names, columns, False))


@dataclass(frozen=True)
class _RowGroups(Slice):
    groups: tuple[int, ...]
    first_row: int

    def chunks(self, columns: Sequence[str]) -> Iterator[tuple[int, Record | Batch]]:
        with storage.open_input(self.location) as content, _damage(self.location):
            file = pq.ParquetFile(content, page_checksum_verification=True)
            names = file.schema_arrow.names
            present = [name for name in names if name in columns] or names[:1]
            number = 0
            for batch in file.iter_batches(_BATCH_ROWS, self.groups, present):
                yield number, Batch(batch, names)
                number += len(batch)

    def where(self, number: int) -> str:
        return f"{self.location}: row {self.first_row + number + 1}"


def _damage(location: str) -> Any:
    return blame(f"{location}: not a readable table", pa.ArrowException, OSError, ValueError, RecursionError)


def _row_groups(location: str) -> Iterator[list[int]]:
    with storage.open_input(location) as raw, _damage(location):
        metadata = pq.ParquetFile(raw).metadata
    start = size = first_row = rows = 0
    for group in range(metadata.num_row_groups):
        size += metadata.row_group(group).total_byte_size
        rows += metadata.row_group(group).num_rows
        if size >= SLICE_BYTES or group == metadata.num_row_groups - 1:
            yield [start, group + 1, first_row]
            start, size, first_row = group + 1, 0, rows


def _walker(ending: str, columns: Sequence[str]) -> Any:
    return partial(walk, columns=columns) if (walk := _WALKERS[ending]) is walkers.csv_rows else walk


def cuts(location: str, size: int, columns: Sequence[str] = ()) -> Iterator[Cut]:
    """Where a file is cut into slices. Its ending decides its format.

    The `columns` that are looked for tell a spreadsheet's header from a title above it.
    """
    ending = "." + location.lower().rpartition(".")[2]
    if ending in LINES:
        with storage.open_input(location) as file:
            ending = ".json" if _NOT_LINES.match(file.read(1 << 16)) else ending
    if ending == ".parquet":
        found: Iterator[list[int]] = _row_groups(location)
    elif ending in _WALKERS:
        found = _walked(location, size, _walker(ending, columns))
    else:
        found = ([start, min(start + SLICE_BYTES, size), 0] for start in range(0, size, SLICE_BYTES))
    return ((ending, start, stop, first) for start, stop, first in found)


def slice_at(location: str, cut: Cut, columns: Sequence[str] = ()) -> Slice:
    ending, start, stop, first = cut
    if ending == ".parquet":
        return _RowGroups(location, tuple(range(start, stop)), first)
    return (
        _Walked(location, _walker(ending, columns), start, stop, first)
        if ending in _WALKERS
        else _Lines(location, start, stop)
    )


def slices(location: str, size: int, columns: Sequence[str] = ()) -> Iterator[Slice]:
    return (slice_at(location, cut, columns) for cut in cuts(location, size, columns))


def keys_of(record: dict[str, Any]) -> str:
    return f"its keys are {', '.join(map(repr, record)):.200}" if record else "it is empty"


def text_field(record: dict[str, Any], column: str) -> str:
    if column not in record:
        raise InputError(f"has no `{column}`; {keys_of(record)}")
    value = record[column]
    if not isinstance(value, str):
        raise InputError(f"`{column}` is null" if value is None else f"`{column}` should be text, not {value!r:.40}")
    if not value.isascii():
        with blame(f"`{column}` is not valid Unicode", UnicodeEncodeError):
            value.encode()
    return value
