"""TFRecord framing: each record is a length, its CRC, the content and its CRC. A file may be compressed as a whole."""

import gzip
import re
import struct
import zlib
from array import array
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
from google_crc32c import value as crc32c

from raymill import storage
from raymill.errors import InputError, blame

MAX_RECORD_BYTES = 256 << 20
HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_HEAD, _FOOT = HEADER.size, _FOOTER.size
# A local chunk stays in the processor's cache while it is checked and parsed.
_CHUNK, _REMOTE_CHUNK = 128 << 10, 16 << 20
# x.tfrecord(s), x.tfrec, x.record, and TensorFlow's x.tfrecord-00000-of-00010; each may be compressed
_NAME = re.compile(r"([._]tfrec(ords?)?(-\d+)?|\.records?|-\d+-of-\d+)(\.(gz|gzip|zz|zlib))?$", re.IGNORECASE)
# Each header says where the next one is, so one walk waits for the disk or the network once a record.
# A large file is therefore walked in pieces, at the same time.
PIECE_BYTES = 256 << 20
_MOST_PIECES = 64
_WINDOW = 1 << 20
# Records shorter than this are cheaper to read through than to skip.
_SHORT, _REMOTE_SHORT = 16 << 10, 128 << 10

type _Found = tuple[array[int], array[int]]


def has_record_name(name: str) -> bool:
    return _NAME.search(name) is not None


def _masked_crc(content: bytes | memoryview) -> int:
    crc = crc32c(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(1 << 12)
def length_crc(length: int) -> int:
    return _masked_crc(length.to_bytes(8, "little"))


def write_records(file: IO[bytes], contents: Iterable[bytes | memoryview]) -> None:
    for content in contents:
        file.write(HEADER.pack(len(content), length_crc(len(content))))
        file.write(content)
        file.write(_FOOTER.pack(_masked_crc(content)))


def _record_size(chunk: bytes | memoryview, at: int) -> int:
    """The size, with its framing, of the record whose header is at this place."""
    length, crc = HEADER.unpack_from(chunk, at)
    if crc != length_crc(length):
        raise InputError("the CRC of its length is wrong: the file is damaged, or is no TFRecord file")
    if length > MAX_RECORD_BYTES:
        raise InputError(f"its length field says {length:,} bytes, and a record may have {MAX_RECORD_BYTES:,}")
    return length + _HEAD + _FOOT


def _truncated(present: int, size: int) -> InputError:
    wanted = f"its {size:,} bytes" if size > _HEAD else "its header"
    return InputError(f"truncated: the file ends {present:,} bytes into {wanted}")


def _content(chunk: memoryview, at: int, stop: int) -> memoryview:
    content = chunk[at + _HEAD : stop - _FOOT]
    if _masked_crc(content) != _FOOTER.unpack_from(chunk, stop - _FOOT)[0]:
        raise InputError("the CRC of its content is wrong: the file is damaged")
    return content


def content_of(record: bytes, crc: int) -> memoryview:
    """The content of one record that was read by an index, with both CRCs checked. `crc` is the one it had then."""
    if _record_size(record, 0) != len(record) or _FOOTER.unpack_from(record, len(record) - _FOOT)[0] != crc:
        raise InputError("has changed since the file was indexed")
    return _content(memoryview(record), 0, len(record))


def compression(location: str) -> str | None:
    start = storage.read_ranges(location, [(0, _HEAD)])[0]
    # The length of a plain file's first record can look like gzip's mark.
    if len(start) == _HEAD and HEADER.unpack(start)[1] == length_crc(HEADER.unpack(start)[0]):
        return None
    if start.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        return "zlib"
    return "gzip" if start.startswith(b"\x1f\x8b") else None


def _split(file: Any, left: int, chunk_size: int) -> Iterator[memoryview]:
    """The content of each record in the next `left` bytes."""
    rest, size = memoryview(b""), _HEAD
    while left:
        # A large record is read with just the next header, so that little is left over to be copied.
        wanted = min(left, max(chunk_size, size - len(rest) + _HEAD))
        chunk = memoryview(pa.allocate_buffer(len(rest) + wanted)).cast("B")
        chunk[: len(rest)] = rest
        if not (count := file.readinto(chunk[len(rest) :])):
            break
        left, at, end = left - count, 0, len(rest) + count
        while (size := _record_size(chunk, at) if at + _HEAD <= end else _HEAD) <= end - at:
            yield _content(chunk, at, at := at + size)
        rest = chunk[at:end]
    if rest:
        raise _truncated(len(rest), size)


def read_records(location: str, start: int = 0, stop: int | None = None, first: int = 1) -> Generator[memoryview]:
    """The content of each record, with both CRCs checked. In a plain file, record `first` may be sought at `start`."""
    packed = None if start else compression(location)
    with ExitStack() as stack:
        file = stack.enter_context(storage.open_input(location))
        file.seek(start)
        left = 1 << 62 if packed else (file.size() if stop is None else stop) - start
        source = stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")) if packed == "gzip" else file
        source = pa.CompressedInputStream(file, "gzip") if packed == "zlib" else source  # this codec reads both
        try:
            for content in _split(source, left, _REMOTE_CHUNK if storage.is_remote(location) else _CHUNK):
                yield content
                first += 1
        except InputError as error:
            raise InputError(f"{location}: record {first}: {error}") from error
        except (OSError, EOFError, zlib.error) as error:
            cause = f"the {packed} stream is truncated or damaged" if packed else "cannot be read"
            raise InputError(f"{location}: record {first} or later: {cause}: {error}") from error


def _walk(file: pa.NativeFile, short: int, found: _Found, stop: int) -> None:
    """Goes on from the last of the bounds, and appends the end and the CRC of each record that begins before `stop`."""
    bounds, crcs = found
    at, end = bounds[-1], file.size()
    window, window_at = file.read_at(min(_HEAD, end - at), at), at
    while at < stop:
        if at + _HEAD > end:
            raise _truncated(end - at, _HEAD)
        size = _record_size(window, at - window_at)
        if at + size > end:
            raise _truncated(end - at, size)
        at += size
        # A record's CRC lies just before the next header, so one read gives both.
        if min(at + _HEAD, end) > window_at + len(window):
            window_at = at - 4
            window = file.read_at(min(_WINDOW if size < short else 4 + _HEAD, end - window_at), window_at)
        bounds.append(at)
        crcs.frombytes(window[at - 4 - window_at : at - window_at])


def _guess(file: pa.NativeFile, short: int, piece: tuple[int, int]) -> _Found | None:
    """The bounds that follow from the first thing in a piece that looks like a header."""
    start, stop = piece
    window = file.read_at(min(_WINDOW, stop - start), start)
    lengths = np.ndarray(max(0, len(window) - _HEAD), "<u8", window, strides=1)
    for at in np.flatnonzero((lengths > 0) & (lengths <= MAX_RECORD_BYTES)).tolist():
        length, crc = HEADER.unpack_from(window, at)
        if crc == length_crc(length):
            found = array("q", [start + at]), array("I")
            with suppress(InputError):  # the real walk comes to the same place, and knows the record's number
                _walk(file, short, found, stop)
            return found
    return None


def locate_records(location: str) -> tuple[np.ndarray, np.ndarray]:
    """Each record's offset, and last the file's size; and each content's CRC. It reads only a plain file's headers."""
    short, bounds, crcs = _REMOTE_SHORT if storage.is_remote(location) else _SHORT, array("q", [0]), array("I")
    with storage.open_input(location) as file, blame(location, OSError):
        count = min(_MOST_PIECES, max(1, file.size() // PIECE_BYTES))
        pieces = list(pairwise(file.size() * number // count for number in range(count + 1)))
        with ThreadPoolExecutor(count) as pool:
            guesses = pool.map(partial(_guess, file, short), pieces) if count > 1 else [None]
            for (_, stop), guess in zip(pieces, guesses, strict=True):
                # Content can look like a header, so a guess counts only if the piece before it leads there.
                if guess and guess[0][0] == bounds[-1]:
                    bounds.extend(guess[0][1:])
                    crcs.extend(guess[1])
                try:
                    _walk(file, short, (bounds, crcs), stop)
                except InputError as error:
                    raise InputError(f"record {len(bounds)}: {error}") from error
    return np.frombuffer(bounds, np.int64), np.frombuffer(crcs, "<u4")
