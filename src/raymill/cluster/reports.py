"""`ray.train.report` at evaluations and checkpoints. It is a barrier that can take seconds, so a thread calls it."""

import os
import shutil
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import ray.train

from raymill import storage
from raymill.engine.callback import Callback, Report
from raymill.engine.run_state import Run
from raymill.run import snapshots
from raymill.run.checkpoints import Checkpoint
from raymill.run.folder import RunFolder

# Ray Train takes one report in this time. Beyond such a backlog reports are left out, so that a run's end never waits long.
_SECONDS_A_REPORT, _BACKLOG = 0.5, 20
_OTHER_WRITERS_SECONDS = 600


def final_metrics(summary: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    values = {name: value for name, value in summary.items() if isinstance(value, int | float | str)}
    return values | {"step": summary.get("steps"), "output": folder.location}


class TrainReports(Callback):
    """It comes last, in every worker: all make the same calls, and the main one's have the content."""

    def __init__(self, folder: RunFolder, with_checkpoints: bool) -> None:
        self._folder, self._with_checkpoints = folder, with_checkpoints
        self._staging = tempfile.mkdtemp() if storage.is_remote(folder.location) else folder / ".ray-checkpoints"
        self._thread, self._sent = ThreadPoolExecutor(1, "raymill-reports"), list[Future[None]]()
        self._row: dict[str, Any] = {}
        self._free_at = 0.0  # on the run's clock

    def on_report(self, report: Report) -> None:
        for row in report.rows[-1:]:
            self._row = (self._row if row["step"] == self._row.get("step") else {}) | row

    def on_step(self, run: Run) -> None:
        saved = self._with_checkpoints and run.saved_step == run.step
        due = saved or run.progress.evaluated_step == run.step
        if due and self._free_at < run.clock + _BACKLOG * _SECONDS_A_REPORT:
            self._free_at = max(self._free_at, run.clock) + _SECONDS_A_REPORT
            self._send(self._row, run.after_saving(partial(self._stage, run.step)) if saved and run.is_main else None)

    def on_end(self, run: Run) -> None:
        metrics = self._row | final_metrics(run.summary, self._folder) if run.summary else {}
        self._send(metrics, run.after_saving(self._stage) if self._with_checkpoints and run.is_main else None)
        self._sent[-1].result()
        if run.is_main:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _stage(self, step: int | None = None) -> str | None:
        """Links the files, before the run can prune them."""
        deadline = time.monotonic() + _OTHER_WRITERS_SECONDS
        while step and not (checkpoint := Checkpoint.of(self._folder.checkpoints, step)).files():
            if time.monotonic() > deadline or not storage.exists(checkpoint.location):
                return None
            time.sleep(0.05)
        shutil.rmtree(target := os.path.join(self._staging, str(step)), ignore_errors=True)
        snapshots.write(self._folder, target, step)
        return target

    def _send(self, metrics: dict[str, Any], staged: "Future[str | None] | None") -> None:
        def report() -> None:
            for earlier in before:
                earlier.result()  # a failure is passed on, to where the run sees it
            folder = staged and staged.result()
            checkpoint = ray.train.Checkpoint.from_directory(folder) if folder else None
            ray.train.report(metrics, checkpoint, delete_local_checkpoint_after_upload=True)

        before = self._sent[-1:]
        if before and before[0].done():
            before[0].result()
        self._sent = [self._thread.submit(report)]
