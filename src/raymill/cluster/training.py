"""The Ray engine: the loop in TorchTrainer workers, started again when a worker or a node is lost."""

import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from raymill.cluster import resources
from raymill.cluster.mailbox import POLL_SECONDS, open_mailbox, stop_orders
from raymill.cluster.rendezvous import FileRendezvous
from raymill.cluster.resources import Placement
from raymill.cluster.session import Session, secrets_for_workers
from raymill.cluster.stream import stream
from raymill.engine import hardware, loop
from raymill.engine.checkpoints import Checkpoint
from raymill.engine.job import Host, Job, Report
from raymill.engine.run_folder import RunFolder
from raymill.engine.team import Team
from raymill.errors import Interrupted, RaymillError

_WAITING_NOTICE_SECONDS = 60


def map_in_tasks(calls: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    """Indexing on a cluster. A head without CPUs, or with all of them taken, does the work itself."""
    if ray.available_resources().get("CPU", 0) < 1:
        return [call() for call in calls]
    task = ray.remote(lambda call: call())
    try:
        return ray.get([task.remote(call) for call in calls])
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, RaymillError) else error) from None


def _lost_contact(error: Exception) -> bool:
    """Whether another process has gone, which a new start may mend, as opposed to this one's code having failed."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return False
    of_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return of_gloo or isinstance(error, ray.exceptions.RayError | torch.distributed.DistError)


def work(job: Job, placement: Placement, mailbox: Any, distributed: bool) -> None:
    """One worker's life. The outcome goes to the mailbox, as Ray would bury it in a traceback."""
    torch.set_num_threads(placement.threads)
    try:
        team = Team(hardware.local_device("cuda" if placement.gpus else "cpu"), distributed)
        with stop_orders(mailbox) as ordered:
            summary = loop.run(job, Host(team, mailbox.post.remote, ordered.is_set, stream, "ray"))
    except Exception as error:
        if not _lost_contact(error):
            bug = RaymillError(f"a worker failed:\n{traceback.format_exc()}")
            ray.get(mailbox.post.remote(error if isinstance(error, RaymillError) else bug))
        raise
    if summary is not None:
        ray.get(mailbox.post.remote(summary))


def worker_environment(placement: Placement) -> dict[str, str]:
    # The loop runs on a thread, and only glibc's main arena can keep freed tensors: see `keep_freed_memory`.
    one_arena = {} if placement.gpus else {"MALLOC_ARENA_MAX": "1"}
    quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
    return {"OMP_NUM_THREADS": str(placement.threads), **one_arena, **quiet, **secrets_for_workers()}


class _Trainer(ray.train.torch.TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner needs the dashboard, and frees only what the end of the driver frees anyway.
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]


def _trainer(job: Job, session: Session, placement: Placement, mailbox: Any) -> Any:
    scale, backend = job.config.scale, "nccl" if placement.gpus else "gloo"
    elastic = scale.min_workers and scale.min_workers < scale.workers
    shared = ray.put(job)
    return _Trainer(
        # A closure, so that Ray Train's controller does not import the recipe.
        lambda: work(ray.get(shared), placement, mailbox, distributed=True),
        torch_config=(
            FileRendezvous(backend, folder=session.scratch) if session.scratch else ray.train.torch.TorchConfig(backend)
        ),
        scaling_config=ray.train.ScalingConfig(
            num_workers=(scale.min_workers, scale.workers) if elastic else scale.workers,
            use_gpu=bool(placement.gpus),
            resources_per_worker={"CPU": placement.cpus, "GPU": placement.gpus},
        ),
        run_config=ray.train.RunConfig(
            # Ray Train keeps only its own bookkeeping here, and would resume from it under a name that it has seen.
            name=uuid.uuid4().hex,
            storage_path=session.scratch or ray._private.worker.global_worker.node.get_session_dir_path(),
            failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
            logging_config=ray.train.LoggingConfig("CRITICAL"),  # failures are told once, by the driver
            worker_runtime_env={"env_vars": worker_environment(placement)},
        ),
    )


def _in_thread(call: Callable[[], Any]) -> "Future[Any]":
    """Off the main thread, Ray Train leaves the signals alone. A daemon, so that leaving never waits for it."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="raymill-fit", daemon=True).start()
    return future


def _attempt(
    job: Job, session: Session, placement: Placement, report: Callable[[Report], None], stopping: Callable[[], bool]
) -> dict[str, Any] | BaseException:
    """The summary, or what ended the workers."""
    outcome: dict[str, Any] | BaseException | None = None
    with open_mailbox() as mailbox:
        fit = _in_thread(_trainer(job, session, placement, mailbox).fit)
        began, heard, ended = time.monotonic(), False, False
        while not ended:
            ended = not wait([fit], POLL_SECONDS).not_done
            for message in ray.get(mailbox.collect.remote(stopping(), resources.draining_nodes())):
                heard = True
                if isinstance(message, Report):
                    report(message)
                else:
                    outcome = outcome or message
            if not heard and stopping():
                return Interrupted("stopped before the workers had started")
            if not heard and time.monotonic() > began + _WAITING_NOTICE_SECONDS:
                began = time.monotonic()
                report(Report(notices=["waiting for the workers to be placed and to load the model"]))
    return outcome or fit.exception() or RaymillError("the workers ended without a result")


def train(
    job: Job, session: Session, placement: Placement, report: Callable[[Report], None], stopping: Callable[[], bool]
) -> dict[str, Any]:
    checkpoints = partial(Checkpoint.all, RunFolder(job.config.output).checkpoints)
    restarts = 0
    while True:
        before = checkpoints()[-1:]
        outcome = _attempt(job, session, placement, report, stopping)
        if isinstance(outcome, dict):
            return outcome
        drained = isinstance(outcome, Interrupted) and not stopping()
        if not drained and (isinstance(outcome, RaymillError) or stopping()):
            raise outcome
        restarts = 1 if drained or checkpoints()[-1:] > before else restarts + 1
        if not drained and restarts > job.config.scale.restarts:
            raise RaymillError(
                f"a worker was lost {restarts} times with no checkpoint between (scale.restarts). If it ran out of "
                f"memory, lower train.micro_batch_size. The last failure: {outcome}"
            )
        cause = "a worker's node is being drained" if drained else "a worker was lost"
        report(Report(notices=[f"{cause}; starting the workers again from the latest checkpoint"]))
