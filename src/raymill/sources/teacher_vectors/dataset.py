"""Finds a data set's files, checks them against its dataset.json, and indexes them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError

from raymill import storage
from raymill.data.files import DataFile, with_suffix
from raymill.data.index import Indexer
from raymill.data.spans import Spans
from raymill.errors import InputError, blame, refuse_newer
from raymill.sources.teacher_vectors import shards
from raymill.sources.teacher_vectors.examples import Texts
from raymill.sources.teacher_vectors.shards import Shard
from raymill.sources.teacher_vectors.token_map import MAP, TokenMap

# `prepare` writes prepare.json before the shards, and dataset.json after them.
STARTED, DESCRIPTION = "prepare.json", "dataset.json"
FORMAT = 1
_TASK_BYTES, _TASK_FILES = 64 << 20, 1024


class Found(NamedTuple):
    """What a config key names: npz files in their order, each with its number of texts if that is listed."""

    key: str
    location: str
    files: list[tuple[DataFile, int | None]]
    token_map: TokenMap

    def only(self, chosen: Sequence[DataFile]) -> "Found":
        kept = set(chosen)
        return self._replace(files=[(file, count) for file, count in self.files if file in kept])


class _Listed(BaseModel):
    file: str
    samples: int | None = None


class _Description(BaseModel):
    """The keys of dataset.json that reading depends on."""

    format: int = FORMAT
    samples: int | None = None
    vocab_size: int | None = None
    teacher_vocab_size: int | None = None
    shards: list[_Listed] | None = None


def _describe(folder: str, token_map: TokenMap) -> _Description:
    location = storage.join(folder, DESCRIPTION)
    if not storage.exists(location):
        raise InputError(f"{location} is missing. If `raymill prepare distill` was stopped, the same command goes on")
    try:
        found = _Description.model_validate(storage.read_json(location))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{location}: {'.'.join(map(str, first['loc'])) or 'the content'}: {first['msg']}") from None
    refuse_newer(location, found.format, FORMAT)
    for key, actual in (("vocab_size", token_map.size), ("teacher_vocab_size", len(token_map.ids))):
        if (listed := getattr(found, key)) not in (None, actual):
            raise InputError(f"{token_map.location}: its {key} is {actual:,}, but {location} says {listed:,}")
    return found


def _listed(
    indexer: Indexer, folder: str, files: Sequence[DataFile], found: _Description, pattern: str
) -> list[tuple[DataFile, int | None]]:
    """A folder's files in order, each with its number of texts. A listed one that matches `pattern` must exist."""
    description, present = storage.join(folder, DESCRIPTION), {storage.name(file.location): file for file in files}
    if found.shards is None:
        counts: dict[str, int | None] = {name: 1 for name in present if name.lower().startswith("sample-")}
        whole = pattern.removesuffix(".npz").rstrip("*") in ("", "sample", "sample-")
        if not counts or (whole and found.samples not in (None, len(counts))):
            counted = f"{description} has no `shards` and counts {found.samples} samples"
            indexer.reject([f"{counted}, but there are {len(counts)} sample-*.npz files{_first_gap(counts)}"])
    else:
        counts = {shard.file: shard.samples for shard in found.shards}
        if len(counts) < len(found.shards):
            raise InputError(f"{description} lists a shard twice")
        meant = (name for name in counts if fnmatchcase(name.lower(), pattern))
        missing = [storage.join(folder, name) for name in meant if name not in present]
        indexer.reject([f"{location} is missing, and {description} lists it" for location in missing])
    if others := sorted(present.keys() - counts.keys()):
        indexer.notices.append(f"{len(others):,} npz files are not part of {description} and are left out: {others[0]}")
    return [(present[name], count) for name, count in counts.items() if name in present]


def _first_gap(names: Iterable[str]) -> str:
    digits = sorted((name[len("sample-") : -len(".npz")] for name in names), key=lambda text: (len(text), text))
    numbers = [int(text) for text in digits if text.isdecimal()]
    gaps = (number + 1 for number, following in pairwise(numbers) if following > number + 1)
    return next((f"; sample-{gap:0{len(digits[0])}d}.npz is missing" for gap in gaps), "")


def _runs(listed: Sequence[tuple[DataFile, int | None]]) -> Iterator[list[Shard]]:
    run: list[Shard] = []
    size = 0
    for number, (file, count) in enumerate(listed):
        run.append(Shard(number, file.location, count))
        size += file.size
        if size >= _TASK_BYTES or len(run) == _TASK_FILES or number == len(listed) - 1:
            yield run
            run, size = [], 0


def find(indexer: Indexer, key: str, location: str) -> Found:
    """The data set at a location, some of its files, or several data sets that share a token map."""
    is_folder, last = storage.is_folder(location), storage.name(location).lower()
    # A data set that has lost all its shards still has its description.
    found = indexer.find(key, location, (".npz", DESCRIPTION) if is_folder else (".npz",))
    folders = defaultdict[str, list[DataFile]](list)
    for file in found:
        folder = storage.parent(file.location)
        if file.name.lower().endswith(".npz") or storage.exists(storage.join(folder, MAP)):
            folders[folder] += with_suffix([file], (".npz",))
    if not folders:
        raise InputError(f"{key}: {location} holds no .npz file")
    listed, token_map = [], None
    for folder, files in folders.items():
        with blame(key):
            own = TokenMap.read(folder)
            token_map = token_map or own
            token_map.check_same(own)
            names = (storage.name(file.location).lower() for file in files)
            names_files = not is_folder and any(name == last or fnmatchcase(name, last) for name in names)
            listed += _listed(indexer, folder, files, _describe(folder, own), last if names_files else "*")
    assert token_map is not None
    return Found(key, location, listed, token_map)


def index_texts(indexer: Indexer, found: Found) -> Texts:
    key, location, listed, token_map = found
    bare_map = replace(token_map, tokens=None)  # each task gets a copy, and needs only the ids
    tasks = [partial(shards.scan, run, bare_map) for run in _runs(listed)]
    files, info = [file for file, _ in listed], storage.stat(token_map.location)
    settings = "distill", [count for _, count in listed], zlib.crc32(token_map.ids.data)
    index = indexer.scan([*files, DataFile(info.location, info.size, info.modified_ns, MAP)], settings, lambda: tasks)
    if not len(index["part"]):
        raise InputError("; ".join([f"{key}: {location} holds no examples", *indexer.skipped[-1:]]))
    lengths, widths = index["length"], index["width"]
    if len(others := np.flatnonzero(widths != widths[0])):
        first, other = (files[index["shard"][text]].location for text in (0, others[0]))
        raise InputError(f"{other}: its vectors have width {widths[others[0]]}, and those of {first} {widths[0]}")
    targets = Spans(
        [*(file.location for file in files), *index.written],
        np.where(index["in_place"], index["shard"], len(files) + index["part"]),
        index["offset"],
        lengths * widths * index["item_size"],
        index["crc"],
    )
    ids = Spans(index.written, index["part"], index["ids_offset"], lengths * 4, index["ids_crc"])
    return Texts(lengths, int(widths[0]), ids, targets)
