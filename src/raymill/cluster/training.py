"""The Ray engine: the loop in TorchTrainer workers, started again when a worker or a node is lost."""

import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import ray
import ray.train
import ray.train.torch
import torch

from raymill import process
from raymill.cluster import private, reports
from raymill.cluster.mailbox import BRIEF_SECONDS, POLL_SECONDS, Question, ask, open_mailbox, stop_orders
from raymill.cluster.reservations import Reservation
from raymill.cluster.resources import Placement
from raymill.cluster.session import FIT_THREAD, Session, secrets_for_workers
from raymill.cluster.stream import stream
from raymill.engine import changes, hardware
from raymill.engine.callback import Order, Report, broadcast
from raymill.engine.distributed import World
from raymill.engine.execution import Fallback
from raymill.engine.job import Host, Job
from raymill.errors import Diverged, InputError, Interrupted, RaymillError
from raymill.run.folder import RunFolder

_WAITING_NOTICE_SECONDS = 60
# Nodes come in waves, and each change in the number of workers costs a restart.
_START_PATIENCE_SECONDS, _GROWTH_PATIENCE_SECONDS = 3, 60
_WAITING, _NOT_STARTED = "waiting for room for the workers", "stopped before the workers had started"
_FINAL = InputError, Diverged, Interrupted  # starting the workers again would not change these


def _lost_contact(error: Exception) -> bool:
    """Whether another process has gone, which a new start may mend, as opposed to this one's code having failed."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return False
    of_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return of_gloo or isinstance(error, ray.exceptions.RayError | torch.distributed.DistError)


def _choose_interface() -> None:
    """Gloo goes by the host's name, which on Debian resolves to an address that no other node can reach."""
    for name, addresses in psutil.net_if_addrs().items():
        if ray.util.get_node_ip_address() in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _work(shared: "ray.ObjectRef[Job]", placement: Placement, mailbox: Any) -> None:
    """One worker's life. The outcome goes to the mailbox, as Ray would bury it in a traceback."""
    ray.get(mailbox.post.remote(Report()))  # fails if the driver has given up waiting for this worker
    process.claim()
    job, node = ray.get(shared), ray.get_runtime_context().get_node_id()
    torch.set_num_threads(placement.threads)
    _choose_interface()
    to_ray = [callback for callback in job.callbacks if isinstance(callback, reports.TrainReports)]

    def report(news: Report) -> None:
        mailbox.post.remote(news)
        broadcast(to_ray, news)

    try:
        world = World(hardware.local_device(placement.device), distributed=True)
        # A user's failure policy may start the workers again after they were told to stop.
        if world.maximum(ray.get(mailbox.must_stop.remote(node)))[0]:
            raise Interrupted(_NOT_STARTED)
        with stop_orders(mailbox) as ordered:
            host = Host(
                world, report, ordered.is_set, partial(stream, world.gather(node)), "ray", partial(ask, mailbox)
            )
            summary = changes.train(job, host)
    except Interrupted as error:  # on all workers together, and no failure to Ray Train
        for callback in to_ray:
            callback.wait()
        ray.get(mailbox.post.remote(error))
        return
    except Exception as error:
        if not _lost_contact(error):
            cause = str(error) if isinstance(error, OSError) else f"a worker failed:\n{traceback.format_exc()}"
            ray.get(mailbox.post.remote(error if isinstance(error, RaymillError) else RaymillError(cause)))
        raise
    if summary is not None:
        ray.get(mailbox.post.remote(summary))


def _worker_environment(placement: Placement) -> dict[str, str]:
    # The loop runs on a thread, and only glibc's main arena can keep freed tensors: see `keep_freed_memory`.
    one_arena = {} if placement.gpus else {"MALLOC_ARENA_MAX": "1"}
    quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
    return {"OMP_NUM_THREADS": str(placement.threads), **one_arena, **quiet, **secrets_for_workers()}


def _own_run_config(session: Session) -> Any:
    return ray.train.RunConfig(
        name=uuid.uuid4().hex,  # Ray Train would resume from its bookkeeping under a name that it has seen
        storage_path=session.bookkeeping,
        failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0),
        logging_config=ray.train.LoggingConfig("CRITICAL"),  # failures are told once, by the driver
    )


def in_thread(call: Callable[[], Any]) -> "Future[Any]":
    """Off the main thread, Ray leaves the signals alone. A daemon, so that leaving never waits for it."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=FIT_THREAD, daemon=True).start()
    return future


def post_until(fit: "Future[Any]", mailbox: Any, stopping: Callable[[], bool]) -> Iterator[list[Any]]:
    """Tells the mailbox who should stop and yields its messages, over and over, and once after `fit` has ended."""
    ended, told, due = False, False, 0.0
    while not ended:
        ended, stop = not wait([fit], BRIEF_SECONDS).not_done, stopping()
        if ended or stop != told or time.monotonic() > due:
            told, due = stop, time.monotonic() + POLL_SECONDS
            yield ray.get(mailbox.collect.remote(stop, private.draining_nodes()))


def _weight(outcome: object) -> int:
    """Workers may end in different ways. A summary outranks a final error, that a fallback, and that any other."""
    kinds = dict, _FINAL, Fallback, BaseException
    return sum(isinstance(outcome, kinds[: at + 1]) for at in range(len(kinds)))


class _Moved(Exception):
    """The workers have saved and stopped on purpose."""


@dataclass
class Driver:
    job: Job
    session: Session
    placement: Placement
    report: Callable[[Report], None]
    stopping: Callable[[], bool]
    ask: Callable[[dict[str, float]], Order] = lambda _: "go"
    run_config: Any = None  # the user's, whose failure policy then takes the place of `scale.restarts`
    result: Any = None  # Ray Train's, once the run has finished

    def say(self, notice: str) -> None:
        self.report(Report(notices=[notice]))

    def world_size(self) -> int:
        scale, waiting_since = self.job.config.scale, time.monotonic()
        if (scale.min_workers or scale.workers) == scale.workers:
            return scale.workers
        with closing(Reservation(self.placement, scale.workers)) as asked:
            while not (count := asked.granted(scale.min_workers or 1, _START_PATIENCE_SECONDS)):
                if self.stopping():
                    raise Interrupted(_NOT_STARTED)
                if time.monotonic() > waiting_since + _WAITING_NOTICE_SECONDS:
                    waiting_since = time.monotonic()
                    self.say(_WAITING)
                time.sleep(BRIEF_SECONDS)
        if count < scale.workers:
            self.say(f"training on {count} of {scale.workers} workers until there is room for more")
        return count

    def _trainer(self, workers: int, mailbox: Any) -> Any:
        job, session, placement, scale = self.job, self.session, self.placement, self.job.config.scale
        if self.run_config or not session.embedded:  # where a callback or a dashboard may be listening
            to_ray = reports.TrainReports(RunFolder(job.config.output), with_checkpoints=bool(self.run_config))
            job = replace(job, callbacks=[*job.callbacks, to_ray])
        run = self.run_config or _own_run_config(session)
        variables = _worker_environment(placement) | run.worker_runtime_env.get("env_vars", {})
        run = replace(run, worker_runtime_env={**run.worker_runtime_env, "env_vars": variables})
        if scale.min_workers:  # if they find no room, fewer must be tried
            run.failure_config = replace(run.failure_config, controller_failure_limit=0)
        backend, shared = "nccl" if placement.gpus else "gloo", ray.put(job)
        meeting = session.scratch and private.file_rendezvous(backend, session.scratch)
        trainer = ray.train.torch.TorchTrainer(
            lambda: _work(shared, placement, mailbox),  # a closure, so that the controller does not import the recipe
            torch_config=meeting or ray.train.torch.TorchConfig(backend),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=bool(placement.gpus), resources_per_worker=placement.request
            ),
            run_config=run,
        )
        return private.without_helpers(private.without_autoscaling(trainer) if session.embedded else trainer)

    def _attempt(self) -> dict[str, Any] | BaseException:
        """The summary, or what ended the workers."""
        outcome: dict[str, Any] | BaseException | None = None
        workers, spare, growing = self.world_size(), None, False
        lacking = self.job.config.scale.workers - workers

        def stopping() -> bool:
            return growing or isinstance(outcome, _FINAL) or self.stopping()

        with open_mailbox() as mailbox, ExitStack() as stack:
            fit = in_thread(self._trainer(workers, mailbox).fit)
            for messages in post_until(fit, mailbox, stopping):
                growing = growing or bool(spare and spare.granted(1, _GROWTH_PATIENCE_SECONDS))
                for message in messages:
                    # Room for more is requested only once the workers run, as it would compete with their own.
                    spare = spare or stack.enter_context(closing(Reservation(self.placement, lacking)))
                    if isinstance(message, Report):
                        self.report(message)
                    elif isinstance(message, Question):
                        mailbox.order.remote(0, self.ask(message.result))
                    else:
                        outcome = max(outcome, message, key=_weight)
                if not spare and self.stopping():
                    raise Interrupted(_NOT_STARTED)
        if isinstance(outcome, Interrupted) and not self.stopping():
            return _Moved("there is room for more workers" if growing else "a worker's node is being drained")
        if (
            self.run_config
            and not isinstance(outcome, (*_FINAL, Fallback))
            and not private.found_no_room(fit.exception())
        ):
            self.result = fit.result()  # or Ray's error, when the failure policy has given up
        return outcome or fit.exception() or RaymillError("the workers ended without a result")

    def train(self) -> dict[str, Any]:
        private.start_data_statistics()
        failures, saved = 0, None  # the newest checkpoint's state when the workers last ended
        while not isinstance(outcome := self._attempt(), dict):
            if isinstance(outcome, RaymillError) and not isinstance(outcome, Fallback):
                raise outcome
            if self.stopping():
                raise Interrupted("stopped; the same command goes on from the latest checkpoint")
            if private.found_no_room(outcome):
                self.say(_WAITING)
                continue
            moved = isinstance(outcome, _Moved | Fallback)
            before, saved = saved, RunFolder(self.job.config.output).newest_state()
            failures = (0 if saved != before else failures) + (not moved)
            if failures > self.job.config.scale.restarts:
                raise RaymillError(
                    f"a worker was lost {failures} times with no checkpoint between (scale.restarts). If it ran out of "
                    f"memory, lower train.micro_batch_size. The last failure: {outcome}"
                )
            self.say(
                f"{outcome if moved else 'a worker was lost'}; starting the workers again from the latest checkpoint"
            )
        return outcome
