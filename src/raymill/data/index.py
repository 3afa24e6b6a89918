"""One parallel, cached pass over the files that records where each example is and how long it is."""

import hashlib
import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from raymill import storage
from raymill.data import files as data_files
from raymill.data import fingerprints
from raymill.data.files import DataFile
from raymill.data.fingerprints import Mapper, digest
from raymill.errors import BadRecords, InputError, blame
from raymill.formats.tables import number_lines

# Raise it when the meaning of a cached column changes: older entries are then built again.
CACHE_VERSION = 2
# Of the rules by which files become examples. A run keeps the version with which it began, and so its data order.
VERSION = 3
# Below this much data, starting processes costs more than they save.
PARALLEL_FROM_BYTES = 32 << 20


@dataclass
class Part:
    """What one task found: a value per example in each column, and a message per bad record."""

    columns: dict[str, Any]
    problems: list[str] = field(default_factory=list)


# A task is given a location in the cache to which it may write. It must be picklable.
type Task = Callable[[str], Part]


@dataclass(frozen=True)
class Index:
    """The parts joined in task order. The column `part` says which task found an example."""

    columns: dict[str, np.ndarray]
    written: list[str]  # the location that each task was given

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]


def version_of(fingerprint: str | None) -> int:
    """A run's fingerprint is its data's, its first model's and, after the first, this version, joined by hyphens."""
    version = int([*fingerprint.split("-"), "1"][2]) if fingerprint else VERSION
    if version > VERSION:
        raise InputError(f"the run's data was indexed by version {version}; it needs a newer raymill")
    return version


def map_in_processes(calls: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    import joblib

    # Unlike multiprocessing, joblib needs no `__main__` guard in the user's script.
    pool = joblib.Parallel(n_jobs=-1, return_as="generator", idle_worker_timeout=5)
    return pool(joblib.delayed(call)() for call in calls)


class Indexer:
    """What a recipe uses to find, scan and cache its data."""

    def __init__(
        self,
        cache: str,
        mapper: Mapper = map_in_processes,
        skip_bad: bool = False,
        earlier: str | None = None,
        version: int = VERSION,
    ) -> None:
        self.cache, self.version = cache, version
        self._earlier = earlier  # a cache that is only read
        self.skipped: list[str] = []
        self.notices: list[str] = []
        self.listed: list[DataFile] = []  # all files at the locations that were named, of any kind
        self.found: dict[str, list[DataFile]] = {}  # by config key
        self.split: tuple[list[DataFile], list[DataFile]] | None = None  # the training and the validation files
        self.places: dict[str, list[str]] = {}  # where each file went in the end
        self.scanned: dict[tuple[DataFile, ...], str] = {}  # with their fingerprints
        self.originals: dict[str, str] = {}  # the archives, by where in the cache they were unpacked
        self._mapper = mapper
        self._skip_bad = skip_bad

    @property
    def fingerprint(self) -> str:
        """Of every file that was scanned or, for a recipe that scans nothing, found."""
        stored = self._fingerprint if self.version > 1 else fingerprints.sampled_fingerprint
        scanned = list(self.scanned.values() if self.version > 1 else map(stored, self.scanned))
        return digest(scanned or stored([file for files in self.found.values() for file in files]))

    def find(self, key: str, location: str, suffixes: tuple[str, ...]) -> list[DataFile]:
        """The files of these kinds at the location that config key `key` names. There is at least one."""
        if data_files.on_hub(location):  # other nodes may not see this machine's download
            self._mapper = map_in_processes
        with blame(key, PermissionError):
            listed = data_files.list_files(location, whole_runs_hidden=self.version == 1)
            listed = [file for file in listed if not file.location.startswith(storage.join(self.cache, ""))]
            if not (files := data_files.with_suffix(listed, suffixes)):
                raise data_files.nothing_at(location, suffixes)
        self.listed += listed
        self.found.setdefault(key, []).extend(files)
        return files

    def content_hashes(self, files: Sequence[DataFile]) -> list[str]:
        """The cache keeps those of large files, so that each is read for this once."""
        large = {fingerprints.stamp(file) for file in files if file.size >= fingerprints.REMEMBERED_FROM_BYTES}
        places = [storage.join(folder, "hashes.json") for folder in self._folders("hashes")]
        kept: dict[str, str] = {}
        for place in filter(storage.exists, places if large else ()):
            with suppress(InputError, TypeError, ValueError):
                kept.update(storage.read_json(place))
        fingerprints.known.update(kept)
        hashes = fingerprints.content_hashes(files, self._mapper)
        if new := (large - kept.keys()) & fingerprints.known.keys():
            storage.write_json(places[-1], kept | {stamp: fingerprints.known[stamp] for stamp in new})
        return hashes

    def _fingerprint(self, files: Sequence[DataFile]) -> str:
        return fingerprints.combined(files, self.content_hashes(files))

    def depend_on(self, files: Sequence[DataFile]) -> str:
        """Makes these files part of the run's fingerprint, and returns theirs."""
        if (known := tuple(files)) not in self.scanned:
            self.scanned[known] = self._fingerprint(files)
        return self.scanned[known]

    def scan(self, files: Sequence[DataFile], settings: object, tasks: Callable[[], Sequence[Task]]) -> Index:
        """Runs the tasks unless a cache has their result. `repr(settings)` must cover all else that decides it."""
        locations = [file.location for file in files]  # the messages about bad records hold them
        for folder in self._folders((CACHE_VERSION, self.depend_on(files), locations, settings)):
            if stored := self._load(folder):
                break
        else:
            with self.naming_originals():
                stored = self._build(folder, tasks(), files)
        notes = json.loads(stored.pop("notes").tobytes())
        self.reject(notes["problems"])
        return Index(stored, [_written(folder, number) for number in range(notes["tasks"])])

    def _folders(self, key: object) -> list[str]:
        """Where something may be kept. Only the last is written to."""
        return [storage.join(cache, digest(key)) for cache in (self._earlier, self.cache) if cache]

    def original(self, text: str) -> str:
        """A location or a message, with each unpacked copy named as the user knows it."""
        for copy in self.originals if "/part-" in text else ():
            text = text.replace(copy, self.originals[copy])
        return text

    @contextmanager
    def naming_originals(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if (message := self.original(str(error))) == str(error):
                raise
            raise InputError(message) from error

    def reject(self, problems: Sequence[str]) -> None:
        """Refuses bad records, or counts them under `data.skip_bad`."""
        if (problems := list(map(self.original, problems))) and not self._skip_bad:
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

    def _build(self, folder: str, tasks: Sequence[Task], files: Sequence[DataFile]) -> dict[str, np.ndarray]:
        calls = [partial(task, _written(folder, number)) for number, task in enumerate(tasks)]
        parallel = len(calls) > 1 and sum(file.size for file in files) >= PARALLEL_FROM_BYTES
        parts: list[Part] = list(self._mapper(calls)) if parallel else [call() for call in calls]
        _refuse_changed(files)
        counts = [len(next(iter(part.columns.values()), ())) for part in parts]
        filled = [part for part, count in zip(parts, counts, strict=True) if count]
        names = dict.fromkeys(name for part in parts for name in part.columns)
        stored = {
            name: np.concatenate([part.columns[name] for part in filled]) if filled else np.zeros(0, np.int64)
            for name in names
        }
        stored["part"] = np.repeat(np.arange(len(parts), dtype=np.int32), counts)
        notes = {"tasks": len(parts), "problems": number_lines([text for part in parts for text in part.problems])}
        stored["notes"] = np.frombuffer(
            json.dumps(notes | {"written": self._parts_fingerprint(folder)}).encode(), np.uint8
        )
        with storage.open_output(storage.join(folder, "index.npz")) as file:
            np.savez(file, allow_pickle=False, **stored)
        return stored

    def _parts_fingerprint(self, folder: str) -> str:
        return self._fingerprint([file for file in data_files.list_files(folder) if file.name.startswith("part-")])

    def _load(self, folder: str) -> dict[str, np.ndarray] | None:
        """None if the index, or anything that its tasks wrote, is missing or damaged."""
        with suppress(InputError, BadZipFile, ValueError, EOFError):
            stored = dict(np.load(io.BytesIO(storage.read_bytes(storage.join(folder, "index.npz")))))
            if json.loads(stored["notes"].tobytes()).get("written") == self._parts_fingerprint(folder):
                return stored
        return None


def _refuse_changed(files: Sequence[DataFile]) -> None:
    """An index of new bytes must not be stored under the fingerprint of the old."""
    with ThreadPoolExecutor(storage.REMOTE_THREADS) as pool:
        for file, now in zip(files, pool.map(storage.stat, (file.location for file in files)), strict=True):
            if (file.size, file.modified_ns // 10**9) != (now.size, now.modified_ns // 10**9):
                raise InputError(f"{file.location}: changed while it was being indexed; run the command again")


def _written(folder: str, task: int) -> str:
    return storage.join(folder, f"part-{task:05d}")
