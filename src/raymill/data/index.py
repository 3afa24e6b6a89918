"""One parallel, cached pass over the files that records where each example is and how long it is."""

import hashlib
import io
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from raymill import storage
from raymill.console import Meter, time_left
from raymill.data import files as data_files
from raymill.data import fingerprints, parts
from raymill.data.files import DataFile
from raymill.data.fingerprints import Mapper, digest
from raymill.data.parts import Header, Piece, Task
from raymill.data.parts import Index as Index
from raymill.data.parts import Part as Part
from raymill.errors import BadRecords, InputError, blame
from raymill.formats.tables import number_lines

# Raise it when the meaning of a cached column changes: older entries are then built again.
CACHE_VERSION = 3
# Of the rules by which files become examples. A run keeps the version with which it began, and so its data order.
VERSION = 4
# Below this much data, starting processes costs more than they save.
PARALLEL_FROM_BYTES = 32 << 20
# An index of up to this many examples is one file, and is held in memory.
HELD_EXAMPLES = 1 << 17
_QUIET_SECONDS, _SAVING_SECONDS = 2, 10
_DAMAGE = (InputError, BadZipFile, ValueError, EOFError, TypeError, KeyError)

type Tasks = Callable[[], Iterable[Task | Piece]]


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


def _shown[T](unit: str, results: Iterable[T], count: int, before: int = 0) -> Iterator[T]:
    """With progress, if they take a while."""
    began = time.monotonic()
    with closing(Meter(unit)) as meter:
        for done, result in enumerate(results, 1):
            if (seconds := time.monotonic() - began) > _QUIET_SECONDS and count > 1:
                meter.show(before + done, before + count, time_left(count - done, done / seconds))
            yield result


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
        self._found: dict[str, Index] = {}  # by their keys
        self._scans: list[str] = []
        self._hashes: dict[str, str] = {}  # by location
        self._unsaved: dict[str, str] = {}  # hashes by stamp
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
        with blame(key, PermissionError), storage.listing_once(location):
            listed = data_files.list_files(location, whole_runs_hidden=self.version == 1)
            listed = [file for file in listed if not file.location.startswith(storage.join(self.cache, ""))]
            if not (files := data_files.with_suffix(listed, suffixes)):
                raise data_files.nothing_at(location, suffixes)
        self.listed += listed
        self.found.setdefault(key, []).extend(files)
        return files

    @cached_property
    def _saved_hashes(self) -> dict[str, str]:
        saved: dict[str, str] = {}
        for folder in self._folders("hashes"):
            with suppress(*_DAMAGE):
                if storage.exists(place := storage.join(folder, "hashes.json")):
                    saved.update(storage.read_json(place))
        fingerprints.known.update(saved)
        return saved

    def _save_hashes(self) -> None:
        if self._unsaved.keys() - self._saved_hashes.keys():
            self._saved_hashes.update(self._unsaved)
            storage.write_json(storage.join(self._folders("hashes")[-1], "hashes.json"), self._saved_hashes)
        self._unsaved = {}

    def content_hashes(self, files: Sequence[DataFile]) -> list[str]:
        """The cache keeps them, so that each file is read for this once."""
        saved, hashes, due = self._saved_hashes, [], time.monotonic() + _SAVING_SECONDS
        each = _shown("reading files", fingerprints.each_hash(files, self._mapper), len(files))
        for content, file in zip(each, files, strict=True):
            hashes.append(content)
            self._hashes[file.location] = content
            # Small local files are quick to read again.
            worth_keeping = file.size >= fingerprints.LARGE_BYTES or storage.is_remote(file.location)
            if worth_keeping and (stamp := fingerprints.stamp(file)) in fingerprints.known and stamp not in saved:
                self._unsaved[stamp] = content
            if time.monotonic() > due:
                self._save_hashes()
                due = time.monotonic() + _SAVING_SECONDS
        self._save_hashes()
        return hashes

    def _fingerprint(self, files: Sequence[DataFile]) -> str:
        return fingerprints.combined(files, self.content_hashes(files))

    def depend_on(self, files: Sequence[DataFile]) -> str:
        """Makes these files part of the run's fingerprint, and returns theirs."""
        if (known := tuple(files)) not in self.scanned:
            self.scanned[known] = self._fingerprint(files)
        return self.scanned[known]

    def scan(self, files: Sequence[DataFile], settings: object, tasks: Tasks, details: object = None) -> Index:
        """Runs the tasks whose result no cache has. `repr(settings)` must cover all else that decides it.

        `details` cover what matters to only some of the tasks, if they are `Piece`s.
        """
        self.depend_on(files)
        self._scans.append((index := self.look_at(files, settings, tasks, details)).key)
        return index

    def look_at(self, files: Sequence[DataFile], settings: object, tasks: Tasks, details: object = None) -> Index:
        """As `scan`, without making the files part of the run's fingerprint."""
        locations = [file.location for file in files]  # the messages about bad records hold them
        content = self.scanned.get(tuple(files)) or self._fingerprint(files)
        key = digest((CACHE_VERSION, content, locations, settings, details))
        if key not in self._found:
            self._found[key], problems = self._load(key) or self._build(
                key, settings, tasks, files, sum(f.size for f in files)
            )
            self.reject(problems)
        return self._found[key]

    def derive(self, settings: object, tasks: Tasks, size: int = 0) -> Index:
        """A cached pass over `size` bytes of what the files that were scanned so far hold."""
        key = digest((CACHE_VERSION, self._scans, settings))
        return (self._load(key) or self._build(key, settings, tasks, (), size))[0]

    def remembered(self, settings: object, compute: Callable[[], Any]) -> Any:
        """JSON values that follow from the scans so far, and would take many reads to compute again."""
        return self.derive(settings, lambda: [lambda _: Part({}, notes=compute())]).notes[0]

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
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        for folder in self._folders(list(hashes.items())):
            files = parts.files_in(folder)
            if dict(zip((file.name for file in files), self.content_hashes(files), strict=True)) == hashes:
                break
        else:
            for name, content in contents.items():
                storage.write_bytes(storage.join(folder, name), content)
            self._note_written({folder: hashes})
        for name, content in contents.items():
            storage.assume(storage.join(folder, name), content)
        return folder

    def _note_written(self, hashes: dict[str, dict[str, str]]) -> None:
        """Of files by name in these folders, which need not be read to know them again."""
        storage.forget_listings()
        with storage.listing_once(self.cache):
            files = [(file, hashes[folder].get(file.name)) for folder in hashes for file in parts.files_in(folder)]
        fingerprints.known.update({fingerprints.stamp(file): content for file, content in files if content})
        self.content_hashes([file for file, content in files if content])

    def _build(
        self, key: str, settings: object, tasks: Tasks, files: Sequence[DataFile], size: int
    ) -> tuple[Index, list[str]]:
        def name_of(number: int, task: Task | Piece) -> str:
            if not isinstance(task, Piece):
                return digest((key, number))
            name = digest((CACHE_VERSION, settings, task.detail, [(at, self._hashes[at]) for at in task.locations]))
            alike[name] += 1
            return digest((name, alike[name]))

        def call_of(task: Task | Piece, folder: str) -> Callable[[], Header]:
            if isinstance(task, Piece):
                return partial(parts.run, task.task, folder, [by_location[at] for at in task.locations])
            return partial(parts.run, task, folder, files)

        by_location, alike = {file.location: file for file in files}, Counter[str]()
        with self.naming_originals():
            named = {name_of(number, task): task for number, task in enumerate(tasks())}
            found = self._finished(dict(zip(named, storage.in_threads(self._header, named), strict=True)))
            lacking = {name: storage.join(self.cache, name) for name in named if name not in found}
            calls = [call_of(named[name], folder) for name, folder in lacking.items()]
            parallel = len(calls) > 1 and size * len(calls) >= PARALLEL_FROM_BYTES * len(named)
            results = self._mapper(calls) if parallel else (call() for call in calls)
            for header, name in zip(_shown("indexing", results, len(calls), len(found)), lacking, strict=True):
                found[name] = lacking[name], header
        self._note_written({folder: found[name][1].hashes for name, folder in lacking.items()})
        headers = [found[name][1] for name in named]
        index = Index.of(key, [found[name][0] for name in named], headers)
        problems = number_lines([text for header in headers for text in header.problems])
        notes = {"parts": {name: found[name][1]._replace(problems=[]) for name in named}, "problems": problems}
        held = index.columns if len(index) <= HELD_EXAMPLES else {}
        with storage.open_output(storage.join(self.cache, key, "index.npz")) as file:
            np.savez(file, allow_pickle=False, notes=np.frombuffer(json.dumps(notes).encode(), np.uint8), **held)
        return index.with_rows(held) if held else index, problems

    def _header(self, name: str) -> Header | None:
        for cache in filter(None, (self._earlier, self.cache)):
            with suppress(*_DAMAGE):
                if storage.exists(location := storage.join(cache, name, parts.HEADER)):
                    return Header(*storage.read_json(location))
        return None

    def _finished(self, headers: dict[str, Header | None]) -> dict[str, tuple[str, Header]]:
        """The folder and header of those parts whose files are as their tasks wrote them."""
        found: dict[str, tuple[str, Header]] = {}
        for cache in filter(None, (self._earlier, self.cache)):
            sought = {name: header for name, header in headers.items() if header and name not in found}
            files = {name: parts.files_in(storage.join(cache, name)) for name in sought}
            hashes = iter(self.content_hashes([file for each in files.values() for file in each]))
            for name, header in sought.items():
                if {file.name: next(hashes) for file in files[name]} == header.hashes:
                    found[name] = storage.join(cache, name), header
        return found

    def _load(self, key: str) -> tuple[Index, list[str]] | None:
        """With the bad records. None if the index, or anything that its tasks wrote, is missing or damaged."""
        for cache in filter(None, (self._earlier, self.cache)):
            with suppress(*_DAMAGE):
                if not storage.exists(location := storage.join(cache, key, "index.npz")):
                    continue
                held = dict(np.load(io.BytesIO(storage.read_bytes(location))))
                notes = json.loads(held.pop("notes").tobytes())
                found = self._finished({name: Header(*fields) for name, fields in notes["parts"].items()})
                folders, headers = ([found[name][at] for name in notes["parts"]] for at in (0, 1))
                index = Index.of(key, folders, headers)  # type: ignore[arg-type]
                return index.with_rows(held) if held else index, notes["problems"]
        return None
