"""Knowing files by their content, so that a result is never paired with other data or other weights."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from raymill import storage
from raymill.data.files import DataFile, list_files, with_suffix
from raymill.errors import InputError

# Runs calls in parallel and gives their results in order.
type Mapper = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]

# A larger file is hashed in pieces, at the same time.
PIECE_BYTES = 1 << 30
_READ_BYTES = 8 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10
# A small file could be rewritten within one tick of the store's clock, so its hash is kept only once it has settled.
_LARGE_BYTES, _SETTLED_NS = 1 << 20, 3 * 10**9

# The hashes of files, by their stamps.
known: dict[str, str] = {}


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _changed_ns(file: storage.FileInfo) -> int:
    """Programs can set a file's modification time back, but not its change time."""
    local = not storage.is_remote(file.location) and os.path.exists(file.location)
    return os.stat(file.location).st_ctime_ns if local else file.modified_ns


def stamp(file: storage.FileInfo) -> str:
    """Changes with each write."""
    return digest((file.location, file.size, file.modified_ns, _changed_ns(file)))


def _hash(location: str, ranges: Iterable[tuple[int, int]]) -> str:
    hashed = hashlib.sha256()
    for span in ranges:
        hashed.update(storage.read_ranges(location, [span])[0])
    return hashed.hexdigest()


def _hash_piece(file: DataFile, start: int) -> str:
    stop = min(start + PIECE_BYTES, file.size or 1)
    return _hash(file.location, ((at, min(_READ_BYTES, stop - at)) for at in range(start, stop, _READ_BYTES)))


def _in_threads(calls: Sequence[Callable[[], str]]) -> Iterator[str]:
    return storage.in_threads(lambda call: call(), calls)


def each_hash(files: Sequence[DataFile], mapper: Mapper | None = None) -> Iterator[str]:
    """A hash of each file's whole content. Threads read them, or for several GiB `mapper`, which may be a cluster."""
    stamps, began = {file: stamp(file) for file in files}, time.time_ns()
    found = {file: known[stamps[file]] for file in stamps if stamps[file] in known}
    starts = {file: range(0, file.size or 1, PIECE_BYTES) for file in stamps if file not in found}
    calls = [partial(_hash_piece, file, start) for file in starts for start in starts[file]]
    much = sum(file.size for file in starts) > max(4 * PIECE_BYTES, _READ_BYTES * len(calls))
    pieces = iter(mapper(calls) if mapper and much else _in_threads(calls))
    for file in files:
        if file not in found:
            found[file] = "".join(islice(pieces, len(starts[file])))
            if file.size >= _LARGE_BYTES or _changed_ns(file) < began - _SETTLED_NS:
                known[stamps[file]] = found[file]
        yield found[file]
    next(pieces, None)  # lets the mapper end


def content_hashes(files: Sequence[DataFile]) -> list[str]:
    return list(each_hash(files))


def combined(files: Sequence[DataFile], hashes: Iterable[str]) -> str:
    return digest([(file.name, file.size, content) for file, content in zip(files, hashes, strict=True)])


def fingerprint(files: Sequence[DataFile]) -> str:
    """A hash of the files' relative names, sizes and content."""
    return combined(files, content_hashes(files))


def sampled_fingerprint(files: Sequence[DataFile]) -> str:
    """The fingerprint that release 0.1.0 stored: beyond 1 GiB in all, it covers 16 places in each file."""
    if sum(file.size for file in files) <= PIECE_BYTES:
        return fingerprint(files)

    def places(size: int) -> list[tuple[int, int]]:
        spread = [((size - _SAMPLE_BYTES) * n // (_SAMPLES - 1), _SAMPLE_BYTES) for n in range(_SAMPLES)]
        return spread if size > _SAMPLES * _SAMPLE_BYTES else [(0, size)]

    return combined(files, _in_threads([partial(_hash, file.location, places(file.size)) for file in files]))


def model_fingerprint(location: str) -> str:
    """A hash of a model's weights and architecture, or of one file. A model card beside them does not count."""
    files = [file for file in list_files(location) if "/" not in file.name]
    weights = with_suffix(files, (".safetensors", ".bin", ".pt", ".pth"))
    return fingerprint([*(weights or files), *(file for file in files if file.name == "config.json")])


def pinned_model(location: str, pin: str, lasting: bool = False) -> str:
    """Where the model with this fingerprint is: at `location`, or in a `model-N` that its run has kept.

    With `lasting`, the latter comes first, as it never changes.
    """
    run = storage.parent(location)
    names = storage.list_names(run) if storage.name(location) == "model" else []
    kept = [storage.join(run, name) for name in names if re.fullmatch(r"model-\d+", name)]
    for place in [*kept, location] if lasting else [location, *kept]:
        if storage.exists(place) and model_fingerprint(place) == pin:
            return place
    change = "has changed" if storage.exists(location) else "was removed"
    raise InputError(f"{location} {change} since it was trained from; put back the model that was there")
