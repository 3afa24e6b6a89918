"""One parallel, cached pass over the files that records where each example is and how long it is."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raymill import storage
from raymill.data import files as data_files
from raymill.data import fingerprints
from raymill.data.cache import CACHE_VERSION, Cache, Tasks
from raymill.data.files import DataFile
from raymill.data.fingerprints import Mapper, digest
from raymill.data.parts import Index as Index
from raymill.data.parts import Part as Part
from raymill.errors import BadRecords, InputError, blame

# Of the rules by which files become examples. A run keeps the version with which it began, and so its data order.
VERSION = 4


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
        self._cache = Cache(cache, earlier, mapper)
        self.skipped: list[str] = []
        self.notices: list[str] = []
        self.listed: list[DataFile] = []  # all files at the locations that were named, of any kind
        self.found: dict[str, list[DataFile]] = {}  # by config key
        self.split: tuple[list[DataFile], list[DataFile]] | None = None  # the training and the validation files
        self.places: dict[str, list[str]] = {}  # where each file went in the end
        self.scanned: dict[tuple[DataFile, ...], str] = {}  # with their fingerprints
        self.originals: dict[str, str] = {}  # the archives, by where in the cache they were unpacked
        self._indexes: dict[str, Index] = {}  # by their keys
        self._scans: list[str] = []
        self._skip_bad = skip_bad

    @property
    def fingerprint(self) -> str:
        """A hash of every file that was scanned or, for a recipe that scans nothing, found."""
        stored = self._fingerprint if self.version > 1 else fingerprints.sampled_fingerprint
        scanned = list(self.scanned.values() if self.version > 1 else map(stored, self.scanned))
        return digest(scanned or stored([file for files in self.found.values() for file in files]))

    def find(self, key: str, location: str, suffixes: tuple[str, ...]) -> list[DataFile]:
        """The files of these kinds at the location that config key `key` names. There is at least one."""
        if data_files.on_hub(location):  # other nodes may not see this machine's download
            self._cache.mapper = map_in_processes
        with blame(key, PermissionError), storage.listing_once(data_files.downloaded(location)):
            listed = data_files.list_files(location, whole_runs_hidden=self.version == 1)
            listed = [file for file in listed if not file.location.startswith(storage.join(self.cache, ""))]
            if not (files := data_files.with_suffix(listed, suffixes)):
                raise data_files.nothing_at(location, suffixes)
        self.listed += listed
        self.found.setdefault(key, []).extend(files)
        return files

    def content_hashes(self, files: Sequence[DataFile]) -> list[str]:
        return self._cache.content_hashes(files)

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
        """Like `scan`, without making the files part of the run's fingerprint."""
        locations = [file.location for file in files]  # the messages about bad records hold them
        content = self.scanned.get(tuple(files)) or self._fingerprint(files)
        key = digest((CACHE_VERSION, content, locations, settings, details))
        if key not in self._indexes:
            with self.naming_originals():
                self._indexes[key], problems = self._cache.index(
                    key, settings, tasks, files, sum(f.size for f in files)
                )
            self.reject(problems)
        return self._indexes[key]

    def derive(self, settings: object, tasks: Tasks, size: int = 0) -> Index:
        """A cached pass over `size` bytes of what the files that were scanned so far hold."""
        key = digest((CACHE_VERSION, self._scans, settings))
        return self._cache.index(key, settings, tasks, (), size)[0]

    def remembered(self, settings: object, compute: Callable[[], Any]) -> Any:
        """JSON values that follow from the scans so far, and would take many reads to compute again."""
        return self.derive(settings, lambda: [lambda _: Part({}, notes=compute())]).notes[0]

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
            return self._cache.folder_of({path.relative_to(staging).as_posix(): path.read_bytes() for path in paths})
