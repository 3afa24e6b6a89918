"""How every `prepare` command runs. Each shard appears whole, so the same command goes on after any stop."""

import datetime
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from raymill import storage
from raymill.errors import Interrupted, notify
from raymill.run import lock

_LINE_SECONDS = 10


class Preparation(ABC):
    """Turns `total` units of raw material, such as texts, into the files `shards` under `output`."""

    unit: str
    total: int
    output: str
    shards: list[str]

    @abstractmethod
    def check_output(self) -> None:
        """Refuses a folder with files that would be lost or mixed in. It writes nothing."""

    @abstractmethod
    def begin(self) -> int:
        """Notes in the folder that work has begun, and returns how many units are known to be done."""

    @abstractmethod
    def make_shards(self) -> Generator[int]:
        """Writes those that are missing, and yields the number of units in each piece of work as it ends."""

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Writes the manifest that marks the data as complete, and returns what the command reports."""

    def run(self) -> dict[str, Any]:
        self.check_output()  # before the lock, which is a file in the folder
        with lock.hold(self.output, "--output"):
            for folder in set(map(storage.parent, self.shards)):
                storage.remove_partial_files(folder)
            if done := self.begin():
                notify(f"{done:,} of {self.total:,} {self.unit} are done already")
            try:
                if done < self.total:
                    with closing(self.make_shards()) as counts:
                        _show_progress(counts, done, self.total, self.unit)
            except KeyboardInterrupt:
                raise Interrupted("stopped; the same command goes on from there") from None
            return self.finish()


def _show_progress(counts: Iterable[int], done: int, total: int, unit: str) -> None:
    """A bar on a terminal, and plain lines in a log."""
    console, columns = Console(stderr=True, highlight=False), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task, before = bar.add_task(unit, total=total, completed=done), done
        began = printed_at = time.monotonic()
        for count in counts:
            done, now = done + count, time.monotonic()
            bar.update(task, completed=done)
            if not console.is_terminal and (done == total or now > printed_at + _LINE_SECONDS):
                pace, printed_at = (done - before) / (now - began), now
                left = datetime.timedelta(seconds=round((total - done) / pace))
                console.print(f"{unit} {done}/{total}  {pace:,.{0 if pace > 10 else 2}f} {unit}/s  {left} left")
