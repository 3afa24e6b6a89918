"""What an object store has said of its files, so that starting a run asks each thing once."""

import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

_KEPT_READ_BYTES, _KEPT_BYTES = 16 << 20, 64 << 20


@dataclass(frozen=True)
class FileInfo:
    location: str
    size: int
    modified_ns: int


class Entry(NamedTuple):
    kind: str  # file, folder, missing, or special (such as a broken link)
    size: int = 0
    modified_ns: int = 0


FOLDER, MISSING = Entry("folder"), Entry("missing")


def _ancestors(location: str) -> Iterator[str]:
    while not (location := location.rpartition("/")[0]).endswith("/") and location:
        yield location


class Listings:
    def __init__(self) -> None:
        self._roots: set[str] = set()  # folders that were listed with all that is below them
        self._children: dict[str, dict[str, Entry]] = {}
        self.asked: dict[str, Entry] = {}  # single answers, outside those folders
        self._reads: dict[str, dict[tuple[int, int], bytes]] = {}
        self._room = _KEPT_BYTES

    def covers(self, folder: str) -> bool:
        return folder in self._roots or not self._roots.isdisjoint(_ancestors(folder))

    def add(self, root: str, entries: list[tuple[str, Entry]]) -> None:
        for relative, entry in entries:
            self._put(f"{root}/{relative}", entry)
        self._roots.add(root)

    def _put(self, location: str, entry: Entry) -> None:
        for folder in _ancestors(location):
            known = folder in self._children
            self._children.setdefault(folder, {})[location[len(folder) + 1 :]] = entry
            if known:
                return
            location, entry = folder, FOLDER

    def entry(self, location: str) -> Entry | None:
        """None if the store has to be asked."""
        folder, _, name = location.rpartition("/")
        if self.covers(folder):
            return self._children.get(folder, {}).get(name, MISSING)
        return FOLDER if self._children.get(location) else self.asked.get(location)

    def entries(self, folder: str, recursive: bool) -> Iterator[tuple[str, Entry]]:
        for name, entry in list(self._children.get(folder, {}).items()):
            yield name, entry
            if recursive and entry.kind == "folder":
                yield from ((f"{name}/{below}", each) for below, each in self.entries(f"{folder}/{name}", True))

    def written(self, location: str, size: int) -> None:
        self._reads.pop(location, None)
        self.asked[location] = entry = Entry("file", size, time.time_ns())
        self._put(location, entry)

    def read(self, location: str, offset: int, size: int) -> bytes | None:
        for (start, count), content in list(self._reads.get(location, {}).items()):
            if start <= offset and offset + size <= start + count:
                return content[offset - start : offset - start + size]
        return None

    def keep(self, location: str, offset: int, content: bytes) -> None:
        if len(content) <= min(_KEPT_READ_BYTES, self._room):
            self._room -= len(content)
            self._reads.setdefault(location, {})[offset, len(content)] = content


# Set by `storage.listing_once`. It is in a list, so that when one thread replaces it, all threads see that.
current = ContextVar[list[Listings] | None]("listings", default=None)
