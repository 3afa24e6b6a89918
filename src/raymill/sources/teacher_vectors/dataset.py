"""Finds a data set's files, checks them against its dataset.json, and indexes them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError

from raymill import storage
from raymill.data.files import DataFile, in_runs, with_suffix
from raymill.data.index import Index, Indexer
from raymill.data.index_windows import Indexed
from raymill.data.parts import Piece
from raymill.data.spans import Spans
from raymill.errors import InputError, blame, refuse_newer
from raymill.sources.teacher_vectors import shards
from raymill.sources.teacher_vectors.examples import Texts
from raymill.sources.teacher_vectors.shards import Shard
from raymill.sources.teacher_vectors.token_map import MAP, TokenMap

# `prepare` writes prepare.json before the shards, and dataset.json after them.
STARTED, DESCRIPTION = "prepare.json", "dataset.json"
FORMAT = 1
_TASK_BYTES = 4 << 20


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


def _texts(runs: list[list[str]], width: int, index: Index) -> Texts:
    """`runs` are the files of each part."""
    firsts, part, lengths = np.cumsum([0, *map(len, runs)]), index["part"], index["length"]
    files = np.where(index["in_place"], firsts[part] + index["shard"], firsts[-1] + part)
    locations = [*chain.from_iterable(runs), *index.written]
    targets = Spans(locations, files, index["offset"], lengths * width * index["item_size"], index["crc"], index.key)
    ids = Spans(
        [f"{at}.ids" for at in index.written], part, index["ids_offset"], lengths * 4, index["ids_crc"], index.key
    )
    return Texts(lengths, width, ids, targets)


def index_texts(indexer: Indexer, found: Found) -> tuple[Indexed, int]:
    """The texts, and the width of their vectors. They are split by content, so that no text is on both sides."""
    key, location, listed, token_map = found
    bare_map = replace(token_map, tokens=None)  # each task gets a copy, and needs only the ids
    counts = dict(listed)
    runs = list(in_runs(list(counts), _TASK_BYTES))

    def tasks() -> Iterator[Piece]:
        for run in runs:
            chosen = [Shard(number, file.location, counts[file]) for number, file in enumerate(run)]
            yield Piece(partial(shards.scan, chosen, bare_map), [file.location for file in run], chosen)

    files = [*counts, DataFile.of(storage.stat(token_map.location), MAP)]
    index = indexer.scan(files, ("distill", zlib.crc32(token_map.ids.data)), tasks, list(counts.values()))
    if not len(index):
        raise InputError("; ".join([f"{key}: {location} holds no examples", *indexer.skipped[-1:]]))
    (width, first), *others = chain.from_iterable(index.notes)
    for other, file in (each for each in others if each[0] != width):
        raise InputError(f"{file}: its vectors have width {other}, and those of {first} {width}")
    locations = [[file.location for file in run] for run in runs]
    return Indexed(index, partial(_texts, locations, width), itemgetter("ids_crc")), width
