"""One parallel, cached pass over the files that records where each example is and how long it is."""

import hashlib
import io
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from raymill import storage
from raymill.data import files as data_files
from raymill.data.files import DataFile
from raymill.errors import BadRecords, InputError, blame

# Raise it when the meaning of a cached column changes: older entries are then built again.
CACHE_VERSION = 1
# Below this much data, starting processes costs more than they save.
PARALLEL_FROM_BYTES = 32 << 20


@dataclass
class Part:
    """What one task found: a value per example in each column, and a message per bad record."""

    columns: dict[str, Any]
    problems: list[str] = field(default_factory=list)


# A task is given a location in the cache to which it may write. It must be picklable.
type Task = Callable[[str], Part]
# Runs calls in parallel and gives their results in order.
type Mapper = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]


@dataclass(frozen=True)
class Index:
    """The parts joined in task order. The column `part` says which task found an example."""

    columns: dict[str, np.ndarray]
    written: list[str]  # the location that each task was given

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]


def map_in_processes(calls: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    import joblib

    # Unlike multiprocessing, joblib needs no `__main__` guard in the user's script.
    pool = joblib.Parallel(n_jobs=-1, return_as="generator", idle_worker_timeout=5)
    return pool(joblib.delayed(call)() for call in calls)


class Indexer:
    """What a recipe uses to find, scan and cache its data."""

    def __init__(
        self, cache: str, mapper: Mapper = map_in_processes, skip_bad: bool = False, earlier: str | None = None
    ) -> None:
        self.cache = cache
        self._earlier = earlier  # a cache that is only read
        self.skipped: list[str] = []
        self.notices: list[str] = []
        self._mapper = mapper
        self._skip_bad = skip_bad
        self._found: list[DataFile] = []
        self._fingerprints: dict[tuple[DataFile, ...], str] = {}

    @property
    def fingerprint(self) -> str:
        """Of every file that was scanned or, for a recipe that scans nothing, found."""
        return data_files.digest(list(self._fingerprints.values()) or data_files.fingerprint(self._found))

    def find(self, key: str, location: str, suffixes: tuple[str, ...]) -> list[DataFile]:
        """The files of these kinds at the location that config key `key` names. There is at least one."""
        with blame(key, OSError):
            files = data_files.find_files(location, suffixes)
            if not (files := [file for file in files if not file.location.startswith(storage.join(self.cache, ""))]):
                raise data_files.nothing_at(location, suffixes)
            self._found += files
            return files

    def depend_on(self, files: Sequence[DataFile]) -> str:
        """Makes these files part of the run's fingerprint, and returns theirs."""
        if (known := tuple(files)) not in self._fingerprints:
            self._fingerprints[known] = data_files.fingerprint(files)
        return self._fingerprints[known]

    def scan(self, files: Sequence[DataFile], settings: object, tasks: Callable[[], Sequence[Task]]) -> Index:
        """Runs the tasks unless a cache has their result. `repr(settings)` must cover all else that decides it."""
        # The time stamps catch an edit that the samples of a huge file miss.
        stamps = [(file.location, file.modified_ns) for file in files]
        for folder in self._folders((CACHE_VERSION, self.depend_on(files), stamps, settings)):
            if stored := _load(folder):
                break
        else:
            stored = self._build(folder, tasks(), sum(file.size for file in files))
        notes = json.loads(stored.pop("notes").tobytes())
        self.reject(notes["problems"])
        return Index(stored, [_written(folder, number) for number in range(notes["tasks"])])

    def _folders(self, key: object) -> list[str]:
        """Where something may be kept. Only the last is written to."""
        return [storage.join(cache, data_files.digest(key)) for cache in (self._earlier, self.cache) if cache]

    def reject(self, problems: Sequence[str]) -> None:
        """Refuses bad records, or counts them under `data.skip_bad`."""
        if problems and not self._skip_bad:
            raise BadRecords(problems)
        self.skipped += problems

    def all_notices(self) -> list[str]:
        left_out = [
            f"data.skip_bad leaves out {len(self.skipped):,} bad records; the first: {one}" for one in self.skipped[:1]
        ]
        return [*dict.fromkeys(self.notices), *left_out]

    def share(self, fill: Callable[[Path], object]) -> str:
        """Puts the small files that `fill` writes where every process can read them, under a hash of their content."""
        with tempfile.TemporaryDirectory() as staging:
            fill(Path(staging))
            paths = sorted(path for path in Path(staging).rglob("*") if path.is_file())
            contents = {path.relative_to(staging).as_posix(): path.read_bytes() for path in paths}
        hashes = [(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items()]
        for folder in self._folders(hashes):
            places = {storage.join(folder, name): content for name, content in contents.items()}
            if all(storage.exists(place) and storage.read_bytes(place) == places[place] for place in places):
                return folder
        for place, content in places.items():
            storage.write_bytes(place, content)
        return folder

    def _build(self, folder: str, tasks: Sequence[Task], size: int) -> dict[str, np.ndarray]:
        calls = [partial(task, _written(folder, number)) for number, task in enumerate(tasks)]
        parallel = len(calls) > 1 and size >= PARALLEL_FROM_BYTES
        parts: list[Part] = list(self._mapper(calls)) if parallel else [call() for call in calls]
        counts = [len(next(iter(part.columns.values()), ())) for part in parts]
        filled = [part for part, count in zip(parts, counts, strict=True) if count]
        names = dict.fromkeys(name for part in parts for name in part.columns)
        stored = {
            name: np.concatenate([part.columns[name] for part in filled]) if filled else np.zeros(0, np.int64)
            for name in names
        }
        stored["part"] = np.repeat(np.arange(len(parts), dtype=np.int32), counts)
        notes = {"tasks": len(parts), "problems": [problem for part in parts for problem in part.problems]}
        stored["notes"] = np.frombuffer(json.dumps(notes | {"written": _parts_fingerprint(folder)}).encode(), np.uint8)
        with storage.open_output(storage.join(folder, "index.npz")) as file:
            np.savez(file, allow_pickle=False, **stored)
        return stored


def _written(folder: str, task: int) -> str:
    return storage.join(folder, f"part-{task:05d}")


def _parts_fingerprint(folder: str) -> str:
    files = [DataFile(file.location, file.size, 0, file.location[len(folder) :]) for file in storage.list_files(folder)]
    return data_files.fingerprint([file for file in files if file.name.startswith("/part-")])


def _load(folder: str) -> dict[str, np.ndarray] | None:
    """None if the index, or anything that its tasks wrote, is missing or damaged."""
    with suppress(InputError, BadZipFile, ValueError, EOFError):
        stored = dict(np.load(io.BytesIO(storage.read_bytes(storage.join(folder, "index.npz")))))
        if json.loads(stored["notes"].tobytes()).get("written") == _parts_fingerprint(folder):
            return stored
    return None
