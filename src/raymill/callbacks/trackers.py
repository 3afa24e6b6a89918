"""The rows of metrics.csv, sent on to TensorBoard, Weights & Biases or MLflow."""

import math
import os
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, Self

import numpy as np

from raymill import storage
from raymill.config import Config
from raymill.config.loading import flatten
from raymill.engine.callback import Callback, Report
from raymill.errors import blame, needs_extra
from raymill.run.folder import RunFolder
from raymill.run.metrics import read_columns

type Rows = Sequence[tuple[int, dict[str, float]]]
type Send = Callable[[Rows], None]
_IDS = "trackers.json"
_UPLOAD_SECONDS = 60


def _name(config: Config) -> str:
    """A trial is named after its sweep too."""
    parts = config.output.split("/")
    return "/".join(parts[-3::2] if parts[-2] == "trials" else parts[-1:])


def _by_step(row: Mapping[str, float]) -> tuple[int, dict[str, float]]:
    return int(row["step"]), {name: value for name, value in row.items() if name != "step" and math.isfinite(value)}


def _logged_at(config: Config, step: int) -> dict[str, float]:
    columns = read_columns(RunFolder(config.output).metrics)
    found = np.flatnonzero(columns["step"] == step)
    return _by_step({name: values[found[0]] for name, values in columns.items()})[1] if len(found) else {}


def _mlflow_name(name: str) -> str:
    """MLflow takes few characters, and only what is a plain relative path. A checksum keeps changed names apart."""
    plain = "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w./ -]", "_", name).split("/"))[:200]
    return name if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


def _once(send: Send, config: Config, reached: dict[str, int], rename: Callable[[str], str] = str) -> Send:
    """Sends each step once, for a tracker that cannot delete any. `reached` is the last step that it has of a metric.

    Steps that a resumed run repeats are left out. Those that a killed run never sent are taken from metrics.csv.
    """
    columns, rename = read_columns(RunFolder(config.output).metrics), cache(rename)
    unsent = np.zeros(len(steps := columns.pop("step")), bool)
    for name, values in columns.items():
        unsent |= np.isfinite(values) & (steps > reached.get(rename(name), 0))
    cells = np.transpose([values[unsent] for values in (steps, *columns.values())]).tolist()
    earlier = [_by_step(dict(zip(("step", *columns), row, strict=True))) for row in cells]

    def send_new(rows: Rows) -> None:
        new = []
        for step, values in [*(row for row in earlier if row[0] < rows[0][0]), *rows]:
            values = {rename(name): value for name, value in values.items()}
            if values := {name: value for name, value in values.items() if step > reached.get(name, 0)}:
                new.append((step, values))
                reached.update(dict.fromkeys(values, step))
        earlier.clear()
        send(new)

    return send_new


@contextmanager
def _tensorboard(config: Config, ids: dict[str, Any]) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    target, remote = storage.join(config.output, "tensorboard"), storage.is_remote(config.output)
    writer, last, uploaded = None, 0, time.monotonic()
    with tempfile.TemporaryDirectory() as staging:

        def send(rows: Rows) -> None:
            nonlocal writer, last, uploaded
            if writer is None or (rows[0][0] <= last and "train_loss" in rows[0][1]):
                if writer:
                    writer.close()
                # TensorBoard forgets the first step and all after it, which a resumed run does again.
                first, values = rows[0]
                writer = SummaryWriter(staging if remote else target, purge_step=first)
                if "train_loss" not in values:  # a lengthened run only evaluates its old last step again
                    rows = [(first, _logged_at(config, first) | values), *rows[1:]]
            for last, values in rows:
                for name, value in values.items():
                    writer.add_scalar(name, value, last)
            writer.flush()
            if remote and time.monotonic() > uploaded + _UPLOAD_SECONDS:
                uploaded = time.monotonic()
                storage.copy_folder(staging, target)

        try:
            yield send
        finally:
            if writer:
                writer.close()
            storage.copy_folder(staging, target)


@contextmanager
def _wandb(config: Config, ids: dict[str, Any]) -> Iterator[Send]:
    import wandb

    folder = os.environ.get("WANDB_DIR") or (None if storage.is_remote(config.output) else config.output)
    with wandb.init(
        project=config.log.project,
        name=_name(config),
        id=ids.get("wandb"),
        dir=folder,
        config=config.model_dump(mode="json"),
        resume="allow",
        reinit="create_new",
        settings=wandb.Settings(console="off", quiet=True),
    ) as run:
        ids["wandb"] = run.id
        # wandb's built-in step cannot go back as a resumed run's does, so the charts use ours.
        run.define_metric("*", step_metric="step")

        def send(rows: Rows) -> None:
            for step, values in rows:
                run.log({"step": step, **values})
            if run.offline:  # a resume cannot ask a server which steps it has
                storage.write_json(storage.join(config.output, _IDS), ids)

        reached = ids.setdefault("wandb_reached", {})
        reached.update(dict.fromkeys(run.summary.keys(), int(run.summary.get("step", 0))))
        yield _once(send, config, reached)


@contextmanager
def _mlflow(config: Config, ids: dict[str, Any]) -> Iterator[Send]:
    import mlflow
    from mlflow import MlflowClient, MlflowException
    from mlflow.entities import Metric, Param

    # The default store lies in the working folder, which may be another at a resume.
    uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else ids.get("mlflow_store")
    client, reached = MlflowClient(uri), dict[str, int]()
    if not mlflow.is_tracking_uri_set():
        ids["mlflow_store"] = client.tracking_uri
    try:
        found = client.get_run(ids["mlflow"]).data.to_proto().metrics if "mlflow" in ids else ()
        reached = {metric.key: metric.step for metric in found}
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        del ids["mlflow"]  # it is another store, which gets the whole curve
    if "mlflow" not in ids:
        with suppress(MlflowException):  # it exists, or another trial has just made it
            client.create_experiment(config.log.project)
        experiment = client.get_experiment_by_name(config.log.project).experiment_id
        ids["mlflow"] = client.create_run(experiment, run_name=_name(config)).info.run_id
        keys = flatten(config.model_dump(mode="json"))
        client.log_batch(ids["mlflow"], params=[Param(key, str(value)) for key, value in keys.items()])
    client.update_run(run := ids["mlflow"], "RUNNING")

    def send(rows: Rows) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for step, values in rows for name, value in values.items()]
        if metrics:
            client.log_batch(run, metrics, synchronous=False)

    status = "KILLED"
    try:
        yield _once(send, config, reached, _mlflow_name)
        status = "FINISHED"
    finally:
        client.set_terminated(run, status)  # this waits for what is still being sent


_TRACKERS: dict[str, Callable[[Config, dict[str, Any]], AbstractContextManager[Send]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
}


def check_installed(config: Config) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in config.log.trackers:
        with blame("log.trackers"), needs_extra(name):
            import_module(name)


class Trackers(Callback):
    """The config's trackers, for the length of a `with` block. One that fails does not end the run."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._config, self._say, self._stack = config, say, ExitStack()
        self._senders: dict[str, Send] = {}

    @contextmanager
    def _or_dropped(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._senders.pop(name, None)
            self._say(f"{name} has failed and gets no more rows; metrics.csv has them all: {error}")

    def _leave(self, name: str, tracker: AbstractContextManager[Send], *outcome: Any) -> None:
        with self._or_dropped(name):
            tracker.__exit__(*outcome)

    def __enter__(self) -> Self:
        check_installed(config := self._config)
        location = storage.join(config.output, _IDS)
        ids = storage.read_json(location) if config.log.trackers and storage.exists(location) else {}
        for name in dict.fromkeys(config.log.trackers):
            with self._or_dropped(name):
                self._senders[name] = (tracker := _TRACKERS[name](config, ids)).__enter__()
                self._stack.push(partial(self._leave, name, tracker))
                storage.write_json(location, ids)
        return self

    def __exit__(self, *outcome: Any) -> None:
        self._stack.__exit__(*outcome)

    def on_report(self, report: Report) -> None:
        rows = list(map(_by_step, report.rows))
        for name, send in list(self._senders.items()) if rows else ():
            with self._or_dropped(name):
                send(rows)
