"""How every `prepare` command runs. Each shard appears whole, so the same command goes on after any stop."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import pyarrow as pa

from raymill import storage
from raymill.cluster import on_cluster
from raymill.config import Scale
from raymill.config.loading import validate
from raymill.console import Meter, time_left
from raymill.errors import BadRecords, InputError, Interrupted, blame, notify
from raymill.formats.zips import is_litter
from raymill.run import lock


def scale_of(workers: int, engine: str, device: str) -> Scale:
    """Checks the options of a command that runs a model."""
    scale = validate(Scale, {"workers": workers, "engine": engine, "device": device})
    if workers > 1 and engine == "local":
        raise InputError(f"--workers is {workers}, but --engine local is one process")
    return scale


def map_on_ray(
    make: Callable[[str, int], Callable[[pa.Table], Any]], tables: Sequence[pa.Table], scale: Scale
) -> Generator[Any]:
    """What a pool of workers returns for the tables, in any order. `make` builds one for a device and threads."""
    from raymill.cluster import pool, resources, session
    from raymill.engine import hardware

    with ExitStack() as stack:
        with blame("--workers, --device"):
            if not on_cluster():
                hardware.check_room(scale.device, scale.workers)
            placement = resources.place(scale, stack.enter_context(session.connect(scale.workers)))
        yield from pool.map_in_actors(
            partial(make, placement.device, placement.threads), tables, scale.workers, placement
        )


def refuse_problems(problems: Sequence[str], skip: bool) -> None:
    """Lists the bad files, unless they are to be skipped."""
    if problems and not skip:
        for problem in problems[1:]:
            notify(f"bad: {problem}")
        raise InputError(f"{BadRecords(problems)}; --skip-bad leaves such files out")


def refuse_unless_empty(output: str) -> None:
    if storage.is_file(output) or not all(map(is_litter, storage.list_names(output))):
        raise InputError(f"--output: {output} exists and is not an empty folder")


def refuse_unless_shared(output: str, marker: str) -> None:
    """Checks that a worker sees `marker`, a file that the driver has written in `output`."""
    if not storage.exists(storage.join(output, marker)):
        raise InputError(f"--output: a worker cannot see {output}; choose a shared folder or a URI")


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
