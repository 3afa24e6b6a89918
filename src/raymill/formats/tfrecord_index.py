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

type _Found = tuple[array[int], array[int]]


def _walk(file: pa.NativeFile, short: int, found: _Found, stop: int) -> None:
    """Goes on from the last of the bounds, and appends the end and the CRC of each record that begins before `stop`."""
    bounds, crcs = found
    at, end = bounds[-1], file.size()
    window, window_at = file.read_at(min(HEADER.size, end - at), at), at
    while at < stop:
        if at + HEADER.size > end:
            raise truncated(end - at, HEADER.size)
        size = record_size(window, at - window_at)
        if at + size > end:
            raise truncated(end - at, size)
        at += size
        # A record's CRC lies just before the next header, so one read gives both.
        if min(at + HEADER.size, end) > window_at + len(window):
            window_at = at - 4
            window = file.read_at(min(_WINDOW if size < short else 4 + HEADER.size, end - window_at), window_at)
        bounds.append(at)
        crcs.frombytes(window[at - 4 - window_at : at - window_at])


def _guess(file: pa.NativeFile, short: int, piece: tuple[int, int]) -> _Found | None:
    """The bounds that follow from the first thing in a piece that looks like a header."""
    start, stop = piece
    window = file.read_at(min(_WINDOW, stop - start), start)
    lengths = np.ndarray(max(0, len(window) - HEADER.size), "<u8", window, strides=1)
    for at in np.flatnonzero((lengths > 0) & (lengths <= MAX_RECORD_BYTES)).tolist():
        length, crc = HEADER.unpack_from(window, at)
        if crc == length_crc(length):
            found = array("q", [start + at]), array("I")
            with suppress(InputError):  # the real walk comes to the same place, and knows the record's number
                _walk(file, short, found, stop)
            return found
    return None


def locate_records(location: str) -> tuple[np.ndarray, np.ndarray]:
    """The offset of each record, and then the file's size; and the CRC that each states for its content."""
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
