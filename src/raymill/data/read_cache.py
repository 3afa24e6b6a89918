"""Byte ranges of remote files on this node's disk. All its workers and trials share them, and each is fetched once."""

import fcntl
import mmap
import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from raymill import storage
from raymill.data.fingerprints import digest
from raymill.errors import InputError, blame

VARIABLE = "RAYMILL_READ_CACHE_GB"
_DEFAULT_GB = 8
# A process makes room whenever it has added this share of the limit, and leaves room for a few others to do so too.
_ADDED, _KEPT = 1 / 64, 7 / 8

# Nothing is flushed to the disk, so what was written before a crash of the machine must not be found again.
_BOOT = psutil.boot_time() // 8

type Range = tuple[str, int, int]  # a location, an offset and a size

used = False  # by this process
_added = float("inf")
_trimming = threading.Lock()


def limit() -> int:
    """The most bytes that the cache may hold."""
    with blame(f"{VARIABLE} should be a number", ValueError, OverflowError):
        return int(float(os.environ.get(VARIABLE) or _DEFAULT_GB) * 2**30)


@cache
def _folder(temporary: str) -> Path:
    (folder := Path(temporary, f"raymill-reads-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
    return folder


def folder() -> Path:
    return _folder(tempfile.gettempdir())


def trim(size: int) -> None:
    """Deletes the ranges that have gone unused for longest, down to this many bytes."""
    files = []
    for entry in os.scandir(folder()):
        with suppress(FileNotFoundError):
            files.append(((info := entry.stat()).st_mtime_ns, info.st_size, entry.path))
    for _, count, path in sorted(files, reverse=True):
        if (size := size - count) < 0:
            Path(path).unlink(missing_ok=True)


def _fetch(file: str, wanted: Range) -> None:
    global _added
    with open(lock := f"{file}.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # `filelock` would poll
        if not os.path.exists(file):
            content = storage.read_exactly(*wanted)
            with _trimming:
                if (_added := _added + len(content)) > _ADDED * limit():
                    _added = 0
                    trim(int(_KEPT * limit()))
            with suppress(OSError):  # on a full disk, reads go to the store
                Path(unfinished := f"{file}.partial").write_bytes(content)
                os.replace(unfinished, file)
        Path(lock).unlink(missing_ok=True)


def fetch(version: str, ranges: Sequence[Range]) -> list[str]:
    """The file of each range. `version` stands for the content of the remote files."""
    global used
    used, place, missing = True, folder(), []
    files = [f"{place}/{digest((_BOOT, version, *wanted))}" for wanted in ranges]
    for file, wanted in zip(files, ranges, strict=True):
        try:
            os.utime(file)
        except FileNotFoundError:
            missing.append((file, wanted))
    if missing:
        list(storage.in_threads(lambda each: _fetch(*each), missing))
    return files


def read(file: str, extent: Range, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Each (offset, size) of the remote file, from what `fetch` gave for an extent that holds them."""
    try:
        with open(file, "rb", 0) as copy, mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return [content[offset - extent[1] : offset - extent[1] + size] for offset, size in ranges]
    except (OSError, ValueError):  # another process may just have made room
        return storage.read_ranges(extent[0], ranges)
