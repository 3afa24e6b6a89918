"""Requests to pyarrow's file systems, for `storage`. Those to an object store are retried, joined and threaded."""

import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, cached_property, lru_cache, partial

import numpy as np
import pyarrow as pa
from pyarrow import fs

from raymill import listings
from raymill.errors import blame

URI = re.compile(r"([a-z][a-z0-9+.-]+://[^/]*)(.*)", re.IGNORECASE | re.DOTALL)
# One request to an object store costs about as much as this many unwanted bytes.
REQUEST_BYTES = 256 << 10
_EXTENT_BYTES = 8 << 20
REMOTE_THREADS = 32
_OPEN_FILES = 4096
_RETRY_WAITS = (0.2, 1.0, 4.0, 15.0)
# pyarrow raises a plain OSError for these too, and no retry would change them.
_REFUSED = re.compile(r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|HTTP status 403")
_ABSENT = re.compile(r"NO_SUCH_KEY|InvalidRange|HTTP status 416")


def is_remote(location: str) -> bool:
    return URI.match(location) is not None


def listings_for(location: str) -> listings.Listings | None:
    """The store's answers so far, for a remote location within `storage.listing_once`."""
    return held[0] if (held := listings.current.get()) and is_remote(location) else None


@cache
def _remote_root(root: str) -> tuple[fs.FileSystem, str]:
    with blame(root, OSError, pa.ArrowException):
        # With this option a small file is one request, and not the three of an upload in parts.
        return fs.FileSystem.from_uri(root + "?allow_delayed_open=true" * root.startswith("s3://"))


def locate(location: str) -> tuple[fs.FileSystem, str]:
    if uri := URI.match(location):
        system, root = _remote_root(uri[1])
        return system, root.rstrip("/") + uri[2]
    return fs.LocalFileSystem(), location


def retried[T](location: str, action: Callable[[], T]) -> T:
    """Remote stores fail now and then for no lasting reason."""
    waits = list(_RETRY_WAITS if is_remote(location) else ())
    while True:
        try:
            return action()
        except OSError as error:
            if _REFUSED.search(str(error)):
                raise PermissionError(f"{location}: {error}") from error
            if not waits or isinstance(error, FileNotFoundError | PermissionError) or _ABSENT.search(str(error)):
                raise
            time.sleep(waits.pop(0))


def in_threads[A, T](function: Callable[[A], T], arguments: Iterable[A]) -> Iterator[T]:
    """Like `map`, in threads, so that requests to a store wait at the same time."""
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        context = copy_context()
        yield from pool.map(lambda each: context.copy().run(function, each), arguments)


def open_file(location: str) -> pa.NativeFile:
    system, path = locate(location)
    with blame(f"{location}: cannot be read", OSError):
        return retried(location, lambda: system.open_input_file(path))


class RemoteFile(io.RawIOBase):
    """A file whose reads are retried. Within `storage.listing_once`, a small one is fetched whole, and none twice."""

    def __init__(self, location: str) -> None:
        self._location, self._at, self._known = location, 0, listings_for(location)
        entry = self._known and self._known.entry(location)
        self._size = entry.size if entry and entry.kind == "file" else self._file.size()

    @cached_property
    def _file(self) -> pa.NativeFile:
        return open_file(self._location)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        content = self.read_at(self._size if size < 0 else size, self._at)
        self._at += len(content)
        return content

    def read_at(self, size: int, offset: int) -> bytes:
        if (size := min(size, self._size - offset)) <= 0:
            return b""
        if self._known and (content := self._known.read(self._location, offset, size)):
            return content
        start, count = (0, self._size) if self._known and self._size <= REQUEST_BYTES else (offset, size)
        content = retried(self._location, lambda: self._file.read_at(count, start))
        if self._known:
            self._known.keep(self._location, start, content)
        return bytes(content[offset - start : offset - start + size])


def extents_of(file: np.ndarray, offset: np.ndarray, size: np.ndarray, gap: float) -> tuple[np.ndarray, np.ndarray]:
    """Joins byte ranges that are at most `gap` apart into extents, each of which is fetched by one request.

    Returns the file, offset and size of each extent, and the number of each range's extent.
    """
    order = np.lexsort((offset, file))
    file, start = file[order], offset[order].astype(np.int64)
    stop = start + size[order]
    begins = np.append(True, (file[1:] != file[:-1]) | (start[1:] > stop[:-1] + gap))
    piece = (start - start[begins][np.cumsum(begins) - 1]) // _EXTENT_BYTES
    begins[1:] |= piece[1:] != piece[:-1]
    owner, firsts = np.empty(len(order), np.int32), np.flatnonzero(begins)
    owner[order] = np.cumsum(begins) - 1
    return np.stack([file[firsts], start[firsts], np.maximum.reduceat(stop, firsts) - start[firsts]], 1), owner


def read_ranges(location: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    file = RemoteFile(location)
    with blame(f"{location}: cannot be read", OSError):
        if len(ranges) < 2:
            return [file.read_at(size, offset) for offset, size in ranges]
        offsets, sizes = np.array(ranges, np.int64).T
        extents, owners = extents_of(np.zeros_like(offsets), offsets, sizes, REQUEST_BYTES)
        found = list(in_threads(lambda extent: file.read_at(extent[2], extent[1]), extents.tolist()))
    starts = offsets - extents[owners, 1]
    return [found[owner][start : start + size] for owner, start, size in zip(owners, starts, sizes, strict=True)]


# Opening a remote file takes a request, which threads that come together should not each make.
_kept_open = lru_cache(_OPEN_FILES)(lambda location: (threading.Lock(), cache(partial(open_file, location))))


def read_kept_open(location: str, offset: int, size: int) -> bytes | None:
    """A range in one request, from a file that stays open. None if the file was shorter when it was opened."""
    lock, opened = _kept_open(location)
    with lock:
        file = opened()
    if offset + size > file.size():
        opened.cache_clear()  # it may have been written again since
        return None
    with blame(f"{location}: cannot be read", OSError):
        return bytes(retried(location, lambda: file.read_at(size, offset)))
