"""Finding the files that a path means, and telling whether they have changed."""

import fnmatch
import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raymill import storage
from raymill.errors import InputError
from raymill.formats.zips import is_litter

RUN_MARK = ".raymill-owner"  # in every run folder, which may lie inside the data folder
# Beyond this much data, each large file is hashed by samples.
HASHED_WHOLE = 1 << 30
_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10
_READ_BYTES = 16 << 20


@dataclass(frozen=True)
class DataFile(storage.FileInfo):
    name: str  # relative to what the user named, so that moved data is the same data


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return True  # a folder that matches stands for the files in it
    if not parts:
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0].lower(), pattern[0].lower()) and _matches(parts[1:], pattern[1:])


def list_files(location: str) -> list[DataFile]:
    """The file, the files under the folder, or those that the glob matches, by name; no hidden file and no run."""
    if storage.exists(location) and not storage.is_folder(location):
        info = storage.stat(location)
        return [DataFile(location, info.size, info.modified_ns, storage.name(location))]
    # A path that exists is never a pattern, so brackets in folder names are safe.
    root, pattern = location, list[str]()
    while not storage.is_folder(root):
        if not re.search(r"[*?[]", root):
            return []
        pattern.insert(0, storage.name(root))
        root = storage.parent(root)
    start = len(root.rstrip("/")) + 1
    files = [
        DataFile(file.location, file.size, file.modified_ns, file.location[start:]) for file in storage.list_files(root)
    ]
    runs = tuple(file.name.removesuffix(RUN_MARK) for file in files if file.name.endswith(f"/{RUN_MARK}"))
    files = [file for file in files if not file.name.startswith(runs)]
    return [file for file in files if not is_litter(file.name) and _matches(file.name.split("/"), pattern)]


def with_suffix(files: Sequence[DataFile], suffixes: tuple[str, ...]) -> list[DataFile]:
    return [file for file in files if file.name.lower().endswith(suffixes)]


def find_files(location: str, suffixes: tuple[str, ...]) -> list[DataFile]:
    files = with_suffix(list_files(location), suffixes)
    if not files:
        raise nothing_at(location, suffixes)
    return files


def nothing_at(location: str, suffixes: tuple[str, ...]) -> InputError:
    if not storage.exists(location):
        return InputError(f"{location} does not exist, and matches no {' or '.join(suffixes)} file")
    return InputError(
        f"{location} {'holds no' if storage.is_folder(location) else 'is no'} {' or '.join(suffixes)} file"
    )


def _content_hash(file: DataFile, whole: bool) -> str:
    if whole or file.size <= _SAMPLES * _SAMPLE_BYTES:
        reads = [[(at, _READ_BYTES)] for at in range(0, file.size or 1, _READ_BYTES)]
    else:
        reads = [[((file.size - _SAMPLE_BYTES) * n // (_SAMPLES - 1), _SAMPLE_BYTES) for n in range(_SAMPLES)]]
    digest = hashlib.sha256()
    for ranges in reads:
        for content in storage.read_ranges(file.location, ranges):
            digest.update(content)
    return digest.hexdigest()


def fingerprint(files: Sequence[DataFile]) -> str:
    """Of relative names, sizes and content."""
    whole = sum(file.size for file in files) <= HASHED_WHOLE
    with ThreadPoolExecutor(storage.REMOTE_THREADS) as pool:
        hashes = list(pool.map(lambda file: _content_hash(file, whole), files))
    return digest([(file.name, file.size, content) for file, content in zip(files, hashes, strict=True)])


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
