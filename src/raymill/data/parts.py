"""The index as it is stored: a folder for each task's part, which is kept as soon as that task is done."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raymill import storage
from raymill.data import fingerprints
from raymill.data.files import DataFile
from raymill.errors import InputError
from raymill.formats.zips import is_litter

HEADER, _ROWS = "part.json", "rows"

type Columns = dict[str, np.ndarray]


@dataclass
class Part:
    """What one task found: a value per example in each column, and a message per bad record."""

    columns: dict[str, Any]
    problems: list[str] = field(default_factory=list)
    notes: Any = None  # about the whole part, as JSON values


# A task is given a location in the cache to which it may write. It must be picklable.
type Task = Callable[[str], Part]


class Piece(NamedTuple):
    """A task that reads only some of a scan's files. It is not run again when others come or go."""

    task: Task
    locations: Sequence[str]
    detail: object = None  # its `repr` covers what else decides the result, besides the scan's settings


class Header(NamedTuple):
    """All of a part but its rows."""

    size: int
    columns: list[Any]  # the name, type and shape of each
    problems: list[str]
    notes: Any
    hashes: dict[str, str]  # of the files in its folder


def target_in(folder: str) -> str:
    return storage.join(folder, "part-0")


def files_in(folder: str) -> list[DataFile]:
    files = (DataFile.of(file, file.location[len(folder) + 1 :]) for file in storage.list_files(folder))
    return [file for file in files if file.name != HEADER and not is_litter(file.name)]


def _row_type(columns: list[Any]) -> np.dtype:
    return np.dtype([(name, kind, tuple(shape)) for name, kind, shape in columns])


def refuse_changed(files: Sequence[DataFile]) -> None:
    """An index of new bytes must not be stored under the fingerprint of the old."""
    found = Context().run(list, storage.in_threads(storage.stat, (file.location for file in files)))  # in no listing
    for file, now in zip(files, found, strict=True):
        if (file.size, file.modified_ns // 10**9) != (now.size, now.modified_ns // 10**9):
            raise InputError(f"{file.location}: changed while it was being indexed; run the command again")


def run(task: Task, folder: str, reads: Sequence[DataFile]) -> Header:
    """Stores what a task finds in the files that it `reads`."""
    return Context().run(_run, task, folder, reads)  # as in another process, it sees the store as it is now


def _run(task: Task, folder: str, reads: Sequence[DataFile]) -> Header:
    part = task(target_in(folder))
    refuse_changed(reads)
    columns = {name: np.asarray(values) for name, values in part.columns.items()}
    described = [[name, values.dtype.str, values.shape[1:]] for name, values in columns.items()]
    rows = np.zeros(len(next(iter(columns.values()), ())), _row_type(described))
    if rows.dtype.hasobject:
        raise TypeError("an index's columns hold numbers or strings, not Python objects")
    for name, values in columns.items():
        rows[name] = values
    if len(rows):
        storage.write_bytes(storage.join(folder, _ROWS), rows.tobytes())
    files = files_in(folder)
    hashes = dict(zip((file.name for file in files), fingerprints.content_hashes(files), strict=True))
    content = json.dumps(Header(len(rows), described, part.problems, part.notes, hashes))
    storage.write_bytes(storage.join(folder, HEADER), content.encode())  # last, as it marks the part finished
    return Header(*json.loads(content))


@dataclass(frozen=True)
class Index:
    """The parts in task order. The column `part` says which task found an example."""

    key: str  # stands for the content of the files, and the settings
    folders: list[str]
    firsts: np.ndarray  # where each part's examples begin, and then the count of all
    types: list[np.dtype]  # of each part's rows
    notes: list[Any]
    held: Columns | None = None  # rows that are in memory: all of a small index, or those of `with_rows`

    @classmethod
    def of(cls, key: str, parts: Sequence[tuple[str, Header]]) -> "Index":
        """From each part's folder and header."""
        folders, headers = [folder for folder, _ in parts], [header for _, header in parts]
        types = {text: _row_type(json.loads(text)) for text in {json.dumps(header.columns) for header in headers}}
        firsts = np.cumsum([0, *(header.size for header in headers)])
        each = [types[json.dumps(header.columns)] for header in headers]
        return cls(key, folders, firsts, each, [header.notes for header in headers])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @cached_property
    def written(self) -> list[str]:
        """The location that each task was given."""
        return list(map(target_in, self.folders))

    @cached_property
    def columns(self) -> Columns:
        return self.read([(0, len(self))]) if self.held is None else self.held

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column] if self.folders else np.zeros(0, np.int64)

    def part(self, number: int) -> "Index":
        at = slice(number, number + 1)
        return Index(
            self.key, self.folders[at], self.firsts[number:][:2] - self.firsts[number], self.types[at], self.notes[at]
        )

    def some(self, ids: Iterable[int]) -> "Index":
        return self.with_rows(self.read([(number, number + 1) for number in ids]))

    def with_rows(self, columns: Columns) -> "Index":
        """The same parts, with columns of only some of their examples."""
        vars(other := replace(self, held=columns))["written"] = self.written
        return other

    def read(self, runs: Sequence[tuple[int, int]]) -> Columns:
        """The examples from each start up to its stop, without loading the others."""
        if self.held is not None:
            return {
                name: np.concatenate([values[start:stop] for start, stop in runs]) for name, values in self.held.items()
            }
        wanted = [
            (part, max(start, first) - first, min(stop, self.firsts[part + 1]) - max(start, first))
            for start, stop in runs
            for part in range(np.searchsorted(self.firsts, start, "right") - 1, np.searchsorted(self.firsts, stop))
            if (first := self.firsts[part]) < self.firsts[part + 1]
        ]

        def rows(run: tuple[int, int, int]) -> np.ndarray:
            (part, start, count), kind = run, self.types[run[0]]
            location = storage.join(self.folders[part], _ROWS)
            return np.frombuffer(storage.read_exactly(location, start * kind.itemsize, count * kind.itemsize), kind)

        found = list(storage.in_threads(rows, wanted))
        names = dict.fromkeys(name for kind in dict.fromkeys(self.types) for name in kind.names or ())
        columns = {name: np.concatenate([each[name] for each in found] or [np.zeros(0, np.int64)]) for name in names}
        parts, _, counts = np.array(wanted, np.int64).reshape(-1, 3).T
        return columns | {"part": np.repeat(parts.astype(np.int32), counts)}
