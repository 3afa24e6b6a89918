"""`ray.train.report` at evaluations and checkpoints. It is a barrier that can take seconds, so a thread calls it."""

import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import ray.train
import ray.train.torch

from raymill import storage
from raymill.cluster import private
from raymill.engine.callback import Callback, Report
from raymill.engine.run_state import Run
from raymill.run import snapshots
from raymill.run.checkpoints import Checkpoint
from raymill.run.folder import RunFolder

# Ray Train takes one report in this time. Beyond such a backlog some are left out, so that the end never waits long.
_SECONDS_A_REPORT, _BACKLOG = 0.5, 20
_OTHER_WRITERS_SECONDS = 600
_STAGING = ".ray-checkpoints"


def final_metrics(summary: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    values = {name: value for name, value in summary.items() if isinstance(value, int | float | str)}
    return values | {"step": summary.get("steps"), "output": folder.location}


class TrainReports(Callback):
    """It comes last, in every worker: all make the same calls, and the main one's have the content."""

    def __init__(self, folder: RunFolder, with_checkpoints: bool) -> None:
        self._folder, self._with_checkpoints = folder, with_checkpoints
        self._thread: ThreadPoolExecutor | None = None
        self._sent: Future[None] | None = None
        self._row: dict[str, Any] = {}
        self._free_at = 0.0  # on the run's clock

    def on_start(self, run: Run) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1, "raymill-reports")
        private.silence_reports()

    def on_report(self, report: Report) -> None:
        self._row = report.latest_row(self._row)

    def wait(self) -> None:
        if self._sent:
            self._sent.result()

    def on_step(self, run: Run) -> None:
        saved = self._with_checkpoints and run.saved_step == run.step
        due = saved or run.progress.evaluated_step == run.step
        if due and self._free_at < run.clock + _BACKLOG * _SECONDS_A_REPORT:
            self._free_at = max(self._free_at, run.clock) + _SECONDS_A_REPORT
            self._send(self._row, run.after_saving(partial(self._stage, run.step)) if saved and run.is_main else None)

    def on_end(self, run: Run) -> None:
        metrics = self._row | final_metrics(run.summary, self._folder) if run.summary else {}
        self._send(metrics, run.after_saving(self._stage) if self._with_checkpoints and run.is_main else None)
        self.wait()
        if run.is_main:
            storage.delete(self._folder / _STAGING)

    def _stage(self, step: int | None = None) -> str | None:
        """Links the files, before the run can prune them."""
        deadline = time.monotonic() + _OTHER_WRITERS_SECONDS
        while step and not (checkpoint := Checkpoint.of(self._folder.checkpoints, step)).files():
            if time.monotonic() > deadline or not storage.exists(checkpoint.location):
                return None
            time.sleep(0.05)
        remote = storage.is_remote(self._folder.location)
        storage.delete(target := tempfile.mkdtemp(prefix="raymill-") if remote else self._folder / f"{_STAGING}/{step}")
        snapshots.write(self._folder, target, step)
        return target

    def _send(self, metrics: dict[str, Any], staged: "Future[str | None] | None") -> None:
        def report() -> None:
            if earlier:
                earlier.result()  # a failure is passed on, to where the run sees it
            folder = staged and staged.result()
            checkpoint = ray.train.Checkpoint.from_directory(folder) if folder else None
            ray.train.report(metrics, checkpoint, delete_local_checkpoint_after_upload=True)

        if (earlier := self._sent) and earlier.done():
            earlier.result()
        assert self._thread
        self._sent = self._thread.submit(report)
