"""Zip entries by byte range, so that one entry is read without the archive's directory."""

import struct
import zipfile
import zlib
from typing import NamedTuple

from raymill import storage
from raymill.errors import InputError, blame

MAX_ENTRY_BYTES = 64 << 20
_ENTRY_MARK, _EMPTY = b"PK\x03\x04", b"PK\x05\x06" + bytes(18)
_LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")


class Entry(NamedTuple):
    name: str
    offset: int
    span: int  # up to the next entry: the directory does not give the length of an entry's own header
    stored_size: int
    size: int
    crc: int


def is_litter(path: str) -> bool:
    """What archivers, editors and file managers leave beside the data."""
    return any(part.startswith(".") or part in ("__MACOSX", "Thumbs.db") for part in path.split("/") if part != ".")


def _decoded(name: bytes) -> str:
    # macOS writes UTF-8 names without the flag that says so.
    return name.decode("utf-8", "replace").replace("\\", "/")


def _name(info: zipfile.ZipInfo) -> str:
    return _decoded(info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437"))


def list_entries(location: str) -> list[Entry]:
    """The archive's files in the order stored, with forward slashes."""
    causes = (zipfile.BadZipFile, OSError, ValueError, NotImplementedError)
    with storage.open_input(location) as file, blame(f"{location}: not a readable zip file", *causes):
        if file.read_at(len(_EMPTY) + 1, 0) == _EMPTY:
            return []  # zipfile would seek before its start
        archive = zipfile.ZipFile(file)
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
        # Cut short, an archive of torch files passes for the last whole one of them, which are zip files too.
        if infos and infos[0].header_offset > 0 and file.read_at(4, 0) == _ENTRY_MARK:
            raise InputError("its end is missing")
        # The directory has no CRC, and zipfile does not compare it with the count that follows it.
        if (zipfile._EndRecData(file)[4] - len(infos)) % (1 << 16):  # type: ignore[attr-defined]
            raise InputError("its directory is damaged")
        ends = [info.header_offset for info in infos[1:]] + [archive.start_dir]
    if infos and infos[0].header_offset < 0:
        raise InputError(f"{location}: not a readable zip file: its beginning is missing")
    entries = [
        Entry(_name(info), info.header_offset, end - info.header_offset, info.compress_size, info.file_size, info.CRC)
        for info, end in zip(infos, ends, strict=False)
    ]
    return [entry for entry in entries if not entry.name.endswith("/") and not is_litter(entry.name)]


def data_start(header: bytes) -> int:
    """Where an entry's content begins, from the start of its header."""
    if len(header) < _LOCAL_HEADER.size or not header.startswith(_ENTRY_MARK):
        raise InputError("damaged: no entry header")
    *_, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
    return int(_LOCAL_HEADER.size + name_length + extra_length)


def unpack(raw: bytes, stored_size: int, size: int, crc: int) -> bytes:
    """The checked content of the entry whose byte range is `raw`."""
    if size > MAX_ENTRY_BYTES:
        raise InputError(f"has {size:,} bytes, and an entry may have {MAX_ENTRY_BYTES:,}")
    start = data_start(raw)
    _, flags, method, _, _ = _LOCAL_HEADER.unpack_from(raw)
    content = raw[start : start + stored_size]
    if flags & 1:
        raise InputError("is encrypted")
    if method == zipfile.ZIP_DEFLATED:
        try:
            content = zlib.decompressobj(-15).decompress(content, size + 1)
        except zlib.error as error:
            raise InputError(f"damaged: {error}") from error
    elif method != zipfile.ZIP_STORED:
        raise InputError(f"uses compression method {method}; only deflate and none are read")
    if len(content) != size or zlib.crc32(content) != crc:
        raise InputError("damaged: wrong CRC")
    return content


def unpack_entry(raw: bytes, entry: Entry) -> bytes:
    """Like `unpack`, but also checks that the entry's own header has its name."""
    content = unpack(raw, entry.stored_size, entry.size, entry.crc)
    name_length = _LOCAL_HEADER.unpack_from(raw)[3]
    if _decoded(raw[_LOCAL_HEADER.size : _LOCAL_HEADER.size + name_length]) != entry.name:
        raise InputError("damaged: its header has another name")
    return content


def read_raw(location: str, entries: list[Entry]) -> list[bytes]:
    """The byte range of each entry, for `unpack`, which refuses those that are too large to be read here."""
    ranges = [
        (entry.offset, min(entry.span, 2 * MAX_ENTRY_BYTES) * (entry.size <= MAX_ENTRY_BYTES)) for entry in entries
    ]
    return storage.read_ranges(location, ranges)


def batches(entries: list[Entry], count: int = 4096, size: int = 32 << 20) -> list[list[Entry]]:
    """Runs of entries that are small enough to be held at once."""
    runs: list[list[Entry]] = []
    held = 0
    for entry in entries:
        if not runs or len(runs[-1]) == count or held > size:
            runs.append([])
            held = 0
        runs[-1].append(entry)
        held += entry.size
    return runs
