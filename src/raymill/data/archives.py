"""Data inside gzip, zstd and zip files. It is unpacked into the cache once, and can then be read in parallel."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from raymill import storage
from raymill.data.files import DataFile, list_files
from raymill.data.index import Indexer, Part
from raymill.data.parts import Piece
from raymill.errors import InputError, blame
from raymill.formats import zips

SUFFIXES = (".gz", ".zst", ".zstd", ".zip")
_COMPRESSED = re.compile(r"\.(gz|zstd?)$", re.IGNORECASE)
_MOST_GROWTH, _ALWAYS_ALLOWED_BYTES = 1000, 1 << 30
_DAMAGE = (zipfile.BadZipFile, zlib.error, pa.ArrowException, EOFError, RuntimeError, ValueError)


def inner_name(name: str) -> str:
    return _COMPRESSED.sub("", name)


def _copy(stream: Any, name: str, folder: str, room: int) -> int:
    """Returns the room that is left."""
    if ending := _COMPRESSED.search(name):
        stream = pa.CompressedInputStream(stream, "gzip" if ending[1].lower() == "gz" else "zstd")
    with storage.open_output(storage.join(folder, *filter(None, inner_name(name).split("/")))) as copy:
        while True:
            with blame("is damaged or cut short", OSError):  # unlike a failure to write
                if not (content := stream.read(8 << 20)):
                    return room
            if (room := room - len(content)) < 0:
                raise InputError(f"unpacks to over {_MOST_GROWTH:,} times its size; unpack it yourself")
            copy.write(content)


def _unpack(file: DataFile, wanted: tuple[str, ...], folder: str) -> Part:
    room = max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * file.size)
    entries = zips.list_entries(file.location) if file.name.lower().endswith(".zip") else None
    with storage.open_input(file.location) as content, blame(file.location, *_DAMAGE):
        if entries is None:
            _copy(content, storage.name(file.name), folder, room)
            return Part({})
        if len({entry.name for entry in entries}) < len(entries):
            raise InputError("holds two files of one name")
        archive = zipfile.ZipFile(content) if entries else None
        infos = {info.header_offset: info for info in archive.infolist()} if archive else {}
        for entry in entries:
            if archive and inner_name(entry.name).lower().endswith(wanted):
                room = _copy(archive.open(infos[entry.offset]), entry.name, folder, room)
    return Part({})


def unpacked(indexer: Indexer, archives: Sequence[DataFile], wanted: tuple[str, ...]) -> list[DataFile]:
    """The content of each compressed file, and the `wanted` kinds of file in each zip."""
    if not archives:
        return []
    tasks = [Piece(partial(_unpack, file, wanted), [file.location]) for file in archives]
    index = indexer.scan(archives, ("unpacked", wanted), lambda: tasks)
    found = []
    for archive, folder in zip(archives, index.written, strict=True):
        is_zip = archive.name.lower().endswith(".zip")
        for copy in list_files(folder):
            name = f"{archive.name[:-4]}/{copy.name}" if is_zip else inner_name(archive.name)
            found.append(DataFile.of(copy, name))
            indexer.originals[folder if is_zip else copy.location] = archive.location
    indexer.listed += found
    return found
