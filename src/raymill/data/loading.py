"""From the plan to one worker's micro-batches. Both engines run this code; they differ in where."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.data.plan import Plan, deal
from raymill.errors import InputError

_PREFETCHED_CHUNKS = 2
_CHUNK_EXAMPLES = 2048
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Step[B]:
    """One worker's share of a step."""

    number: int
    micro_batches: list[B]
    real: int  # micro-batches after these count for nothing: they keep the worker in the others' collectives
    examples: int  # over all workers
    tokens: int  # over all workers


# A read that failed takes the place of its step, so that all steps before it are still trained.
type Loaded = Step[Arrays] | InputError
type Stream = Generator[Loaded]


@dataclass(frozen=True)
class Loader:
    examples: Examples
    plan: Plan
    micro_batch_size: int
    rank: int = 0
    workers: int = 1
    training: bool = True

    def load(self, steps: range) -> list[Loaded]:
        try:
            return list(self._load(steps))
        except InputError as error:
            if len(steps) == 1:
                return [error]
        loaded: list[Loaded] = []
        for step in steps:
            loaded += self.load(range(step, step + 1))
            if isinstance(loaded[-1], InputError):
                break
        return loaded

    def chunk_steps(self, first: Step) -> int:
        """How many steps like this one are worth reading together."""
        size = sum(array.nbytes for arrays in first.micro_batches for array in arrays.values())
        return max(1, min(_CHUNK_BYTES // max(size, 1), _CHUNK_EXAMPLES * self.workers // first.examples))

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
        rows, lengths = self.plan.rows(step), self.plan.lengths
        ids, sizes = np.concatenate(rows), np.array([len(row) for row in rows])
        tokens = np.add.reduceat(lengths[ids].astype(np.int64), np.cumsum(sizes) - sizes)
        mine = deal(tokens, self.workers)[self.rank]
        count = -(-len(rows) // (self.workers * self.micro_batch_size))
        passes = [np.concatenate([rows[row] for row in part]) for part in np.array_split(mine, count) if len(part)]
        passes = [members[np.argsort(-lengths[members], kind="stable")] for members in passes]
        filler = ids[[lengths[ids].argmin()]]
        return passes + [filler] * (count - len(passes)), len(passes), len(ids), int(tokens.sum())


def chunks(steps: range, size: int) -> Iterator[range]:
    return (steps[at : at + size] for at in range(0, len(steps), size))


def prefetch(loader: Loader, steps: range) -> Stream:
    """The steps in order, read ahead by a thread."""
    if not steps:
        return
    (first,) = loader.load(steps[:1])
    if isinstance(first, InputError):
        yield first
        return
    with ThreadPoolExecutor(1, "raymill-reader") as reader:
        loads = (reader.submit(loader.load, chunk) for chunk in chunks(steps[1:], loader.chunk_steps(first)))
        ahead = deque(islice(loads, _PREFETCHED_CHUNKS))
        yield first
        while ahead:
            ahead.extend(islice(loads, 1))
            yield from ahead.popleft().result()


def ahead[T](results: Iterator[T]) -> Generator[T]:
    """Each result is made by a thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "raymill-staging") as thread:
        coming = thread.submit(next, results, None)
        while (result := coming.result()) is not None:
            coming = thread.submit(next, results, None)
            yield result
