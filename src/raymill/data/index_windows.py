"""From an index to training and validation examples. A large one is rewritten as windows, and loaded one at a time.

The index is cut into blocks of neighbours, and those into stripes of as many blocks as there are windows. Each window
takes one block from every stripe, so it spans all of the data even if that is sorted, and is fetched in few requests.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any
from zipfile import BadZipFile

import numpy as np

from raymill import storage
from raymill.data import cache
from raymill.data.examples import SPLIT_SEED, Arrays, Examples, Joined, held_out, held_out_groups, split_by
from raymill.data.index import Index, Indexer, Part
from raymill.errors import blame

_BLOCK_TOKENS, _FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 19, 32, 2048  # the last two are of a window
_KEPT_WINDOWS = 3  # the one in use, the next, and the one that validation reads
_MOST_TASKS = 256
_ROW_BYTES = 32


@dataclass(frozen=True)
class Indexed:
    """An index, and what makes sense of any of its rows. All of it is pickled."""

    index: Index
    examples: Callable[[Index], Examples]
    # Examples of one group, such as a document's pieces, stay on one side of a split. With None, the last are held out.
    groups: Callable[[Index], np.ndarray] | None

    def no_examples(self) -> Examples:
        """Empty examples, which pack and collate as any window does, so that none has to be loaded for that."""
        return self.examples(self.index.with_rows(self.index.read([])))

    def split(self, indexer: Indexer, fraction: float) -> tuple[Examples, Examples | None]:
        """Training and validation examples."""
        if len(self.index) > cache.HELD_EXAMPLES and indexer.version > 3:
            return _windows(indexer, self, fraction)
        index = replace(self.index, held=self.index.columns)
        val = held_out_groups(self.groups(index), fraction) if self.groups else np.sort(held_out(len(index), fraction))
        return split_by(self.examples(index), val)


def _uniform(groups: np.ndarray) -> np.ndarray:
    """A fixed number from 0 to 1 for each, by multiplying and shifting its bits."""
    mixed = groups.astype(np.uint64) + np.uint64(SPLIT_SEED)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
    return mixed / 2.0**64


def _write(indexed: Indexed, fraction: float, block: int, count: int, numbers: list[int], target: str) -> Part:
    """Some of `count` windows. Notes the examples, tokens and longest example of each, for training and validation."""
    size, notes = len(indexed.index), []
    turns = np.random.default_rng(SPLIT_SEED).integers(count, size=-(-size // (count * block)))
    for number in numbers:
        starts = (np.arange(len(turns)) * count + (number + turns) % count) * block
        runs = [(start, min(start + block, size)) for start in starts[starts < size].tolist()]
        index = indexed.index.with_rows(indexed.index.read(runs))
        if indexed.groups:
            val = _uniform(indexed.groups(index)) < fraction
        else:
            val = np.concatenate([np.arange(*run) for run in runs]) >= size - round(fraction * size)
        with storage.open_output(f"{target}.{number}.npz") as file:
            np.savez(file, allow_pickle=False, held_out=val, **index.columns)
        lengths = indexed.examples(index).lengths
        sides = lengths[~val], lengths[val]
        notes.append([[len(side), int(side.sum()), int(side.max(initial=0))] for side in sides])
    return Part({}, notes=notes)


@dataclass
class _Store:
    indexed: Indexed

    def _load(self, location: str) -> list[Examples]:
        with blame(f"{location} is damaged; run the command again", BadZipFile, ValueError, EOFError):
            columns = dict(np.load(io.BytesIO(storage.read_bytes(location))))
        val = columns.pop("held_out")
        examples = self.indexed.examples(self.indexed.index.with_rows(columns))
        return [examples.subset(np.flatnonzero(side).astype(np.int32)) for side in (~val, val)]

    @cached_property
    def load(self) -> Callable[[str], list[Examples]]:
        return lru_cache(_KEPT_WINDOWS)(self._load)

    def __reduce__(self) -> Any:
        return _Store, (self.indexed,)


@dataclass(eq=False)
class _Window(Examples):
    store: _Store
    location: str
    held_out: bool
    pack_length: int | None = field()  # not the default of `Examples`
    count: int
    total: int
    longest: int
    changes: list[tuple[Callable[[Examples, int], Examples], int]] = field(default_factory=list)  # see `map_windows`

    def _changed(self, examples: Examples) -> Examples:
        for change, first in self.changes:
            examples = change(examples, first)
        return examples

    @property
    def _loaded(self) -> Examples:
        examples = self.store.load(self.location)[self.held_out]
        examples.pack_length = self.pack_length
        return self._changed(examples)

    lengths = property(lambda self: self._loaded.lengths)
    groups = property(lambda self: self._loaded.groups)

    def __len__(self) -> int:
        return self.count

    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        return self._loaded.read(ids, salt)

    def fetch(self, ids: np.ndarray) -> None:
        self._loaded.fetch(ids)

    def collate(self, examples: list[Any]) -> Arrays:
        return self._empty.collate(examples)

    @cached_property
    def _empty(self) -> Examples:
        return self._changed(self.store.indexed.no_examples())

    def total_length(self) -> int:
        return self.total

    def max_length(self) -> int:
        return self.longest

    def map_windows(self, change: Callable[[Examples, int], Examples], first: int = 0) -> Examples:
        return replace(self, changes=[*self.changes, (change, first)])

    def subset(self, ids: np.ndarray) -> Examples:
        return self._loaded.subset(ids)


def _windows(indexer: Indexer, indexed: Indexed, fraction: float) -> tuple[Examples, Examples | None]:
    index, most = indexed.index, cache.HELD_EXAMPLES

    def tasks() -> list[Any]:
        usual = indexed.examples(index.some(np.linspace(0, len(index) - 1, 32).astype(int))).lengths.mean()
        block = max(1, int(np.clip(_BLOCK_TOKENS // usual, most // _MOST_BLOCKS, most // _FEWEST_BLOCKS)))
        count = -(-len(index) // (most // block * block))
        shares = np.array_split(np.arange(count), min(count, _MOST_TASKS))
        return [partial(_write, indexed, fraction, block, count, share.tolist()) for share in shares]

    written = indexer.derive(("windows of", index.key, fraction, most), tasks, len(index) * _ROW_BYTES)
    store, pack_length = _Store(indexed), indexed.no_examples().pack_length  # which no index depends on
    found = [(target, sides) for target, notes in zip(written.written, written.notes, strict=True) for sides in notes]
    train, val = (
        [
            _Window(store, f"{target}.{at}.npz", side, pack_length, *sides[side])
            for at, (target, sides) in enumerate(found)
            if sides[side][0]
        ]
        for side in (False, True)
    )
    if not train:  # of very few groups, chance may take all
        return _windows(indexer, indexed, 0)
    return Joined(train), Joined(val) if val else None


def _each(function: Callable[[Examples], Any], summed: bool, windows: list[Examples], _: str) -> Part:
    return Part({"value": [sum(map(function, windows))] if summed else list(map(function, windows))})


def over_windows(
    indexer: Indexer, examples: Examples, settings: object, function: Callable[[Examples], Any], summed: bool = False
) -> np.ndarray:
    """The numbers that `function` gives for each window, or their sums over some, in a cached and parallel pass."""
    windows = [window for _, window in examples.windows()]
    shape = [(len(each), each.total_length(), each.pack_length, getattr(each, "location", None)) for each in windows]
    shares = np.array_split(np.arange(len(windows)), min(len(windows), _MOST_TASKS))
    tasks = [partial(_each, function, summed, windows[share[0] : share[-1] + 1]) for share in shares]
    return indexer.derive((settings, shape), lambda: tasks, len(examples) * _ROW_BYTES)["value"]
