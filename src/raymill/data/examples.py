"""What a recipe tells the engine about its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

type Arrays = dict[str, np.ndarray]

# Splits and subsets use this seed, so that runs with different seeds are validated on the same examples.
SPLIT_SEED = 0x5EED


class Examples(ABC):
    """Examples by number. An instance is pickled to the processes that read, so its module should not import torch."""

    lengths: np.ndarray
    """The tokens (or frames) of each example: the work that it takes."""
    pack_length: int | None = None
    """With a length, examples are packed, and `train.batch_size` counts packs and not examples."""
    groups: np.ndarray | None = None
    """Neighbours with the same number here are packed together, as far as they fit."""

    def __len__(self) -> int:
        return len(self.lengths)

    @abstractmethod
    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        """Decodes these examples. `salt` seeds whatever varies by epoch; it is 0 for validation."""

    @abstractmethod
    def collate(self, examples: list[Any]) -> Arrays:
        """One forward pass's input, from decoded examples that come longest first."""

    def fetch(self, ids: np.ndarray) -> None:  # noqa: B027
        """A hint that these examples will be read soon, so that remote ones can be fetched: see `Spans.fetch`."""

    # The engine goes by what follows, as large data has no `lengths` in one piece.

    def lengths_of(self, ids: np.ndarray) -> np.ndarray:
        return self.lengths[ids]

    def total_length(self) -> int:
        return int(self.lengths.sum())

    def max_length(self) -> int:
        return int(self.lengths.max(initial=0))

    def windows(self, first: int = 0) -> Iterator[tuple[int, "Examples"]]:
        """Parts whose `lengths` fit in memory, each after the number of its first example."""
        yield first, self

    def map_windows(self, change: Callable[["Examples", int], "Examples"], first: int = 0) -> "Examples":
        """`change` gets each of `windows` with that number, perhaps later, and keeps its lengths."""
        return change(self, first)

    def subset(self, ids: np.ndarray) -> "Examples":
        return _Subset(self, ids)

    def sample(self, count: int | None) -> "Examples":
        """A fixed random subset of at most `count`, in the original order."""
        if count is None or count >= len(self):
            return self
        return self.subset(np.sort(np.random.default_rng(SPLIT_SEED).permutation(len(self))[:count]))


class _Subset(Examples):
    def __init__(self, whole: Examples, ids: np.ndarray) -> None:
        self.whole, self.ids = whole, ids
        self.lengths = whole.lengths[ids]
        self.pack_length = whole.pack_length
        self.groups = None if whole.groups is None else whole.groups[ids]

    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        return self.whole.read(self.ids[ids], salt)

    def fetch(self, ids: np.ndarray) -> None:
        self.whole.fetch(self.ids[ids])

    def collate(self, examples: list[Any]) -> Arrays:
        return self.whole.collate(examples)


@dataclass(eq=False)
class Joined(Examples):
    """Parts end to end. Numbers past the last example begin again, as a source of a mixture does, with another salt."""

    parts: Sequence[Examples]

    @cached_property
    def firsts(self) -> np.ndarray:
        """Where each part begins, and then the count of all."""
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def _by_part(self, ids: np.ndarray) -> Iterator[tuple[Examples, np.ndarray, np.ndarray, int]]:
        """A part, some places in `ids`, its own numbers for them, and how often they have begun again."""
        repeats, ids = np.divmod(ids, len(self))
        owners = repeats * len(self.parts) + np.searchsorted(self.firsts, ids, "right") - 1
        for owner in np.unique(owners).tolist():
            (repeat, part), slots = divmod(owner, len(self.parts)), np.flatnonzero(owners == owner)
            yield self.parts[part], slots, ids[slots] - self.firsts[part], repeat

    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        examples: list[Any] = [None] * len(ids)
        for part, slots, own, repeat in self._by_part(ids):
            salted = int(np.random.default_rng([salt, repeat]).integers(1, 2**62)) if salt and repeat else salt
            for slot, example in zip(slots.tolist(), part.read(own, salted), strict=True):
                examples[slot] = example
        return examples

    def fetch(self, ids: np.ndarray) -> None:
        for part, _, own, _ in self._by_part(ids):
            part.fetch(own)

    def collate(self, examples: list[Any]) -> Arrays:
        return self.parts[0].collate(examples)

    def lengths_of(self, ids: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(ids), np.int64)
        for part, slots, own, _ in self._by_part(ids):
            lengths[slots] = part.lengths_of(own)
        return lengths

    def total_length(self) -> int:
        return sum(part.total_length() for part in self.parts)

    def max_length(self) -> int:
        return max(part.max_length() for part in self.parts)

    def windows(self, first: int = 0) -> Iterator[tuple[int, Examples]]:
        for part, own in zip(self.parts, self.firsts.tolist(), strict=False):
            yield from part.windows(first + own)

    def map_windows(self, change: Callable[[Examples, int], Examples], first: int = 0) -> Examples:
        pairs = zip(self.parts, self.firsts.tolist(), strict=False)
        return replace(self, parts=[part.map_windows(change, first + own) for part, own in pairs])

    def subset(self, ids: np.ndarray) -> Examples:
        """The chosen examples, reordered part by part."""
        return Joined([part.subset(own) for part, _, own, _ in self._by_part(ids)])

    def sample(self, count: int | None) -> Examples:
        """Takes the first parts, as each part is spread over all the data."""
        if count is None or count >= len(self):
            return self
        *whole, last = self.parts[: int(np.searchsorted(self.firsts, count))]
        rest = last.sample(count - int(self.firsts[len(whole)]))
        return Joined([*whole, rest]) if whole else rest


@dataclass(frozen=True)
class Corpus:
    train: Examples
    val: Examples | None
    assets: str
    """A folder from `Indexer.share` with all that the model takes from the data: a tokenizer, a normalisation."""


def held_out(count: int, fraction: float) -> np.ndarray:
    """Which of `count` things are validation data: at least one if any is asked for, and never all."""
    chosen = np.zeros(count, bool)
    if fraction and count > 1:
        size = min(max(1, round(count * fraction)), count - 1)
        chosen[np.random.default_rng(SPLIT_SEED).permutation(count)[:size]] = True
    return chosen


def held_out_groups(groups: np.ndarray, fraction: float) -> np.ndarray:
    names, members = np.unique(groups, return_inverse=True)
    return np.asarray(held_out(len(names), fraction)[members])


def split(examples: Examples, fraction: float, groups: np.ndarray | None = None) -> tuple[Examples, Examples | None]:
    """Training and validation examples. Examples of one group, such as a document's pieces, stay together."""
    return split_by(
        examples, held_out(len(examples), fraction) if groups is None else held_out_groups(groups, fraction)
    )


def split_by(examples: Examples, val: np.ndarray) -> tuple[Examples, Examples | None]:
    """Training and validation examples, by a mask of the latter."""
    if not val.any():
        return examples, None
    return examples.subset(np.flatnonzero(~val)), examples.subset(np.flatnonzero(val))
