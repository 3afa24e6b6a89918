"""Writes checkpoints behind the training."""

import json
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


class CheckpointWriter:
    def __init__(self, job: Job, trainer: TrainStep) -> None:
        self._job, self._trainer, self._folder = job, trainer, RunFolder(job.config.output)
        self._thread = ThreadPoolExecutor(1, "raymill-checkpoint")
        self._writing: Future[None] | None = None

    def save(self, state: Mapping[str, Any], metrics: bytes) -> None:
        """Training waits for a copy in memory, and for the write before if that is still going on."""
        self.wait()
        world, job = self._trainer.world, self._job
        if world.is_main or self._trainer.sharded:
            progress = state["progress"]
            state = {**state, "fingerprint": job.fingerprint, "config": job.config.model_dump(mode="json")}
            others = {STATE: json.dumps(state | job.pins, indent=2).encode(), METRICS: metrics} if world.is_main else {}
            pieces = checkpoints.snapshot(self._trainer.state(), world.is_main)
            self._writing = self._thread.submit(self._write, progress["step"], pieces, others, progress["best_step"])

    def _write(self, step: int, pieces: dict[str, Tensor], others: dict[str, bytes], best: int | None) -> None:
        world, checkpoint = self._trainer.world, Checkpoint.of(self._folder.checkpoints, step)
        ownership.check_still_owned(self._folder.location, self._job.owner)
        try:
            checkpoint.write(pieces, others, world.rank, world.size if self._trainer.sharded else 1)
        except OSError as error:
            if not self._trainer.sharded:
                with suppress(OSError):  # without its manifest it is ignored anyway
                    checkpoint.delete()
            raise RaymillError(
                f"cannot write {checkpoint.location}: {error.strerror or error}. "
                "Earlier checkpoints are whole, and the same command resumes from the latest"
            ) from error
        if world.is_main:
            self.prune(best)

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
