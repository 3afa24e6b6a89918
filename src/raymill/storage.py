"""Files by location: an absolute path, or a URI that one of pyarrow's file systems serves."""

import atexit
import io
import json
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from raymill.errors import InputError, blame
from raymill.listings import FOLDER, MISSING, Entry, Listings
from raymill.listings import FileInfo as FileInfo

type Location = str | os.PathLike[str]

REMOTE_THREADS = 32
_COPY_BYTES = 16 << 20
_SMALL_BYTES = 256 << 10  # such a file is fetched whole
_OPEN_FILES = 4096
_URI = re.compile(r"([a-z][a-z0-9+.-]+://[^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_RETRY_WAITS = (0.2, 1.0, 4.0, 15.0)
# pyarrow raises a plain OSError for these too, and no retry would change them.
_REFUSED = re.compile(r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|HTTP status 403")
_ABSENT = re.compile(r"NO_SUCH_KEY|InvalidRange|HTTP status 416")
_listings = ContextVar[list[Listings] | None]("listings", default=None)  # in a list, so that threads share a reset


def is_remote(location: str) -> bool:
    return _URI.match(location) is not None


def resolve(location: Location) -> str:
    """The form of a typed path that means the same in every process."""
    text = os.fspath(location).removeprefix("file://")
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{text!a}: the name is not UTF-8 text; rename it")
    if uri := _URI.match(text):
        if "@" in uri[1] and ":" in uri[1].partition("://")[2].partition("@")[0]:
            raise InputError("a URI must not hold a password, as the run stores it; use environment variables")
        if re.search(r"\?\w+=", text):
            raise InputError("a URI cannot have options; use environment variables, such as AWS_ENDPOINT_URL")
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text))


def join(location: str, *names: str) -> str:
    return "/".join([location.rstrip("/"), *names])


def parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def name(location: str) -> str:
    return location.rpartition("/")[2]


@cache
def _remote_root(root: str) -> tuple[fs.FileSystem, str]:
    with blame(root, OSError, pa.ArrowException):
        # With this option a small file is one request, and not the three of an upload in parts.
        return fs.FileSystem.from_uri(root + "?allow_delayed_open=true" * root.startswith("s3://"))


def _locate(location: str) -> tuple[fs.FileSystem, str]:
    if uri := _URI.match(location):
        system, root = _remote_root(uri[1])
        return system, root.rstrip("/") + uri[2]
    return fs.LocalFileSystem(), location


def _retried[T](location: str, action: Callable[[], T]) -> T:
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
    """As `map`, with the waits for a store side by side."""
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        context = copy_context()
        yield from pool.map(lambda each: context.copy().run(function, each), arguments)


@contextmanager
def listing_once(*folders: str) -> Iterator[None]:
    """Inside, each remote folder is listed once, and what was read is not fetched again. These are listed first.

    Changes by other processes go unseen until `forget_listings`.
    """
    token = _listings.set(_listings.get() or [Listings()])
    try:
        for folder in filter(is_remote, folders):
            _entries(folder, recursive=True)
        yield
    finally:
        _listings.reset(token)


def forget_listings() -> None:
    if held := _listings.get():
        held[0] = Listings()


def end_listing() -> None:
    """Ends `listing_once` early, once a run has started."""
    (_listings.get() or []).clear()


def _known(location: str) -> Listings | None:
    return held[0] if (held := _listings.get()) and is_remote(location) else None


def _entry(info: fs.FileInfo) -> Entry:
    kinds = {fs.FileType.NotFound: MISSING, fs.FileType.Directory: FOLDER}
    return kinds.get(info.type) or Entry("file" if info.is_file else "special", info.size or 0, info.mtime_ns or 0)


def _info(location: str) -> Entry:
    if (known := _known(location)) and (entry := known.entry(location)):
        return entry
    system, path = _locate(location)
    entry = _entry(_retried(location, lambda: system.get_file_info(path)))
    if known:
        known.asked[location] = entry
    return entry


def exists(location: str) -> bool:
    return _info(location) != MISSING


def is_folder(location: str) -> bool:
    return _info(location) == FOLDER


def is_file(location: str) -> bool:
    return _info(location) not in (MISSING, FOLDER)


def stat(location: str) -> FileInfo:
    if (info := _info(location)).kind != "file":
        raise InputError(f"{location}: no such file")
    return FileInfo(location, info.size, info.modified_ns)


def _entries(folder: str, recursive: bool) -> list[tuple[str, Entry]]:
    if (known := _known(folder)) and known.covers(folder):
        return sorted(known.entries(folder, recursive))
    system, path = _locate(folder)
    selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
    infos = _retried(folder, lambda: system.get_file_info(selector))
    try:
        entries = sorted((info.path[len(path) :].lstrip("/"), _entry(info)) for info in infos)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{error.object.decode(errors='backslashreplace')}: the name is not UTF-8; rename it"
        ) from None
    if known and recursive:
        known.add(folder, entries)
    return entries


def list_names(folder: str) -> list[str]:
    return [relative for relative, _ in _entries(folder, recursive=False)]


def list_files(folder: str, recursive: bool = True) -> list[FileInfo]:
    """Sorted by name. A broken link is listed, so that reading it fails instead of its data going unnoticed."""
    return [
        FileInfo(join(folder, relative), info.size, info.modified_ns)
        for relative, info in _entries(folder, recursive)
        if info != FOLDER
    ]


def _open(location: str) -> pa.NativeFile:
    system, path = _locate(location)
    with blame(f"{location}: cannot be read", OSError):
        return _retried(location, lambda: system.open_input_file(path))


class _Remote(io.RawIOBase):
    """It retries, and within `listing_once` makes no request for what is known."""

    def __init__(self, location: str) -> None:
        self._location, self._at, self._known = location, 0, _known(location)
        entry = self._known and self._known.entry(location)
        self._size = entry.size if entry and entry.kind == "file" else self._file.size()

    @cached_property
    def _file(self) -> pa.NativeFile:
        return _open(self._location)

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
        start, count = (0, self._size) if self._known and self._size <= _SMALL_BYTES else (offset, size)
        content = _retried(self._location, lambda: self._file.read_at(count, start))
        if self._known:
            self._known.keep(self._location, start, content)
        return bytes(content[offset - start : offset - start + size])


def open_input(location: str) -> pa.NativeFile:
    """A seekable, unbuffered binary file."""
    return pa.PythonFile(_Remote(location), "r") if is_remote(location) else _open(location)


def _read_large(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - offset)))


def read_ranges(location: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes at each (offset, size). A range past the end comes back short."""
    if is_remote(location):
        remote, runs, owners = _Remote(location), list[list[int]](), []
        for at, size in ranges:  # those that follow one another are one request
            if not (runs and 0 <= at - runs[-1][1] <= _SMALL_BYTES and at + size - runs[-1][0] <= _COPY_BYTES):
                runs.append([at, at])
            runs[-1][1] = at + size
            owners.append((len(runs) - 1, at - runs[-1][0], size))
        with blame(f"{location}: cannot be read", OSError):
            found = list((in_threads if runs[1:] else map)(lambda run: remote.read_at(run[1] - run[0], run[0]), runs))
        return [found[run][start : start + size] for run, start, size in owners]
    with blame(f"{location}: cannot be read", OSError), open(location, "rb") as file:
        number = file.fileno()
        # `pread` is several times as quick, but allocates all that it is asked for, and gives 2 GiB at most.
        return [
            os.pread(number, size, at) if size <= _COPY_BYTES else _read_large(file, at, size) for at, size in ranges
        ]


# Opening a remote file takes a request, which threads that come together should not each make.
_kept_open = lru_cache(_OPEN_FILES)(lambda location: (threading.Lock(), cache(partial(_open, location))))


def read_exactly(location: str, offset: int, size: int) -> bytes:
    """A range that the file had when it was indexed. A remote file stays open, so that each is one request."""
    if is_remote(location):
        lock, opened = _kept_open(location)
        with lock:
            file = opened()
        if offset + size <= file.size():
            with blame(f"{location}: cannot be read", OSError):
                return bytes(_retried(location, lambda: file.read_at(size, offset)))
        opened.cache_clear()  # it may have been written again since
    if len(content := read_ranges(location, [(offset, size)])[0]) < size:
        raise InputError(f"{location}: is shorter than when it was indexed")
    return content


def assume(location: str, content: bytes) -> None:
    """Within `listing_once`, the file is not fetched: it is known to hold this."""
    if known := _known(location):
        known.keep(location, 0, content)


def read_bytes(location: str) -> bytes:
    return read_ranges(location, [(0, 1 << 62)])[0]


def read_json(location: str) -> Any:
    content = read_bytes(location)
    with blame(f"{location}: not valid JSON", ValueError, RecursionError):
        return json.loads(content)


def move_file(file: Path, location: str) -> None:
    """Replaces `location` in one step with a local file, which for a local target lies on the same disk."""
    system, path = _locate(location)

    def upload() -> None:
        # Only closing the stream says whether the store has the file. `pyarrow.fs.copy_files` ignores that answer.
        with open(file, "rb") as source, system.open_output_stream(path, compression=None) as target:
            shutil.copyfileobj(source, target, _COPY_BYTES)

    if is_remote(location):
        _retried(location, upload)
        if known := _known(location):
            known.written(location, size := file.stat().st_size)
            known.keep(location, 0, file.read_bytes() if size <= _COPY_BYTES else b"")
        return
    with open(file, "rb") as written:
        os.fsync(written.fileno())
    os.makedirs(parent(location), exist_ok=True)
    os.replace(file, location)


@contextmanager
def open_output(location: str) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all."""
    # pyarrow completes an upload even when it is abandoned, so nothing is sent until all is written.
    folder = tempfile.gettempdir() if is_remote(location) else parent(location)
    os.makedirs(folder, exist_ok=True)
    unfinished = Path(folder, f".{uuid.uuid4().hex}.partial")
    try:
        with open(unfinished, "wb") as file:
            yield file
        move_file(unfinished, location)
    finally:
        unfinished.unlink(missing_ok=True)


def remove_partial_files(folder: str) -> None:
    """Those that `open_output` was writing in a local folder when its process was killed."""
    for file in Path(folder).glob(f".{'?' * 32}.partial"):
        file.unlink(missing_ok=True)


def write_bytes(location: str, content: bytes) -> None:
    with open_output(location) as file:
        file.write(content)


def write_json(location: str, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def delete(location: str) -> None:
    system, path = _locate(location)
    if _known(location) and not exists(location):
        return
    with suppress(FileNotFoundError):
        _retried(location, lambda: (system.delete_dir if is_folder(location) else system.delete_file)(path))
    if is_remote(location):
        forget_listings()


def copy_file(source: str, target: str) -> None:
    with open_input(source) as reader, open_output(target) as writer:
        shutil.copyfileobj(reader, writer, _COPY_BYTES)


def copy_folder(source: str, target: str, files: Sequence[FileInfo] | None = None) -> None:
    locations = [file.location for file in (list_files(source) if files is None else files)]
    list(in_threads(lambda location: copy_file(location, target + location[len(source) :]), locations))


def local_folder(location: str) -> Path:
    """The folder itself, or a copy that lasts as long as this process, for libraries that need a path."""
    with listing_once():
        return _downloaded(location, tuple(list_files(location))) if is_remote(location) else Path(location)


def local_file(location: str) -> Path:
    """As `local_folder`, for one file."""
    return _downloaded(parent(location), (stat(location),)) / name(location) if is_remote(location) else Path(location)


@cache
def _downloaded(folder: str, files: tuple[FileInfo, ...]) -> Path:
    copy = tempfile.mkdtemp(prefix="raymill-")
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    copy_folder(folder, copy, files)
    return Path(copy)
