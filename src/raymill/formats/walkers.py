"""Formats whose records can be found only by reading from the start: JSON, CSV and Arrow streams.

A walker takes a file and the offset at which an earlier walk ended a record, or 0. For each step it yields the
offset that it has reached, how many records or rows it has passed, and what they hold.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from raymill.errors import InputError

MAX_RECORD_BYTES = 64 << 20
NOTHING = object()  # what a header or an empty row holds
_CHUNK_BYTES = 1 << 20
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_GAP = re.compile(r"[ \t\r\n,]*")
_QUOTED_AGAIN = re.compile(r'"[^"]*(?:""[^"]*)+"')
_HEADER_WITHIN = 20  # rows


def not_utf8(byte: int) -> InputError:
    cause = f"byte {byte:#04x}" if byte else "it has zero bytes, as UTF-16 does"
    return InputError(f"not UTF-8 ({cause}); save the file as UTF-8")


def _head(file: pa.NativeFile) -> tuple[bytes, int]:
    """The first bytes after any BOM, and where they begin."""
    head = file.read(_CHUNK_BYTES)
    if b"\0" in head[:4]:
        raise not_utf8(0)
    return head.removeprefix(codecs.BOM_UTF8), len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)


def json_values(file: pa.NativeFile, start: int) -> Iterator[tuple[int, int, Any]]:
    """The items of a list, or else values that follow each other, as JSON lines do."""
    head, first = _head(file)
    in_list = head.lstrip().startswith(b"[")
    file.seek(offset := start or (first + head.index(b"[") + 1 if in_list else first))
    # As Latin-1 a character is a byte, so places in the text are offsets in the file.
    text, at, decode = "", 0, json.JSONDecoder().raw_decode
    while True:
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        if in_list and text.startswith("]", at):
            if text[at + 1 :].strip() or file.read(_CHUNK_BYTES).strip():
                raise InputError(f"more follows the JSON list, which ends at byte {offset + at + 1:,}")
            return
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            if len(text) - at <= MAX_RECORD_BYTES and (more := file.read(max(_CHUNK_BYTES, len(text) - at))):
                text, at, offset = text[at:] + more.decode("latin-1"), 0, offset + at
                continue
            if at == len(text) and not in_list:
                return
            limit = f"; a record may have {MAX_RECORD_BYTES:,} bytes" * (len(text) - at > MAX_RECORD_BYTES)
            near = f"near {text[max(0, error.pos - 20) : error.pos + 20]!r}"
            raise InputError(f"not valid JSON: {error.msg} at byte {offset + error.pos:,}, {near}{limit}") from error
        if not (source := text[at:end]).isascii():
            try:
                value = json.loads(source.encode("latin-1").decode())
            except UnicodeDecodeError as error:
                value = not_utf8(error.object[error.start])
        yield offset + (at := end), 1, value


def _header(head: str, columns: Sequence[str]) -> tuple[dict[str, Any], int, list[str]]:
    """The dialect, and the number and names of the first row that names some of the `columns`, or has several cells."""
    wanted = {column.strip().casefold(): column for column in reversed(columns)}
    candidates = []
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            rows = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
            for number, row in enumerate(islice(rows, _HEADER_WITHIN)):
                names = [cell if cell in columns else wanted.get(cell.strip().casefold(), cell.strip()) for cell in row]
                known, filled = len(set(names) & set(columns)), sum(map(bool, names))
                spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
                dialect = {"delimiter": delimiter, "skipinitialspace": spaced}
                if delimiter == "\t" and row[:2] == ["client_id", "path"]:  # Common Voice's quotes are part of the text
                    dialect["quoting"] = csv.QUOTE_NONE
                candidates.append(((min(known, 2), filled > 1 or known > 0, -number, filled), dialect, number, names))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else ({"delimiter": ","}, 0, [])


def csv_rows(file: pa.NativeFile, start: int, columns: Sequence[str]) -> Iterator[tuple[int, int, Any]]:
    """Each row below the header, by the names in it. Those of the `columns` may have any case."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    head, first = _head(file)
    dialect, header_row, names = _header(head.decode(errors="replace"), columns)
    for name in set(names) & set(columns):
        if names.count(name) > 1:
            raise InputError(f"two columns are named `{name}`")
    file.seek(end := start or first)
    began, text = end, io.TextIOWrapper(io.BufferedReader(file, _CHUNK_BYTES), "utf-8", "surrogateescape", newline="")

    def lines() -> Iterator[str]:
        nonlocal end
        while line := text.readline(MAX_RECORD_BYTES + 1):
            if (end := end + len(line.encode(errors="surrogateescape"))) - began > MAX_RECORD_BYTES:
                raise csv.Error(f"a row may have {MAX_RECORD_BYTES:,} bytes")
            yield line

    # The header and what stands above it are one step, so that no slice begins among them.
    skipped = 0 if start else len(list(islice(csv.reader(lines(), **dialect), header_row)))
    try:
        for row in csv.reader(lines(), **dialect, strict=True):
            if "quoting" in dialect:  # a table that pandas or a spreadsheet has saved again has its quotes doubled
                row = [cell[1:-1].replace('""', '"') if _QUOTED_AGAIN.fullmatch(cell) else cell for cell in row]
            value: Any = dict.fromkeys(filter(None, names), "") | dict(zip(names, row, strict=False))
            if not start or not (content := "".join(row)).strip():
                value = NOTHING
            elif bad := _BAD_BYTE.search(content):
                value = not_utf8(ord(bad[0]) & 0xFF)
            elif any(row[len(names) :]):
                value = InputError(f"has {len(row)} cells, and the header has {len(names)}; put text in quotes")
            yield end, skipped + 1, value
            began, start, skipped = end, end, 0
    except csv.Error as error:
        raise InputError(f"the row at byte {began:,} has a stray or unclosed quote, or is too long: {error}") from error


def arrow_batches(file: pa.NativeFile, start: int) -> Iterator[tuple[int, int, Any]]:
    # Arrow's file format is a stream behind this mark.
    file.seek(8 if file.read(6) == b"ARROW1" else 0)
    reader = pa.ipc.open_stream(file)
    if start:
        reader.read_next_batch()  # for the dictionaries that come before it
        file.seek(start)
    for batch in reader:
        yield file.tell(), len(batch), batch
