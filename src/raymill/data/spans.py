"""A byte range in some file for each example."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raymill import storage
from raymill.errors import InputError

# One request to an object store costs about as much as this many unwanted bytes.
_REMOTE_GAP = 256 << 10
_MAX_READ = 32 << 20


def read_ranges(location: str, offsets: np.ndarray, sizes: np.ndarray) -> list[bytes]:
    """The bytes of each range, in the order asked for. Neighbours are fetched together."""
    gap = _REMOTE_GAP if storage.is_remote(location) else 0
    reads: list[list[int]] = []
    places = [(0, 0, 0)] * len(offsets)
    order = np.argsort(offsets, kind="stable")
    for slot, start, size in zip(order.tolist(), offsets[order].tolist(), sizes[order].tolist(), strict=True):
        if not reads or start > reads[-1][1] + gap or start + size - reads[-1][0] > _MAX_READ:
            reads.append([start, start])
        reads[-1][1] = max(reads[-1][1], start + size)
        places[slot] = len(reads) - 1, start - reads[-1][0], size
    contents = storage.read_ranges(location, [(start, stop - start) for start, stop in reads])
    if any(len(content) < stop - start for content, (start, stop) in zip(contents, reads, strict=True)):
        raise InputError(f"{location}: is shorter than when it was indexed")
    return [contents[read][start : start + size] for read, start, size in places]


@dataclass(frozen=True)
class Spans:
    locations: Sequence[str]
    file: np.ndarray  # into `locations`
    offset: np.ndarray
    size: np.ndarray
    crc: np.ndarray | None = None  # zlib's, of each range; with it, a file that changes during a run is noticed

    def read(self, ids: np.ndarray) -> list[bytes]:
        contents = [b""] * len(ids)
        files = self.file[ids]
        order = np.argsort(files, kind="stable")
        for slots in np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(ids) else ():
            chosen = ids[slots]
            found = read_ranges(self.locations[files[slots[0]]], self.offset[chosen], self.size[chosen])
            for slot, content in zip(slots.tolist(), found, strict=True):
                contents[slot] = content
        for number, content in zip(ids.tolist(), contents, strict=True):
            if self.crc is not None and zlib.crc32(content) != self.crc[number]:
                where = f"{self.locations[self.file[number]]}: the example at byte {self.offset[number]:,}"
                raise InputError(f"{where} has changed since it was indexed")
        return contents

    def subset(self, ids: np.ndarray) -> "Spans":
        crc = None if self.crc is None else self.crc[ids]
        return Spans(self.locations, self.file[ids], self.offset[ids], self.size[ids], crc)
