"""TFRecord framing: each record is a length, its CRC, the content and its CRC. A file may be compressed as a whole."""

import gzip
import re
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import IO, Any

import pyarrow as pa
from google_crc32c import value as crc32c

from raymill import storage
from raymill.errors import InputError

MAX_RECORD_BYTES = 256 << 20
HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_HEAD, _FOOT = HEADER.size, _FOOTER.size
# A local chunk stays in the processor's cache while it is checked and parsed.
_CHUNK, _REMOTE_CHUNK = 128 << 10, 16 << 20
# x.tfrecord(s), x.tfrec, x.record, and TensorFlow's x.tfrecord-00000-of-00010; each may be compressed
_NAME = re.compile(r"([._]tfrec(ords?)?(-\d+)?|\.records?|-\d+-of-\d+)(\.(gz|gzip|zz|zlib))?$", re.IGNORECASE)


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


def record_size(chunk: bytes | memoryview, at: int) -> int:
    """The size, with its framing, of the record whose header is at this place."""
    length, crc = HEADER.unpack_from(chunk, at)
    if crc != length_crc(length):
        raise InputError("the CRC of its length is wrong: the file is damaged, or is no TFRecord file")
    if length > MAX_RECORD_BYTES:
        raise InputError(f"its length field says {length:,} bytes, and a record may have {MAX_RECORD_BYTES:,}")
    return length + _HEAD + _FOOT


def truncated(present: int, size: int) -> InputError:
    wanted = f"its {size:,} bytes" if size > HEADER.size else "its header"
    return InputError(f"truncated: the file ends {present:,} bytes into {wanted}")


def _content(chunk: memoryview, at: int, stop: int) -> memoryview:
    content = chunk[at + _HEAD : stop - _FOOT]
    if _masked_crc(content) != _FOOTER.unpack_from(chunk, stop - _FOOT)[0]:
        raise InputError("the CRC of its content is wrong: the file is damaged")
    return content


def content_of(record: bytes, crc: int) -> memoryview:
    """The content of one record that was read by an index, with both CRCs checked. `crc` is the one it had then."""
    if record_size(record, 0) != len(record) or _FOOTER.unpack_from(record, len(record) - _FOOT)[0] != crc:
        raise InputError("has changed since the file was indexed")
    return _content(memoryview(record), 0, len(record))


def compression(location: str) -> str | None:
    start = storage.read_ranges(location, [(0, HEADER.size)])[0]
    # The length of a plain file's first record can look like gzip's mark.
    if len(start) == HEADER.size and HEADER.unpack(start)[1] == length_crc(HEADER.unpack(start)[0]):
        return None
    if start.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        return "zlib"
    return "gzip" if start.startswith(b"\x1f\x8b") else None


def _split(file: Any, left: int, chunk_size: int) -> Iterator[memoryview]:
    """The content of each record in the next `left` bytes."""
    rest, size = memoryview(b""), HEADER.size
    while left:
        # A large record is read with just the next header, so that little is left over to be copied.
        wanted = min(left, max(chunk_size, size - len(rest) + HEADER.size))
        chunk = memoryview(pa.allocate_buffer(len(rest) + wanted)).cast("B")
        chunk[: len(rest)] = rest
        if not (count := file.readinto(chunk[len(rest) :])):
            break
        left, at, end = left - count, 0, len(rest) + count
        while (size := record_size(chunk, at) if at + _HEAD <= end else _HEAD) <= end - at:
            yield _content(chunk, at, at := at + size)
        rest = chunk[at:end]
    if rest:
        raise truncated(len(rest), size)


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
