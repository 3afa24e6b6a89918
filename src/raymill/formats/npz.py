"""What `numpy.save` and `numpy.savez` wrote, checked against its CRCs and without running any pickle."""

import io
import math
import tokenize
import zipfile
import zlib
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats import zips

MAX_BYTES = 4 << 30  # of a file's arrays together, unpacked
_LOCAL_HEADER_BYTES = 30
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_BAD_HEADER = (ValueError, TypeError, SyntaxError, RecursionError, OverflowError, tokenize.TokenError)
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


class Member(NamedTuple):
    array: np.ndarray  # read-only, in this machine's byte order
    offset: int | None  # where exactly these bytes lie in the file, so that a part can be read alone; None if nowhere


def _parse(stream: IO[bytes], size: int) -> Member:
    with blame("not a numpy array", *_BAD_HEADER):
        version = npy.read_magic(stream)
        if version not in _HEADER_READERS:
            raise ValueError(f"format version {version[0]}.{version[1]} is not read")
        shape, by_columns, dtype = _HEADER_READERS[version](stream)
    if dtype.hasobject:
        raise InputError("is an object array, which is a pickle and is never read; save plain numbers")
    start, wanted = stream.tell(), math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or start + wanted != size or len(content := stream.read(wanted)) != wanted:
        raise InputError(f"damaged: {size - start:,} bytes do not make a {dtype} array of shape {shape}")
    with blame("not a numpy array", ValueError):
        array = np.ndarray(shape, dtype, content, order="F" if by_columns else "C")
    if dtype.isnative and array.flags.c_contiguous:
        return Member(array, start)
    return Member(array.astype(dtype.newbyteorder("="), order="C"), None)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"holds {size:,} bytes of arrays, and a file may hold {MAX_BYTES:,}")


def read_npy(location: str) -> np.ndarray:
    size = storage.stat(location).size
    with blame(location):
        _check_size(size)
        return _parse(io.BytesIO(storage.read_bytes(location)), size).array


def read_members(location: str) -> dict[str, Member]:
    """The arrays of an npz file by name."""
    members: dict[str, Member] = {}
    with (
        storage.open_input(location) as file,
        blame(location),
        blame("not a readable npz file", *_BAD_ARCHIVE),
        zipfile.ZipFile(file) as archive,
    ):
        entries = [entry for entry in archive.infolist() if not (entry.is_dir() or zips.is_litter(entry.filename))]
        _check_size(sum(entry.file_size for entry in entries))
        for entry in entries:
            name = entry.filename.removesuffix(".npy")
            if name in members:
                raise InputError(f"holds `{name}` twice")
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"uses compression method {entry.compress_type}; only deflate and none are read")
            with archive.open(entry) as stream, blame(f"`{name}`"):
                array, offset = _parse(stream, entry.file_size)
            if offset is not None and entry.compress_type == zipfile.ZIP_STORED:
                header = file.read_at(_LOCAL_HEADER_BYTES, entry.header_offset)
                members[name] = Member(array, entry.header_offset + zips.data_start(header) + offset)
            else:
                members[name] = Member(array, None)
    return members
