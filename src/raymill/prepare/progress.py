"""How a `prepare` command follows its shards. Each appears whole, so the same command goes on after any stop."""

import datetime
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from raymill.errors import Interrupted

_LINE_SECONDS = 10


def follow[T](results: Iterable[T], count: Callable[[T], int], done: int, total: int, unit: str) -> Iterator[T]:
    """Passes the results on, with a progress bar on a terminal and plain lines in a log."""
    console, columns = Console(stderr=True, highlight=False), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task, before = bar.add_task(unit, total=total, completed=done), done
        began = printed_at = time.monotonic()
        try:
            for result in results:
                done, now = done + count(result), time.monotonic()
                bar.update(task, completed=done)
                if not console.is_terminal and (done == total or now > printed_at + _LINE_SECONDS):
                    pace, printed_at = (done - before) / (now - began), now
                    left = datetime.timedelta(seconds=round((total - done) / pace))
                    console.print(f"{unit} {done}/{total}  {pace:,.{0 if pace > 10 else 2}f} {unit}/s  {left} left")
                yield result
        except KeyboardInterrupt:
            raise Interrupted("stopped; the same command goes on from there") from None
