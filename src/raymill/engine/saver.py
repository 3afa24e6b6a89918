"""Writes checkpoints behind the training."""

import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch import Tensor

from raymill.engine import checkpoints, ownership
from raymill.engine.checkpoints import METRICS, STATE, Checkpoint
from raymill.engine.job import Job
from raymill.engine.learner import Learner
from raymill.engine.run_folder import RunFolder
from raymill.errors import InputError, RaymillError


class Saver:
    def __init__(self, job: Job, learner: Learner) -> None:
        self._job, self._learner, self._folder = job, learner, RunFolder(job.config.output)
        self._thread = ThreadPoolExecutor(1, "raymill-checkpoint")
        self._writing: Future[None] | None = None

    def save(self, state: Mapping[str, Any], metrics: bytes) -> None:
        """Training waits for a copy in memory, and for the write before if that is still going on."""
        self.wait()
        team, job = self._learner.team, self._job
        if team.leads or self._learner.sharded:
            progress = state["progress"]
            state = {**state, "fingerprint": job.fingerprint, "config": job.config.model_dump(mode="json")}
            others = {STATE: json.dumps(state | job.pins, indent=2).encode(), METRICS: metrics} if team.leads else {}
            pieces = checkpoints.snapshot(self._learner.state(), team.leads)
            self._writing = self._thread.submit(self._write, progress["step"], pieces, others, progress["best_step"])

    def _write(self, step: int, pieces: dict[str, Tensor], others: dict[str, bytes], best: int | None) -> None:
        team, checkpoint = self._learner.team, Checkpoint.of(self._folder.checkpoints, step)
        ownership.check_still_owned(self._folder.location, self._job.owner)
        try:
            checkpoint.write(pieces, others, team.rank, team.size if self._learner.sharded else 1)
        except OSError as error:
            if not self._learner.sharded:
                with suppress(OSError):  # without its manifest it is ignored anyway
                    checkpoint.delete()
            raise RaymillError(
                f"cannot write {checkpoint.location}: {error.strerror or error}. "
                "Earlier checkpoints are whole, and the same command resumes from the latest"
            ) from error
        if team.leads:
            self.prune(best)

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
