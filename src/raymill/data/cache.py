"""`data.cache`: the parts of indexes, and the hashes of files. Whatever is missing or damaged is made again."""

import hashlib
import io
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from zipfile import BadZipFile

import numpy as np

from raymill import storage
from raymill.console import Meter, time_left
from raymill.data import fingerprints, parts
from raymill.data.files import DataFile
from raymill.data.fingerprints import Mapper, digest
from raymill.data.parts import Header, Index, Piece, Task
from raymill.errors import InputError
from raymill.formats.tables import number_lines

# Raise it when the meaning of a cached column changes: older entries are then built again.
CACHE_VERSION = 3
# Below this much data, starting processes costs more than they save.
PARALLEL_FROM_BYTES = 32 << 20
# An index of up to this many examples is one file, and is held in memory.
HELD_EXAMPLES = 1 << 17
_QUIET_SECONDS, _SAVING_SECONDS = 2, 10
_DAMAGE = (InputError, BadZipFile, ValueError, EOFError, TypeError, KeyError)

type Tasks = Callable[[], Iterable[Task | Piece]]


def _shown[T](unit: str, results: Iterable[T], count: int, before: int = 0) -> Iterator[T]:
    """Passes the results on, and shows progress if they take a while."""
    began = time.monotonic()
    with closing(Meter(unit)) as meter:
        for done, result in enumerate(results, 1):
            if (seconds := time.monotonic() - began) > _QUIET_SECONDS and count > 1:
                meter.show(before + done, before + count, time_left(count - done, done / seconds))
            yield result


class Cache:
    def __init__(self, location: str, earlier: str | None, mapper: Mapper) -> None:
        self.location, self.mapper = location, mapper
        self._places = [earlier, location] if earlier else [location]  # only the last is written to
        self._hashes: dict[str, str] = {}  # by location
        self._unsaved: dict[str, str] = {}  # hashes by stamp

    def _folders(self, key: object) -> list[str]:
        return [storage.join(cache, digest(key)) for cache in self._places]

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
        """The hash of each file. Hashes are saved in the cache, so that a file is hashed once."""
        saved, hashes, due = self._saved_hashes, [], time.monotonic() + _SAVING_SECONDS
        each = _shown("reading files", fingerprints.each_hash(files, self.mapper), len(files))
        for content, file in zip(each, files, strict=True):
            hashes.append(content)
            self._hashes[file.location] = content
            if (stamp := fingerprints.stamp(file)) in fingerprints.known and stamp not in saved:
                self._unsaved[stamp] = content
            if time.monotonic() > due:
                self._save_hashes()
                due = time.monotonic() + _SAVING_SECONDS
        self._save_hashes()
        return hashes

    def folder_of(self, contents: dict[str, bytes]) -> str:
        """A folder in the cache that holds these files. It is written if there is none."""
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
        """Remembers the hashes of files that were just written, by folder and name, so that none is read back."""
        storage.forget_listings()
        with storage.listing_once(self.location):
            files = [(file, hashes[folder].get(file.name)) for folder in hashes for file in parts.files_in(folder)]
        fingerprints.known.update({fingerprints.stamp(file): content for file, content in files if content})
        self.content_hashes([file for file, content in files if content])

    def index(
        self, key: str, settings: object, tasks: Tasks, files: Sequence[DataFile], size: int
    ) -> tuple[Index, list[str]]:
        """The index, and a message for each bad record. Only the tasks whose part is not cached are run.

        All tasks together read `size` bytes, which decides whether they run in parallel.
        """
        return self._load(key) or self._build(key, settings, tasks, files, size)

    def _build(
        self, key: str, settings: object, tasks: Tasks, files: Sequence[DataFile], size: int
    ) -> tuple[Index, list[str]]:
        def name_of(number: int, task: Task | Piece) -> str:
            if not isinstance(task, Piece):
                return digest((key, number, stamps))  # any file may change unseen before the last task ends
            name = digest((CACHE_VERSION, settings, task.detail, [(at, self._hashes[at]) for at in task.locations]))
            alike[name] += 1
            return digest((name, alike[name]))

        def call_of(task: Task | Piece, folder: str) -> Callable[[], Header]:
            if isinstance(task, Piece):
                return partial(parts.run, task.task, folder, [by_location[at] for at in task.locations])
            return partial(parts.run, task, folder, ())

        by_location, alike = {file.location: file for file in files}, Counter[str]()
        stamps = digest(list(map(fingerprints.stamp, files)))
        named = {name_of(number, task): task for number, task in enumerate(tasks())}
        found = self._finished(dict(zip(named, storage.in_threads(self._header, named), strict=True)))
        lacking = {name: storage.join(self.location, name) for name in named if name not in found}
        calls = [call_of(named[name], folder) for name, folder in lacking.items()]
        parallel = len(calls) > 1 and size * len(calls) >= PARALLEL_FROM_BYTES * len(named)
        results = self.mapper(calls) if parallel else (call() for call in calls)
        for header, name in zip(_shown("indexing", results, len(calls), len(found)), lacking, strict=True):
            found[name] = lacking[name], header
        if not all(isinstance(task, Piece) for task in named.values()):
            parts.refuse_changed(files)
        self._note_written({folder: found[name][1].hashes for name, folder in lacking.items()})
        index = Index.of(key, [found[name] for name in named])
        problems = number_lines([text for name in named for text in found[name][1].problems])
        notes = {"parts": {name: found[name][1]._replace(problems=[]) for name in named}, "problems": problems}
        held = index.columns if len(index) <= HELD_EXAMPLES else {}
        with storage.open_output(storage.join(self.location, key, "index.npz")) as file:
            np.savez(file, allow_pickle=False, notes=np.frombuffer(json.dumps(notes).encode(), np.uint8), **held)
        return index.with_rows(held) if held else index, problems

    def _header(self, name: str) -> Header | None:
        for cache in self._places:
            with suppress(*_DAMAGE):
                if storage.exists(location := storage.join(cache, name, parts.HEADER)):
                    return Header(*storage.read_json(location))
        return None

    def _finished(self, headers: dict[str, Header | None]) -> dict[str, tuple[str, Header]]:
        """The folder and header of those parts whose files are as their tasks wrote them."""
        found: dict[str, tuple[str, Header]] = {}
        for cache in self._places:
            sought = {name: header for name, header in headers.items() if header and name not in found}
            files = {name: parts.files_in(storage.join(cache, name)) for name in sought}
            hashes = iter(self.content_hashes([file for each in files.values() for file in each]))
            for name, header in sought.items():
                if {file.name: next(hashes) for file in files[name]} == header.hashes:
                    found[name] = storage.join(cache, name), header
        return found

    def _load(self, key: str) -> tuple[Index, list[str]] | None:
        """None if the index, or anything that its tasks wrote, is missing or damaged."""
        for cache in self._places:
            with suppress(*_DAMAGE):
                if not storage.exists(location := storage.join(cache, key, "index.npz")):
                    continue
                held = dict(np.load(io.BytesIO(storage.read_bytes(location))))
                notes = json.loads(held.pop("notes").tobytes())
                found = self._finished({name: Header(*fields) for name, fields in notes["parts"].items()})
                index = Index.of(key, [found[name] for name in notes["parts"]])
                return index.with_rows(held) if held else index, notes["problems"]
        return None
