"""Files by location: an absolute path, or a URI that one of pyarrow's file systems serves."""

import atexit
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from raymill import listings, stores
from raymill.errors import InputError, blame
from raymill.listings import FOLDER, MISSING, Entry, Listings
from raymill.listings import FileInfo as FileInfo
from raymill.stores import REMOTE_THREADS as REMOTE_THREADS
from raymill.stores import in_threads as in_threads
from raymill.stores import is_remote as is_remote

type Location = str | os.PathLike[str]

_COPY_BYTES = 16 << 20


def resolve(location: Location) -> str:
    """The form of a typed path that means the same in every process."""
    text = os.fspath(location).removeprefix("file://")
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{text!a}: the name is not UTF-8 text; rename it")
    if uri := stores.URI.match(text):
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


@contextmanager
def listing_once(*folders: str) -> Iterator[None]:
    """Inside, each remote folder is listed once, and what was read is not fetched again. `folders` are listed at once.

    Changes by other processes go unseen until `forget_listings`.
    """
    token = listings.current.set(listings.current.get() or [Listings()])
    try:
        for folder in filter(is_remote, folders):
            _entries(folder, recursive=True)
        yield
    finally:
        listings.current.reset(token)


def forget_listings() -> None:
    if held := listings.current.get():
        held[0] = Listings()


def end_listing() -> None:
    """Ends `listing_once` early, once a run has started."""
    (listings.current.get() or []).clear()


def _entry(info: fs.FileInfo) -> Entry:
    kinds = {fs.FileType.NotFound: MISSING, fs.FileType.Directory: FOLDER}
    return kinds.get(info.type) or Entry("file" if info.is_file else "special", info.size or 0, info.mtime_ns or 0)


def _info(location: str) -> Entry:
    if (known := stores.listings_for(location)) and (entry := known.entry(location)):
        return entry
    system, path = stores.locate(location)
    entry = _entry(stores.retried(location, lambda: system.get_file_info(path)))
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
    if (known := stores.listings_for(folder)) and known.covers(folder):
        return sorted(known.entries(folder, recursive))
    system, path = stores.locate(folder)
    selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
    infos = stores.retried(folder, lambda: system.get_file_info(selector))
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


def open_input(location: str) -> pa.NativeFile:
    """A seekable, unbuffered binary file."""
    return pa.PythonFile(stores.RemoteFile(location), "r") if is_remote(location) else stores.open_file(location)


def _read_large(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - offset)))


def read_ranges(location: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes at each (offset, size). A range past the end comes back short."""
    if is_remote(location):
        return stores.read_ranges(location, ranges)
    with blame(f"{location}: cannot be read", OSError), open(location, "rb") as file:
        number = file.fileno()
        # `pread` is several times as quick, but allocates all that it is asked for, and gives 2 GiB at most.
        return [
            os.pread(number, size, at) if size <= _COPY_BYTES else _read_large(file, at, size) for at, size in ranges
        ]


def read_exactly(location: str, offset: int, size: int) -> bytes:
    """A range that the file had when it was indexed. A remote file stays open, so that each is one request."""
    if is_remote(location) and (found := stores.read_kept_open(location, offset, size)) is not None:
        return found
    if len(content := read_ranges(location, [(offset, size)])[0]) < size:
        raise InputError(f"{location}: is shorter than when it was indexed")
    return content


def assume(location: str, content: bytes) -> None:
    """Says what a remote file holds, so that within `listing_once` it is not fetched."""
    if known := stores.listings_for(location):
        known.keep(location, 0, content)


def read_bytes(location: str) -> bytes:
    return read_ranges(location, [(0, 1 << 62)])[0]


def read_json(location: str) -> Any:
    content = read_bytes(location)
    with blame(f"{location}: not valid JSON", ValueError, RecursionError):
        return json.loads(content)


def move_file(file: Path, location: str) -> None:
    """Replaces `location` in one step with a local file, which for a local target lies on the same disk."""
    system, path = stores.locate(location)

    def upload() -> None:
        # Only closing the stream says whether the store has the file. `pyarrow.fs.copy_files` ignores that answer.
        with open(file, "rb") as source, system.open_output_stream(path, compression=None) as target:
            shutil.copyfileobj(source, target, _COPY_BYTES)

    if is_remote(location):
        stores.retried(location, upload)
        if known := stores.listings_for(location):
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
    """Deletes the files that `open_output` was writing in a local folder when its process was killed."""
    for file in Path(folder).glob(f".{'?' * 32}.partial"):
        file.unlink(missing_ok=True)


def write_bytes(location: str, content: bytes) -> None:
    with open_output(location) as file:
        file.write(content)


def write_json(location: str, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def delete(location: str) -> None:
    system, path = stores.locate(location)
    if stores.listings_for(location) and not exists(location):
        return
    with suppress(FileNotFoundError):
        stores.retried(location, lambda: (system.delete_dir if is_folder(location) else system.delete_file)(path))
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
    """Like `local_folder`, for one file."""
    return _downloaded(parent(location), (stat(location),)) / name(location) if is_remote(location) else Path(location)


@cache
def _downloaded(folder: str, files: tuple[FileInfo, ...]) -> Path:
    copy = tempfile.mkdtemp(prefix="raymill-")
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    copy_folder(folder, copy, files)
    return Path(copy)
