"""What saving costs, on disk and on moto's S3: PYTHONPATH=$PWD/tests python -m benchmarks.saving [log] [checkpoint]"""

import json
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import boto3
import numpy as np
import regression
from clusters import BIN, free_port, s3_environment, server

import raymill
from raymill import storage
from raymill.cluster.session import connect
from raymill.run import metrics

STEPS, STEPS_A_WRITE, STEPS_AN_UPLOAD = 1_000_000, 100, 6000  # as at 200 steps a second


def timed(call: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    call()
    return clock() - began


def log(folder: Path, run: str) -> str:
    """The log of a million steps on a clock of its own, and then the report, in CPU time."""
    raymill.train(regression.values(folder, "", f"output={run}", "scale.engine=local"))
    rows, seconds, sent, move = metrics.MetricsLog(f"{run}/metrics.csv"), [], [0], storage.move_file
    losses = np.random.default_rng(0).normal(2, 0.1, STEPS + 1).tolist()

    def counted(file: Path, location: str) -> None:
        sent[0] += file.stat().st_size
        move(file, location)

    with mock.patch.object(metrics, "time") as clock, mock.patch.object(storage, "move_file", counted):
        for at in range(1, STEPS, STEPS_A_WRITE):
            new = [
                {"step": n, "train_loss": losses[n], "epoch": 1, "lr": 1 / n, "grad_norm": losses[-n]}
                | {"examples": 8 * n, "tokens": 4096 * n, "seconds": n / 200}
                for n in range(at, at + STEPS_A_WRITE)
            ]
            clock.monotonic = lambda at=at: 1 + 30 * at / STEPS_AN_UPLOAD
            began = time.thread_time()
            rows.add(new)
            rows.write()
            seconds.append(time.thread_time() - began)
    first, last = (1e6 * np.mean(tenth) / STEPS_A_WRITE for tenth in np.array_split(seconds, 10)[::9])
    end, report = (timed(call, time.process_time) for call in (lambda: rows.write(True), lambda: raymill.report([run])))
    return (
        f"a step {first:.1f} µs in the first tenth and {last:.1f} in the last; {sent[0] / 1e6:,.0f} MB as whole files; "
        f"{len(rows.content()) / 1e6:.1f} MB in a checkpoint; {end:.1f} s at the end; "
        f"report {report:.1f} s and {storage.stat(f'{run}/report.html').size / 1e6:.1f} MB"
    )


class TimesSaving(raymill.Callback):
    def on_step(self, run: Any) -> None:
        run.world.barrier()
        began = time.thread_time()
        pause = timed(run.save)
        copying, began = time.thread_time() - began, time.process_time()
        writing = timed(lambda: run.after_saving(bool).result())
        costs = run.world.maximum(pause, copying, writing, time.process_time() - began)
        run.log(dict(zip(("pause", "pause_cpu", "write", "write_cpu"), costs, strict=True)))


def checkpoint(folder: Path, run: str) -> str:
    """216 MB of weights and moments under DDP on two workers. Each figure is the slower worker's, and a median."""
    keys = f"output={run}", "scale.workers=2", "model.width=3000", "train.max_steps=7", "data.val_examples=0"
    raymill.train(regression.values(folder, "", *keys), callbacks=[TimesSaving()])
    columns = metrics.read_columns(f"{run}/metrics.csv")
    return json.dumps({name: round(statistics.median(columns[name]), 3) for name in list(columns)[-4:]})


if __name__ == "__main__":
    os.environ.update(s3_environment(port := free_port()))
    chosen = [each for each in (log, checkpoint) if each.__name__ in sys.argv or len(sys.argv) == 1]
    with server([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], port), connect(2):
        boto3.client("s3").create_bucket(Bucket="runs")
        for measure in chosen:
            with tempfile.TemporaryDirectory() as scratch:
                for place in (scratch, "s3://runs"):
                    result = measure(Path(scratch), f"{place}/{uuid.uuid4().hex}")
                    print(f"{measure.__name__}, {'S3' if storage.is_remote(place) else 'disk'}: {result}", flush=True)
