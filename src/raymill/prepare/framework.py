"""How every `prepare` command runs. Each shard appears whole, so the same command goes on after any stop."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import Any

from raymill import storage
from raymill.console import Meter, time_left
from raymill.errors import Interrupted, notify
from raymill.run import lock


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
                    self._make_with_progress(done)
            except KeyboardInterrupt:
                raise Interrupted("stopped; the same command goes on from there") from None
            return self.finish()

    def _make_with_progress(self, done: int) -> None:
        began, made = time.monotonic(), 0
        with closing(Meter(self.unit)) as meter, closing(self.make_shards()) as counts:
            for count in counts:
                made += count
                pace = made / (time.monotonic() - began)
                left = time_left(self.total - done - made, pace)
                meter.show(done + made, self.total, f"{pace:,.{0 if pace > 10 else 2}f} {self.unit}/s  {left}")
