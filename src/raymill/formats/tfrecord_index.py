"""Where the records of a plain TFRecord file lie, found from their headers without reading their content."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats.tfrecord import HEADER, MAX_RECORD_BYTES, length_crc, record_size, truncated

# Each header says where the next one is, so one walk waits for the disk or the network once a record.
# A large file is therefore walked in pieces, at the same time.
PIECE_BYTES = 256 << 20
_MOST_PIECES = 64
_WINDOW = 1 << 20
# Records shorter than this are cheaper to read through than to skip.
_SHORT, _REMOTE_SHORT = 16 << 10, 128 << 10


def _walk(file: pa.NativeFile, short: int, bounds: "array[int]", stop: int) -> None:
    """Goes on from the last of the bounds, and appends the end of each record that begins before `stop`."""
    at, end, window, window_at, size = bounds[-1], file.size(), b"", 0, short
    while at < stop:
        if at + HEADER.size > end:
            raise truncated(end - at, HEADER.size)
        if at + HEADER.size > window_at + len(window):
            window, window_at = file.read_at(min(_WINDOW if size < short else HEADER.size, end - at), at), at
        size = record_size(window, at - window_at)
        if at + size > end:
            raise truncated(end - at, size)
        at += size
        bounds.append(at)


def _guess(file: pa.NativeFile, short: int, piece: tuple[int, int]) -> "array[int]":
    """The bounds that follow from the first thing in a piece that looks like a header."""
    start, stop = piece
    window = file.read_at(min(_WINDOW, stop - start), start)
    lengths = np.ndarray(max(0, len(window) - HEADER.size), "<u8", window, strides=1)
    for at in np.flatnonzero((lengths > 0) & (lengths <= MAX_RECORD_BYTES)).tolist():
        length, crc = HEADER.unpack_from(window, at)
        if crc == length_crc(length):
            bounds = array("q", [start + at])
            with suppress(InputError):  # the real walk comes to the same place, and knows the record's number
                _walk(file, short, bounds, stop)
            return bounds
    return array("q")


def record_bounds(location: str) -> np.ndarray:
    """The offset of each record, and then the file's size. The CRC of each length is checked."""
    short, bounds = _REMOTE_SHORT if storage.is_remote(location) else _SHORT, array("q", [0])
    with storage.open_input(location) as file, blame(location, OSError):
        count = min(_MOST_PIECES, max(1, file.size() // PIECE_BYTES))
        pieces = list(pairwise(file.size() * number // count for number in range(count + 1)))
        with ThreadPoolExecutor(count) as pool:
            guesses = pool.map(partial(_guess, file, short), pieces) if count > 1 else [array("q")]
            for (_, stop), guess in zip(pieces, guesses, strict=True):
                # Content can look like a header, so a guess counts only if the piece before it leads there.
                if guess and guess[0] == bounds[-1]:
                    bounds.extend(guess[1:])
                try:
                    _walk(file, short, bounds, stop)
                except InputError as error:
                    raise InputError(f"record {len(bounds)}: {error}") from error
    return np.frombuffer(bounds, np.int64)
