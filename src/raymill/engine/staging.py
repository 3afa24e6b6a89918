"""Host work for the next step, done while the GPU runs this one."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor


def ahead[A, B](items: Iterator[A], work: Callable[[A], B]) -> Generator[B]:
    """`work` of each item, done by a thread while the result before it is in use."""
    results = map(work, items)
    with ThreadPoolExecutor(1, "raymill-staging") as thread:
        coming = thread.submit(next, results, None)
        while (result := coming.result()) is not None:
            coming = thread.submit(next, results, None)
            yield result
