"""metrics.csv: a row per step. Older rows are also kept in parts, which never change and all checkpoints share."""

import csv
import gzip
import io
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain

import numpy as np
import pyarrow as pa
import pyarrow.csv

from raymill import storage
from raymill.errors import blame, notify

COLUMNS = ("step", "train_loss", "val_loss", "epoch", "lr", "grad_norm", "examples", "tokens", "seconds")
PARTS = "checkpoints/metrics"  # in the run folder
_PART_ROWS, _UPLOAD_SECONDS = 10_000, 30
_PART = re.compile(r"(\d{8,})\.csv\.gz")  # its first step
_HEADER = re.compile(rb'(?:"[^"]*"|[^"\n])*+\n')


def base_name(metric: str) -> str:
    """`val_loss` for `val_loss/NAME`, which is that metric on one source."""
    return metric.partition("/")[0]


def _cell(value: float | None) -> bytes:
    return b"" if value is None else b"%d" % value if isinstance(value, int) else b"%.9g" % value


def _header(columns: Sequence[str]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(columns)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"


def _split(content: bytes) -> tuple[list[str], bytes]:
    """The columns and the rows. A last line that a running or killed run has not finished is left out."""
    if not (header := _HEADER.match(content)):
        return list(COLUMNS), b""
    columns = next(csv.reader(io.StringIO(header[0].decode("utf-8-sig"), newline="")))
    return columns, content[header.end() : content.rfind(b"\n") + 1]


def _widened(rows: bytes, by: int) -> bytes:
    return rows.replace(b"\n", b"," * by + b"\n")


def _step(line: bytes) -> int:
    return int(line.partition(b",")[0])


def list_parts(run: str) -> dict[int, str]:
    """Their locations in a run folder, by first step."""
    folder = storage.join(run, PARTS)
    named = filter(None, map(_PART.fullmatch, storage.list_names(folder)))
    return dict(sorted((int(name[1]), storage.join(folder, name[0])) for name in named))


def _read_parts(parts: Mapping[int, str]) -> Iterator[tuple[int, list[str], bytes]]:
    """The first step, columns and rows of each that is sound."""
    with ThreadPoolExecutor(storage.REMOTE_THREADS) as pool:
        for some in batched(parts, storage.REMOTE_THREADS):
            for first, content in zip(some, pool.map(storage.read_bytes, map(parts.get, some)), strict=True):
                with suppress(gzip.BadGzipFile, EOFError, zlib.error):
                    yield first, *_split(gzip.decompress(content))


class MetricsLog:
    """Holds only the rows since the last part. The last row stays open, since an evaluation may add to it."""

    def __init__(self, location: str, latest: bytes = b"", say: Callable[[str], None] = notify) -> None:
        self._location, self._run, self._say = location, storage.parent(location), say
        self._columns, rows = _split(latest)
        self._lines = rows.splitlines(keepends=True)
        self._begun, self._uploaded = False, -float("inf")
        # metrics.csv as it was last written: its size, and how many of its bytes and of `_lines` still hold.
        self._size, self._sound_bytes, self._sound_lines = -1, 0, 0

    @property
    def _first(self) -> int:
        return _step(self._lines[0]) if self._lines else 1

    def add(self, rows: Sequence[Mapping[str, float]]) -> None:
        for row in rows:
            self._widen(row)
            self._lines.append(b",".join(_cell(row.get(column)) for column in self._columns) + b"\n")

    def amend_last(self, values: Mapping[str, float]) -> None:
        self._widen(values)
        line = self._lines.pop()
        if self._sound_lines > len(self._lines):
            self._sound_bytes, self._sound_lines = self._sound_bytes - len(line), len(self._lines)
        cells = zip(self._columns, line[:-1].split(b","), strict=True)
        self._lines.append(b",".join(_cell(values[name]) if name in values else cell for name, cell in cells) + b"\n")

    def _widen(self, row: Mapping[str, float]) -> None:
        if new := [column for column in row if column not in self._columns]:
            self._columns += new
            self._lines = [_widened(line, len(new)) for line in self._lines]
            self._size, self._sound_lines = -1, 0

    def content(self) -> bytes:
        """What a checkpoint keeps, after `write`: the rows that are in no part."""
        return _header(self._columns) + b"".join(self._lines)

    def write(self, whole: bool = False) -> None:
        """An object store cannot append. There a long log is only in parts, until it is asked for `whole`."""
        if not self._begun:  # the run may have gone back, from later parts than its checkpoint's
            for first, part in reversed(list_parts(self._run).items()):
                if first >= self._first:
                    storage.delete(part)
            self._begun = True
        if not (remote := storage.is_remote(self._location)):
            self._append()
        while len(self._lines) > _PART_ROWS:
            self._write_part(self._first, self._lines[:_PART_ROWS])
            self._lines, self._sound_lines = self._lines[_PART_ROWS:], max(0, self._sound_lines - _PART_ROWS)
        news = self._size < 0 or self._sound_lines < len(self._lines)
        if remote and news and (whole or time.monotonic() > self._uploaded + _UPLOAD_SECONDS):
            if whole or self._first == 1:
                self._write_whole()
            else:
                self._write_part(self._first, self._lines)
                if self._sound_bytes or self._uploaded < 0:  # metrics.csv is up to date, or absent
                    storage.delete(self._location)
                self._size, self._sound_bytes, self._sound_lines = -1, 0, 0
            self._uploaded = time.monotonic()

    def _append(self) -> None:
        if not (os.path.exists(self._location) and os.path.getsize(self._location) == self._size):
            self._write_whole()  # at the start, for a new column, or if someone else has changed the file
        elif self._sound_lines < len(self._lines):
            with open(self._location, "r+b") as file:
                file.seek(file.truncate(self._sound_bytes))
                file.writelines(self._lines[self._sound_lines :])
                self._size = self._sound_bytes = file.tell()
            self._sound_lines = len(self._lines)

    def _write_whole(self) -> None:
        with storage.open_output(self._location) as file:
            file.writelines(chain([_header(self._columns)], self._earlier_rows(), self._lines))
            size = file.tell()
        self._size, self._sound_bytes, self._sound_lines = size, size, len(self._lines)

    def _write_part(self, first: int, lines: Sequence[bytes]) -> None:
        content = gzip.compress(_header(self._columns) + b"".join(lines), compresslevel=1)
        storage.write_bytes(storage.join(self._run, PARTS, f"{first:08d}.csv.gz"), content)

    def _earlier_rows(self) -> Iterator[bytes]:
        parts = list_parts(self._run) if self._first > 1 else {}
        sound, step = _read_parts({first: part for first, part in parts.items() if first < self._first}), 1
        for first, columns, rows in chain(sound, [(self._first, self._columns, b"")]):
            if step < first:
                yield from self._mend(range(step, first))
            yield _widened(rows, len(self._columns) - len(columns))
            step = first + rows.count(b"\n")

    def _mend(self, steps: range) -> list[bytes]:
        """A lost part is no reason to lose a run. Its rows are taken from metrics.csv, or else left empty."""
        found: dict[int, bytes] = {}
        with suppress(ValueError):
            columns, rows = _split(storage.read_bytes(self._location) if storage.exists(self._location) else b"")
            for line in (line for line in rows.splitlines() if _step(line) in steps):
                cells = dict(zip(columns, line.split(b","), strict=True))
                found[_step(line)] = b",".join(cells.get(name, b"") for name in self._columns) + b"\n"
        lines = [found.get(step) or _widened(b"%d\n" % step, len(self._columns) - 1) for step in steps]
        for at in range(0, len(lines), _PART_ROWS):
            self._write_part(steps[at], lines[at : at + _PART_ROWS])
        lost = len(steps) - len(found)
        outcome = f"{lost:,} rows of metrics.csv stay empty" if lost else "they are taken from metrics.csv"
        self._say(f"steps {steps[0]} to {steps[-1]} are damaged or missing in {self._run}/{PARTS}; {outcome}")
        return lines


def read_columns(location: str) -> dict[str, np.ndarray]:
    """Of metrics.csv, or of the parts while that is absent. An empty cell is NaN."""
    with blame(location, ValueError):
        if storage.exists(location):
            columns, rows = _split(storage.read_bytes(location))
        else:
            parts = list(_read_parts(list_parts(storage.parent(location))))
            columns = parts[-1][1] if parts else list(COLUMNS)
            rows = b"".join(_widened(rows, len(columns) - len(own)) for _, own, rows in parts)
        if not rows:
            return {name: np.zeros(0) for name in columns}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(rows),
            pyarrow.csv.ReadOptions(column_names=columns),
            convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.float64())),
        )
    return {name: column.to_numpy() for name, column in zip(columns, table.columns, strict=True)}
