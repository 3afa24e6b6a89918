"""Which examples each step trains on: a pure function of the lengths, the seed and the step's number.

The examples lie in windows. Each epoch takes the windows in a new order, and shuffles and packs the examples within
each. A window's number of packs depends only on its lengths, so every epoch has the same number of steps, and any step
is found by building one window.

A row is what `train.batch_size` counts: a pack of examples or, without packing, one example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from raymill.data.examples import Examples, Joined
from raymill.data.packing import pack

BLOCK = 64
WINDOW_BLOCKS = 2048


@dataclass(frozen=True)
class Window:
    ids: np.ndarray
    starts: np.ndarray  # row r is ids[starts[r] : starts[r + 1]]
    tokens: np.ndarray  # of each row

    def rows(self, start: int, stop: int) -> list[np.ndarray]:
        return [self.ids[first:end] for first, end in pairwise(self.starts[start : stop + 1].tolist())]


def _random(seed: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=purpose))


def runs_of(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The numbers from each start up to its stop."""
    ends = np.cumsum(stops - starts)
    return np.repeat(stops - ends, stops - starts) + np.arange(ends[-1])


def _runs(lengths: np.ndarray, groups: np.ndarray, capacity: int) -> np.ndarray | None:
    """Where each run of one group begins, and then the count of all. No run of several is larger than a pack."""
    begins, room = np.append(True, groups[1:] != groups[:-1]), 0
    for at in np.flatnonzero(~begins).tolist():
        room = (capacity - lengths[at - 1] if begins[at - 1] else room) - lengths[at]
        begins[at] = room < 0
    return None if begins.all() else np.flatnonzero(np.append(begins, True))


class Steps(ABC):
    """Cuts each epoch's rows into steps. Threads may share it."""

    fill: float | None
    """The share of the packs' room that holds tokens."""

    def __init__(self, rows_per_epoch: int, batch_size: int, seed: int, max_steps_per_epoch: int | None) -> None:
        self.rows_per_epoch, self.batch_size, self.seed = rows_per_epoch, batch_size, seed
        self.steps_per_epoch = min(-(-rows_per_epoch // batch_size), max_steps_per_epoch or rows_per_epoch)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(value, "cache_clear")}

    def salt(self, step: int) -> int:
        """Differs by seed and epoch, and is never 0."""
        return int(_random(self.seed, 3, step // self.steps_per_epoch).integers(1, 2**62))

    def rows(self, step: int) -> list[np.ndarray]:
        """The example numbers in each row of a step. Steps count from 0 and run on through the epochs."""
        epoch, position = divmod(step, self.steps_per_epoch)
        row = position * self.batch_size
        return self.between(epoch, row, min(row + self.batch_size, self.rows_per_epoch))

    @abstractmethod
    def between(self, epoch: int, start: int, stop: int) -> list[np.ndarray]: ...

    @property
    @abstractmethod
    def tokens_per_epoch(self) -> int: ...


class SourcePlan(Steps):
    """The steps of one source, which is shuffled and packed a window at a time."""

    window_rows: np.ndarray
    window_tokens: np.ndarray

    @abstractmethod
    def _build(self, epoch: int, number: int) -> Window: ...

    @cached_property
    def window(self) -> Callable[[int, int], Window]:
        return lru_cache(2)(self._build)

    def _order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        numbers = _random(self.seed, 1, epoch).permutation(len(self.window_rows))
        return numbers, np.cumsum(self.window_rows[numbers]) - self.window_rows[numbers]

    @cached_property
    def order(self) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
        """An epoch's windows, and the first row of each."""
        return lru_cache(2)(self._order)

    @property
    def tokens_per_epoch(self) -> int:
        return int(self.window_tokens.sum())

    def between(self, epoch: int, start: int, stop: int) -> list[np.ndarray]:
        (numbers, firsts), rows = self.order(epoch), list[np.ndarray]()
        while (row := start + len(rows)) < stop:
            place = int(np.searchsorted(firsts, row, "right")) - 1
            rows += self.window(epoch, int(numbers[place])).rows(row - firsts[place], stop - firsts[place])
        return rows


class _Packer:
    """Shuffles and packs lengths in memory. They are cut into blocks, and the shuffled blocks make up windows."""

    def __init__(self, lengths: np.ndarray, seed: int, pack_length: int | None, groups: np.ndarray | None) -> None:
        self.seed, self.pack_length = seed, pack_length
        # From here on, a run of examples that stay together counts as one.
        self._runs = _runs(lengths, groups, pack_length) if pack_length and groups is not None else None
        self._sizes = lengths if self._runs is None else np.add.reduceat(lengths, self._runs[:-1])
        blocks = _random(seed, 0).permutation(-(-len(self._sizes) // BLOCK))
        self._blocks = np.array_split(blocks, -(-len(blocks) // WINDOW_BLOCKS))

    def _members(self, window: int) -> np.ndarray:
        ids = (self._blocks[window][:, None] * BLOCK + np.arange(BLOCK)).ravel()
        return ids[ids < len(self._sizes)]

    def measures(self) -> np.ndarray:
        """For each window: its rows, its tokens, and those of them that lie within the packs' room."""
        return np.array([self._measure(self._sizes[self._members(window)]) for window in range(len(self._blocks))])

    def _measure(self, sizes: np.ndarray) -> tuple[int, int, int]:
        if not self.pack_length:
            return len(sizes), sizes.sum(), 0
        return pack(sizes, self.pack_length).max() + 1, sizes.sum(), np.minimum(sizes, self.pack_length).sum()

    def window(self, epoch: int, number: int) -> Window:
        random = _random(self.seed, 2, epoch, number)
        ids = random.permutation(self._members(number))
        sizes = self._sizes[ids]
        packs = pack(sizes, self.pack_length) if self.pack_length else np.arange(len(ids))
        row_of = random.permutation(packs.max() + 1)[packs]
        starts, tokens = np.append(0, np.cumsum(np.bincount(row_of))), np.bincount(row_of, sizes)
        ids = ids[np.argsort(row_of, kind="stable")]
        if self._runs is None:
            return Window(ids, starts, tokens)
        firsts = np.append(0, np.cumsum(self._runs[ids + 1] - self._runs[ids]))
        return Window(runs_of(self._runs[ids], self._runs[ids + 1]), firsts[starts], tokens)


class Plan(SourcePlan):
    """The steps of examples whose lengths are in memory."""

    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        seed: int,
        pack_length: int | None = None,
        max_steps_per_epoch: int | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        self.lengths, self.pack_length = lengths, pack_length
        self._packer = _Packer(lengths, seed, pack_length, groups)
        self.window_rows, self.window_tokens, packed = self._packer.measures().T
        super().__init__(int(self.window_rows.sum()), batch_size, seed, max_steps_per_epoch)
        self.fill = float(packed.sum() / (self.rows_per_epoch * pack_length)) if pack_length else None

    def _build(self, epoch: int, number: int) -> Window:
        return self._packer.window(epoch, number)


def plan_of(examples: Examples, batch_size: int, seed: int, max_steps_per_epoch: int | None = None) -> Plan:
    return Plan(examples.lengths, batch_size, seed, examples.pack_length, max_steps_per_epoch, examples.groups)


def measure(window: Examples) -> tuple[int, int]:
    """What `WindowPlan` must know of each window beforehand. It does not depend on the seed."""
    rows, _, packed = _Packer(window.lengths, 0, window.pack_length, window.groups).measures().sum(0).tolist()
    return rows, packed


class WindowPlan(SourcePlan):
    """The steps of examples whose index is on disk, in parts that are each no larger than a window."""

    def __init__(
        self, examples: Joined, measures: np.ndarray, batch_size: int, seed: int, max_steps_per_epoch: int | None
    ) -> None:
        self._examples, (self.window_rows, packed) = examples, measures.T
        self.window_tokens = np.array([part.total_length() for part in examples.parts])
        super().__init__(int(self.window_rows.sum()), batch_size, seed, max_steps_per_epoch)
        room = examples.parts[0].pack_length
        self.fill = float(packed.sum() / (self.rows_per_epoch * room)) if room else None

    def _build(self, epoch: int, number: int) -> Window:
        seed = int(_random(self.seed, 2, epoch, number).integers(2**62))
        part = self._examples.parts[number]
        window = _Packer(part.lengths, seed, part.pack_length, part.groups).window(0, 0)
        return Window(window.ids + self._examples.firsts[number], window.starts, window.tokens)


def deal(tokens: np.ndarray, workers: int) -> list[np.ndarray]:
    """Which rows each worker takes, longest first. Dealing back and forth evens out both rows and tokens."""
    order = np.argsort(-tokens, kind="stable")
    turn = np.arange(len(tokens)) % (2 * workers)
    taker = np.minimum(turn, 2 * workers - 1 - turn)
    return [order[taker == worker] for worker in range(workers)]
