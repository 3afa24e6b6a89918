"""Writes checkpoints behind the training. Each worker writes a share."""

import json
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch import Tensor

from raymill.engine.job import Job
from raymill.engine.train_step import TrainStep
from raymill.errors import InputError, RaymillError
from raymill.run import checkpoints
from raymill.run import lock as ownership
from raymill.run.checkpoints import METRICS, STATE, Checkpoint
from raymill.run.folder import RunFolder

# Each writer costs requests, so beyond eight of them each must have this much to write.
_WRITERS_AT_ANY_SIZE, _LEAST_BYTES = 8, 16 << 20
# A second of writing in the background counts as this much of a second for which training stands still.
_WEIGHT_OF_WRITING = 0.1


class CheckpointWriter:
    def __init__(self, job: Job, trainer: TrainStep) -> None:
        self._job, self._trainer, self._folder = job, trainer, RunFolder(job.config.output)
        self._thread = ThreadPoolExecutor(1, "raymill-checkpoint")
        self._writing: Future[None] | None = None
        self._attempt = trainer.world.gather(uuid.uuid4().hex)[0]
        self._copying = self._began = self._earlier_cost = 0.0
        self._ended: float | None = None

    def cost(self) -> tuple[float, float]:
        """Seconds of training that the latest checkpoint has cost this worker so far, and that all of them have."""
        latest = self._copying + _WEIGHT_OF_WRITING * ((self._ended or time.monotonic()) - self._began)
        latest = latest if self._began else 0.0
        return latest, self._earlier_cost + latest

    def _shares(self, state: dict[str, Tensor]) -> tuple[int, dict[str, range]]:
        """The number of writers, and this one's rows of what is the same on all."""
        world = self._trainer.world
        if self._trainer.sharded:
            return world.size, {}
        # Buffers differ between workers, and DDP goes by the main one's.
        same = {name: tensor for name, tensor in state.items() if tensor.requires_grad or not name.startswith("model/")}
        worthwhile = sum(tensor.nbytes for tensor in same.values()) // _LEAST_BYTES
        writers = min(world.size, max(_WRITERS_AT_ANY_SIZE, worthwhile))
        return writers, checkpoints.share(same, world.rank, writers)

    def save(self, state: Mapping[str, Any], metrics: bytes) -> None:
        """Training waits for a copy in memory, and for the write before if that is still going on."""
        asked = time.monotonic()
        self.wait()
        world, job, free = self._trainer.world, self._job, time.monotonic()
        writers, rows = self._shares(tensors := self._trainer.state())
        if world.rank >= writers:
            return
        progress = state["progress"]
        state = {**state, "fingerprint": job.fingerprint, "config": job.config.model_dump(mode="json")}
        others = {STATE: json.dumps(state | job.pins, indent=2).encode(), METRICS: metrics} if world.is_main else {}
        pieces = checkpoints.snapshot(tensors, world.is_main, rows)
        self._earlier_cost = self.cost()[1] + free - asked
        self._copying, self._began, self._ended = time.monotonic() - free, time.monotonic(), None
        self._writing = self._thread.submit(self._write, progress, pieces, others, writers)

    def _write(
        self, progress: dict[str, Any], pieces: dict[str, Tensor], others: dict[str, bytes], writers: int
    ) -> None:
        checkpoint = Checkpoint.of(self._folder.checkpoints, progress["step"])
        ownership.check_still_owned(self._folder.location, self._job.owner)
        try:
            checkpoint.write(pieces, others, self._trainer.world.rank, writers, self._attempt)
        except OSError as error:
            if writers == 1:
                with suppress(OSError):  # without its manifest it is ignored anyway
                    checkpoint.delete()
            raise RaymillError(
                f"cannot write {checkpoint.location}: {error.strerror or error}. "
                "Earlier checkpoints are whole, and the same command resumes from the latest"
            ) from error
        with suppress(OSError):
            if writers == 1 or len(checkpoint.manifests()) >= writers:  # whoever ends last
                self.prune(progress["best_step"])
        self._ended = time.monotonic()

    def then[T](self, call: Callable[[], T]) -> Future[T]:
        """Runs after the write in progress, and before a later one can prune that checkpoint."""
        return self._thread.submit(call)

    def prune(self, best: int | None) -> None:
        with suppress(OSError, InputError):  # the next checkpoint tries again
            checkpoints.prune(self._folder.checkpoints, self._job.config.train.keep_checkpoints, best)

    def check(self) -> None:
        """Raises the failure of a write that has ended."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
