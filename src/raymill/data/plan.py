"""Which examples each step trains on: a pure function of the lengths, the seed and the step's number.

The examples are cut into blocks, and the shuffled blocks are grouped into windows. Each epoch takes the windows in
a new order, and shuffles and packs the examples within each. A window's number of packs depends only on its lengths,
so every epoch has the same number of steps, and any step is found by building one window.

A row is what `train.batch_size` counts: a pack of examples or, without packing, one example.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raymill.data.packing import pack

BLOCK = 64
WINDOW_BLOCKS = 2048


@dataclass(frozen=True)
class _Window:
    ids: np.ndarray
    starts: np.ndarray  # row r is ids[starts[r] : starts[r + 1]]


def _runs(lengths: np.ndarray, groups: np.ndarray, capacity: int) -> np.ndarray | None:
    """Where each run of one group begins, and then the count of all. No run of several is larger than a pack."""
    begins, room = np.append(True, groups[1:] != groups[:-1]), 0
    for at in np.flatnonzero(~begins).tolist():
        room = (capacity - lengths[at - 1] if begins[at - 1] else room) - lengths[at]
        begins[at] = room < 0
    return None if begins.all() else np.flatnonzero(np.append(begins, True))


class Plan:
    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        seed: int,
        pack_length: int | None = None,
        max_steps_per_epoch: int | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        self.lengths, self.batch_size, self.seed, self.pack_length = lengths, batch_size, seed, pack_length
        # From here on, a run of examples that stay together counts as one.
        self._runs = _runs(lengths, groups, pack_length) if pack_length and groups is not None else None
        self._sizes = lengths if self._runs is None else np.add.reduceat(lengths, self._runs[:-1])
        blocks = self._random(0).permutation(-(-len(self._sizes) // BLOCK))
        self._blocks = np.array_split(blocks, -(-len(blocks) // WINDOW_BLOCKS))
        self._rows = np.array([self._row_of(self._members(window)).max() + 1 for window in range(len(self._blocks))])
        self.rows_per_epoch = int(self._rows.sum())
        self.steps_per_epoch = min(-(-self.rows_per_epoch // batch_size), max_steps_per_epoch or self.rows_per_epoch)
        self._built: tuple[tuple[int, int], _Window] | None = None
        self._ordered: tuple[int, np.ndarray, np.ndarray] | None = None

    @property
    def fill(self) -> float | None:
        """The share of the packs' room that holds tokens."""
        if self.pack_length is None:
            return None
        return float(np.minimum(self.lengths, self.pack_length).sum() / (self.rows_per_epoch * self.pack_length))

    def salt(self, step: int) -> int:
        """Differs by seed and epoch, and is never 0."""
        return int(self._random(3, step // self.steps_per_epoch).integers(1, 2**62))

    def rows(self, step: int) -> list[np.ndarray]:
        """The example numbers in each row of a step. Steps count from 0 and run on through the epochs."""
        epoch, position = divmod(step, self.steps_per_epoch)
        windows, firsts = self._window_order(epoch)
        row, stop = position * self.batch_size, min((position + 1) * self.batch_size, self.rows_per_epoch)
        rows: list[np.ndarray] = []
        while row < stop:
            place = int(np.searchsorted(firsts, row, "right")) - 1
            window = self._window(epoch, int(windows[place]))
            starts = window.starts[row - firsts[place] : stop - firsts[place] + 1].tolist()
            rows += [window.ids[start:end] for start, end in pairwise(starts)]
            row += len(starts) - 1
        if (runs := self._runs) is None:
            return rows
        return [np.concatenate([np.arange(runs[run], runs[run + 1]) for run in members]) for members in rows]

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=purpose))

    def _members(self, window: int) -> np.ndarray:
        ids = (self._blocks[window][:, None] * BLOCK + np.arange(BLOCK)).ravel()
        return ids[ids < len(self._sizes)]

    def _row_of(self, ids: np.ndarray) -> np.ndarray:
        return np.arange(len(ids)) if self.pack_length is None else pack(self._sizes[ids], self.pack_length)

    def _window_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        ordered = self._ordered
        if ordered is None or ordered[0] != epoch:
            windows = self._random(1, epoch).permutation(len(self._blocks))
            ordered = self._ordered = epoch, windows, np.cumsum(self._rows[windows]) - self._rows[windows]
        return ordered[1:]

    def _window(self, epoch: int, window: int) -> _Window:
        built = self._built
        if built is None or built[0] != (epoch, window):
            random = self._random(2, epoch, window)
            ids = random.permutation(self._members(window))
            row_of = random.permutation(self._rows[window])[self._row_of(ids)]
            starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
            built = self._built = (epoch, window), _Window(ids[np.argsort(row_of, kind="stable")], starts)
        return built[1]


def deal(tokens: np.ndarray, workers: int) -> list[np.ndarray]:
    """Which rows each worker takes, longest first. Dealing back and forth evens out both rows and tokens."""
    order = np.argsort(-tokens, kind="stable")
    turn = np.arange(len(tokens)) % (2 * workers)
    taker = np.minimum(turn, 2 * workers - 1 - turn)
    return [order[taker == worker] for worker in range(workers)]
