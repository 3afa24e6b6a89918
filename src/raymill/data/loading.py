"""From the plan to one worker's micro-batches. Both engines run this code; they differ in where."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.data.plan import Plan, deal
from raymill.errors import InputError

_PREFETCHED_CHUNKS = 2
_CHUNK_EXAMPLES = 2048
_CHUNK_BYTES = 8 << 20
_CHUNK_SECONDS = 0.25


@dataclass(frozen=True)
class Step[B]:
    """One worker's share of a step."""

    number: int
    micro_batches: list[B]
    real: int  # later micro-batches count for nothing, and only make all workers run equally many collectives
    examples: int  # over all workers
    tokens: int  # over all workers


# A read that failed takes the place of its step, so that all steps before it are still trained.
type Loaded = Step[Arrays] | InputError
type Chunk = list[Loaded]
type Stream = Generator[Loaded]


@dataclass(frozen=True)
class Loader:
    examples: Examples
    plan: Plan
    micro_batch_size: int
    rank: int = 0
    workers: int = 1
    training: bool = True

    def load(self, steps: range) -> Chunk:
        try:
            return list(self._load(steps))
        except InputError as error:
            if len(steps) == 1:
                return [error]
        loaded: Chunk = []
        for step in steps:
            loaded += self.load(range(step, step + 1))
            if isinstance(loaded[-1], InputError):
                break
        return loaded

    def _load(self, steps: range) -> Iterator[Step]:
        start = steps.start
        while start < steps.stop:
            stop = min(steps.stop, (start // self.plan.steps_per_epoch + 1) * self.plan.steps_per_epoch)
            shares = [self._share(step) for step in range(start, stop)]
            ids = np.concatenate([ids for passes, *_ in shares for ids in passes])
            decoded = iter(self.examples.read(ids, self.plan.salt(start) if self.training else 0))
            for number, (passes, real, examples, tokens) in enumerate(shares, start):
                batches = [self.examples.collate(list(islice(decoded, len(ids)))) for ids in passes]
                yield Step(number, batches, real, examples, tokens)
            start = stop

    def _share(self, step: int) -> tuple[list[np.ndarray], int, int, int]:
        """The examples of each of this worker's micro-batches, and the other fields of its `Step`."""
        rows, lengths = self.plan.rows(step), self.plan.lengths
        ids, sizes = np.concatenate(rows), np.array([len(row) for row in rows])
        tokens = np.add.reduceat(lengths[ids].astype(np.int64), np.cumsum(sizes) - sizes)
        mine = deal(tokens, self.workers)[self.rank]
        count = -(-len(rows) // (self.workers * self.micro_batch_size))
        passes = [np.concatenate([rows[row] for row in part]) for part in np.array_split(mine, count) if len(part)]
        passes = [members[np.argsort(-lengths[members], kind="stable")] for members in passes]
        filler = ids[[lengths[ids].argmin()]]
        return passes + [filler] * (count - len(passes)), len(passes), len(ids), int(tokens.sum())


# Loads each of these ranges of steps as one chunk, and gives them in order.
type Reader = Callable[[Loader, list[range]], Iterable[Chunk]]


def _read_here(loader: Loader, parts: list[range]) -> Iterable[Chunk]:
    return map(loader.load, parts)


def _chunks(loader: Loader, steps: range, read: Reader) -> Iterator[Chunk]:
    """The first step is loaded alone. Its size decides how many of the others make a chunk."""
    began, loaded = time.perf_counter(), loader.load(steps[:1])
    quick = int(_CHUNK_SECONDS / (time.perf_counter() - began))
    yield loaded
    if loaded and isinstance(first := loaded[0], Step):
        size = sum(array.nbytes for arrays in first.micro_batches for array in arrays.values())
        most = min(_CHUNK_BYTES // max(size, 1), _CHUNK_EXAMPLES * loader.workers // first.examples)
        # Training waits for a whole chunk, so those of a slow decoder start small, and grow as the readers get ahead.
        starts = [1]
        while starts[-1] < len(steps):
            starts.append(starts[-1] + max(1, min(most, max(quick, starts[-1] // 32))))
        yield from read(loader, [steps[start:stop] for start, stop in pairwise(starts)])


def prefetch(loader: Loader, steps: range, read: Reader = _read_here, wait: bool = True) -> Stream:
    """The steps in order, read ahead by a thread."""
    with closing(ahead(_chunks(loader, steps, read), _PREFETCHED_CHUNKS, wait)) as chunks:
        yield from chain.from_iterable(chunks)


def ahead[T](results: Iterator[T], count: int = 1, wait: bool = True) -> Generator[T]:
    """A thread makes the next `count` results while one is in use. With `wait`, closing this waits for the thread."""
    thread = ThreadPoolExecutor(1, "raymill-ahead")
    try:
        coming = deque(thread.submit(next, results, None) for _ in range(count))
        while (result := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, results, None))
            yield result
    finally:
        thread.shutdown(wait)
