"""What a recipe tells the engine about its data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

type Arrays = dict[str, np.ndarray]

# Splits and subsets use this seed, so that runs with different seeds are validated on the same examples.
_SPLIT_SEED = 0x5EED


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

    def subset(self, ids: np.ndarray) -> "Examples":
        return _Subset(self, ids)

    def sample(self, count: int | None) -> "Examples":
        """A fixed random subset of at most `count`, in the original order."""
        if count is None or count >= len(self):
            return self
        return self.subset(np.sort(np.random.default_rng(_SPLIT_SEED).permutation(len(self))[:count]))


class _Subset(Examples):
    def __init__(self, whole: Examples, ids: np.ndarray) -> None:
        self.whole, self.ids = whole, ids
        self.lengths = whole.lengths[ids]
        self.pack_length = whole.pack_length
        self.groups = None if whole.groups is None else whole.groups[ids]

    def read(self, ids: np.ndarray, salt: int) -> list[Any]:
        return self.whole.read(self.ids[ids], salt)

    def collate(self, examples: list[Any]) -> Arrays:
        return self.whole.collate(examples)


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
        chosen[np.random.default_rng(_SPLIT_SEED).permutation(count)[:size]] = True
    return chosen


def held_out_groups(groups: np.ndarray, fraction: float) -> np.ndarray:
    names, members = np.unique(groups, return_inverse=True)
    return np.asarray(held_out(len(names), fraction)[members])


def split(examples: Examples, fraction: float, groups: np.ndarray | None = None) -> tuple[Examples, Examples | None]:
    """Training and validation examples. Examples of one group, such as a document's pieces, stay together."""
    val = held_out(len(examples), fraction) if groups is None else held_out_groups(groups, fraction)
    if not val.any():
        return examples, None
    return examples.subset(np.flatnonzero(~val)), examples.subset(np.flatnonzero(val))
