"""Records of parquet and JSONL files, in slices that separate processes can read."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raymill import storage
from raymill.errors import InputError, blame

LINES = (".jsonl", ".ndjson")
SUFFIXES = (*LINES, ".parquet")
MAX_RECORD_BYTES = 64 << 20
SLICE_BYTES = 16 << 20
_UNNUMBERED = re.compile(r"\0([^\0]+)\0(\d+)\0(\d+)\0")

# A record, or why it cannot be read.
type Record = dict[str, Any] | InputError


@dataclass(frozen=True)
class Slice:
    """Part of a file. Records are numbered from 0 within it, and `where` gives their place in the file."""

    location: str

    def records(self, columns: Sequence[str]) -> Iterator[tuple[int, Record]]:
        raise NotImplementedError

    def where(self, number: int) -> str:
        return f"{self.location}: record {number + 1}"


@dataclass(frozen=True)
class _Lines(Slice):
    """The lines that begin in a range of bytes."""

    start: int
    stop: int

    def records(self, columns: Sequence[str]) -> Iterator[tuple[int, Record]]:
        with storage.open_input(self.location) as raw:
            raw.seek(max(0, self.start - 1))
            file = io.BufferedReader(raw, 1 << 20)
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
    return value if isinstance(value, dict) else InputError(f"should be a JSON object, not {value!r:.40}")


def _parse_line(line: bytes) -> Record:
    try:
        return _as_record(json.loads(line.decode()))
    except UnicodeDecodeError as error:
        return InputError(f"not UTF-8 (byte {line[error.start]:#04x}); save the file as UTF-8")
    except json.JSONDecodeError as error:
        if b"\0" in line:
            return InputError("not UTF-8 (it has zero bytes, as UTF-16 does); save the file as UTF-8")
        return InputError(f"not one JSON object on one line: {error.msg} at column {error.colno}")
    except (RecursionError, ValueError) as error:
        return InputError(f"not readable JSON: {error}")


@dataclass(frozen=True)
class _RowGroups(Slice):
    groups: tuple[int, ...]
    first_row: int

    def records(self, columns: Sequence[str]) -> Iterator[tuple[int, Record]]:
        with storage.open_input(self.location) as raw, _damage(self.location):
            file = pq.ParquetFile(raw, page_checksum_verification=True)
            present = [column for column in dict.fromkeys(columns) if column in file.schema_arrow.names]
            batches = file.iter_batches(1024, self.groups, present or file.schema_arrow.names[:1])
            others = dict.fromkeys(file.schema_arrow.names)  # not read, but a message may list them
            yield from enumerate(others | record for batch in batches for record in batch.to_pylist())

    def where(self, number: int) -> str:
        return f"{self.location}: row {self.first_row + number + 1}"


def _damage(location: str) -> Any:
    return blame(f"{location}: not a readable table", pa.ArrowException, OSError, UnicodeDecodeError)


def _row_groups(location: str) -> Iterator[Slice]:
    with storage.open_input(location) as raw, _damage(location):
        metadata = pq.ParquetFile(raw).metadata
    groups: list[int] = []
    size = first_row = rows = 0
    for group in range(metadata.num_row_groups):
        groups.append(group)
        size += metadata.row_group(group).total_byte_size
        rows += metadata.row_group(group).num_rows
        if size >= SLICE_BYTES or group == metadata.num_row_groups - 1:
            yield _RowGroups(location, tuple(groups), first_row)
            groups, size, first_row = [], 0, rows


def slices(location: str, size: int) -> list[Slice]:
    if location.lower().endswith(".parquet"):
        return list(_row_groups(location))
    return [_Lines(location, start, min(start + SLICE_BYTES, size)) for start in range(0, size, SLICE_BYTES)]


def keys_of(record: dict[str, Any]) -> str:
    return f"its keys are {', '.join(map(repr, record)):.200}" if record else "it is empty"


def text_field(record: dict[str, Any], column: str) -> str:
    if column not in record:
        raise InputError(f"has no `{column}`; {keys_of(record)}")
    value = record[column]
    if not isinstance(value, str):
        raise InputError(f"`{column}` is null" if value is None else f"`{column}` should be text, not {value!r:.40}")
    with blame(f"`{column}` is not valid Unicode", UnicodeEncodeError):
        value.encode()
    return value
