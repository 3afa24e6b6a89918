"""A byte range in some file for each example, read in the way that suits where the file lies."""

import zlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from raymill import storage
from raymill.data import read_cache
from raymill.errors import InputError
from raymill.stores import REQUEST_BYTES, extents_of

_EXTENTS_AT_ONCE = 64

nodes = ContextVar("nodes", default=1)
"""How many machines share out the examples that are being read."""


def _grouped(values: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of each distinct value, in the order of the values."""
    order = np.argsort(values, kind="stable")
    bounds = [0, *(np.flatnonzero(np.diff(values[order])) + 1).tolist(), len(values)]
    return (order[start:stop] for start, stop in pairwise(bounds) if stop)


@dataclass(frozen=True)
class Spans:
    locations: Sequence[str]
    file: np.ndarray  # into `locations`
    offset: np.ndarray
    size: np.ndarray
    crc: np.ndarray | None = None  # zlib's, of each range; with it, a file that changes during a run is noticed
    version: str = ""  # `Index.key`; with it, remote ranges are fetched in extents, which the node keeps
    extents: tuple[np.ndarray, np.ndarray] | None = None  # as `extents_of` gives them, if not those of these ranges

    def _is_remote(self, files: np.ndarray) -> bool:
        return any(storage.is_remote(self.locations[file]) for file in np.unique(files).tolist())

    @cached_property
    def _kept(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The extents to keep in the node's cache. None if they do not all fit, as each would be dropped too early."""
        if not (self.version and self._is_remote(self.file)):
            return None
        gap = min(REQUEST_BYTES, 32 * self.size.mean())
        found = self.extents or extents_of(self.file, self.offset, self.size, gap)
        return found if found[0][:, 2].sum() <= read_cache.limit() // 2 else None

    def _by_extents(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        # Most of an extent is for other nodes, so beyond some size it is cheaper to ask for each example.
        return self._kept if len(ids) and (nodes.get() - 1) * self.size[ids].mean() < REQUEST_BYTES else None

    def _ranges(self, extents: np.ndarray) -> list[read_cache.Range]:
        return [(self.locations[file], offset, size) for file, offset, size in extents.tolist()]

    def subset(self, ids: np.ndarray) -> "Spans":
        crc, kept = None if self.crc is None else self.crc[ids], self._kept
        ranges = self.file[ids], self.offset[ids], self.size[ids]
        return Spans(self.locations, *ranges, crc, self.version, kept and (kept[0], kept[1][ids]))

    def fetch(self, ids: np.ndarray) -> None:
        """Brings what `read` will need into the node's cache."""
        if kept := self._by_extents(ids):
            read_cache.fetch(self.version, self._ranges(kept[0][np.unique(kept[1][ids])]))

    def read(self, ids: np.ndarray) -> list[bytes]:
        contents = [b""] * len(ids)
        for slots, found in self._read(ids):
            for slot, content in zip(slots.tolist(), found, strict=True):
                contents[slot] = content
        for number in ids[np.fromiter(map(len, contents), np.int64, len(ids)) < self.size[ids]][:1]:
            raise InputError(f"{self.locations[self.file[number]]}: is shorter than when it was indexed")
        if self.crc is not None:
            for number in ids[np.fromiter(map(zlib.crc32, contents), np.int64, len(ids)) != self.crc[ids]][:1]:
                where = f"{self.locations[self.file[number]]}: the example at byte {self.offset[number]:,}"
                raise InputError(f"{where} has changed since it was indexed")
        return contents

    def _read(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, list[bytes]]]:
        """Yields some positions in `ids` at a time, with their contents."""
        file, offset, size = self.file[ids], self.offset[ids], self.size[ids]

        def ranges(slots: np.ndarray, start: int = 0) -> list[tuple[int, int]]:
            return list(zip((offset[slots] - start).tolist(), size[slots].tolist(), strict=True))

        if kept := self._by_extents(ids):
            groups = list(_grouped(owner := kept[1][ids]))
            for at in range(0, len(groups), _EXTENTS_AT_ONCE):
                some = groups[at : at + _EXTENTS_AT_ONCE]
                wanted = self._ranges(kept[0][[owner[slots[0]] for slots in some]])
                for slots, copy, extent in zip(some, read_cache.fetch(self.version, wanted), wanted, strict=True):
                    yield slots, read_cache.read(copy, extent, ranges(slots))
        elif self._is_remote(file):
            extents, owner = extents_of(file, offset, size, size.mean() / 8)
            fetched = storage.in_threads(lambda extent: storage.read_exactly(*extent), self._ranges(extents))
            for slots, start, content in zip(_grouped(owner), extents[:, 1], fetched, strict=True):
                yield slots, [content[at : at + count] for at, count in ranges(slots, start)]
        else:
            for slots in _grouped(file):
                yield slots, storage.read_ranges(self.locations[file[slots[0]]], ranges(slots))
