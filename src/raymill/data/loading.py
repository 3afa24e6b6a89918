"""From the plan to one worker's micro-batches. Both engines run this code; they differ in where."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import numpy as np

from raymill.data import read_cache, spans
from raymill.data.examples import Arrays, Examples
from raymill.data.plan import Steps, deal, runs_of
from raymill.errors import InputError

_PREFETCHED_CHUNKS = 2
_CHUNK_EXAMPLES = 2048
_CHUNK_BYTES = 8 << 20
_CHUNK_SECONDS = 0.25
_EXAMPLES_AHEAD, _FETCHED_AT_ONCE = 1 << 15, 4096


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


class _ReadAhead:
    """Brings the examples of later steps into the node's cache. It looks as far ahead as it has come, up to a limit."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._first: int | None = None
        self._reached = self._goal = 0

    def __reduce__(self) -> Any:
        return _ReadAhead, ()

    def after(self, loader: "Loader", steps: range, examples_per_step: int) -> None:
        self._first = steps.start if self._first is None else self._first
        reach = min(steps.stop - self._first, -(-_EXAMPLES_AHEAD // examples_per_step))
        self._reached, self._goal = max(self._reached, steps.stop), min(steps.stop + reach, loader.last_step)
        if self._reached < self._goal and not (self._thread and self._thread.is_alive()):
            size = -(-_FETCHED_AT_ONCE // examples_per_step)
            self._thread = threading.Thread(target=self._run, args=(loader, size), name="raymill-fetch", daemon=True)
            self._thread.start()

    def _run(self, loader: "Loader", size: int) -> None:
        with suppress(OSError, RuntimeError):  # the read itself reports it; the latter is Python's exit
            while steps := range(self._reached, min(self._reached + size, self._goal)):
                self._reached = steps.stop
                loader.fetch(steps)


@dataclass(frozen=True)
class Loader:
    examples: Examples
    plan: Steps
    micro_batch_size: int
    rank: int = 0
    workers: int = 1
    training: bool = True
    nodes: int = 1  # that read
    last_step: int = 0  # up to which it may read ahead
    _ahead: _ReadAhead = field(default_factory=_ReadAhead, init=False)

    def fetch(self, steps: range) -> None:
        """Fetches these steps' examples for all workers, as the workers of a node read from the same extents."""
        spans.nodes.set(self.nodes)
        with suppress(InputError):  # `load` reports it
            if rows := [row for step in steps for row in self.plan.rows(step)]:
                self.examples.fetch(np.concatenate(rows))

    def load(self, steps: range, again: bool = True) -> Chunk:
        spans.nodes.set(self.nodes)
        try:
            found = list(self._load(steps))
            if found and read_cache.used:
                self._ahead.after(self, steps, found[0].examples)
            return list(found)
        except InputError as error:
            if read_cache.used and again:  # it may hold what was fetched of a changed file, which is now put right
                read_cache.trim(0)
                return self.load(steps, again=False)
            if len(steps) == 1:
                return [error]
        loaded: Chunk = []
        for step in steps:
            loaded += self.load(range(step, step + 1), again=False)
            if isinstance(loaded[-1], InputError):
                break
        return loaded

    def _load(self, steps: range) -> Iterator[Step]:
        start = steps.start
        while start < steps.stop:
            stop = min(steps.stop, (start // self.plan.steps_per_epoch + 1) * self.plan.steps_per_epoch)
            planned = [self.plan.rows(step) for step in range(start, stop)]
            members = list(map(np.concatenate, planned))
            lengths = self.examples.lengths_of(np.concatenate(members)).astype(np.int64)
            each = (lengths[first:end] for first, end in pairwise(accumulate(map(len, members), initial=0)))
            shares = list(map(self._share, planned, members, each))
            ids = np.concatenate([ids for passes, *_ in shares for ids in passes])
            decoded = iter(self.examples.read(ids, self.plan.salt(start) if self.training else 0))
            for number, (passes, real, examples, tokens) in enumerate(shares, start):
                batches = [self.examples.collate(list(islice(decoded, len(ids)))) for ids in passes]
                yield Step(number, batches, real, examples, tokens)
            start = stop

    def _share(
        self, rows: list[np.ndarray], ids: np.ndarray, lengths: np.ndarray
    ) -> tuple[list[np.ndarray], int, int, int]:
        """The examples of each of this worker's micro-batches, and the other fields of its `Step`."""
        starts = np.array([*accumulate(map(len, rows), initial=0)])
        tokens = np.add.reduceat(lengths, starts[:-1])
        mine = deal(tokens, self.workers)[self.rank]
        count = -(-len(rows) // (self.workers * self.micro_batch_size))
        parts = [part for part in (np.array_split(mine, count) if count > 1 else [mine]) if len(part)]
        places = [runs_of(starts[part], starts[part + 1]) for part in parts]
        passes = [ids[members[np.argsort(-lengths[members], kind="stable")]] for members in places]
        filler = ids[[lengths.argmin()]]
        return passes + [filler] * (count - len(passes)), len(passes), len(ids), int(tokens.sum())


# Loads each of these ranges of steps as one chunk, and gives them in order.
type Reader = Callable[[Loader, list[range]], Iterable[Chunk]]


def _read_here(loader: Loader, parts: list[range]) -> Iterable[Chunk]:
    return map(loader.load, parts)


def _chunks(loader: Loader, steps: range, read: Reader) -> Iterator[Chunk]:
    """The first step is loaded alone. Its size decides how many of the others make a chunk."""
    loader.fetch(steps[:1])  # waiting for a store says nothing of the decoder's speed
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
    loader = replace(loader, last_step=steps.stop)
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
