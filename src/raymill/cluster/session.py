"""Joining a cluster, or starting a private Ray that listens on loopback only and contacts nothing."""

import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

import joblib
import psutil
import ray

from raymill.cluster import private
from raymill.errors import InputError

FIT_THREAD = "raymill-fit"
# Batches are small and few are in flight. Ray's default would claim a third of the memory.
_OBJECT_STORE_BYTES = 1 << 30
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# What a worker needs to reach the hub and the trackers as the user does. It is passed on and never stored.
_PASSED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "WANDB_", "MLFLOW_")
_LEAN = {
    # Nobody sees an embedded Ray's metrics and events.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    # Workers that are started ahead lack the runtime environment, and are never used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # as a local run has it; at Ray's 15, any other process pushes a step aside
}


@dataclass(frozen=True)
class Session:
    scratch: str | None = None  # a private folder, if the Ray is raymill's own

    @property
    def embedded(self) -> bool:
        return self.scratch is not None

    @property
    def bookkeeping(self) -> str:
        """Where Ray Train and Ray Tune keep their own files, which no run needs."""
        return self.scratch or private.session_folder()


_embedded: Session | None = None


def secrets_for_workers() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON) and name != "WANDB_SERVICE"
    }


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _initialised(**options: object) -> Iterator[None]:
    terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, **options)
        yield
    finally:
        # If a `fit` is still running in its thread, its next call would start a Ray with default settings.
        if any(thread.name == FIT_THREAD for thread in threading.enumerate()):
            private.never_start_by_itself()
        ray.shutdown()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, terminate)  # ray.init replaced it


@contextmanager
def _ended_with_this_process(groups: list[int], scratch: str) -> Iterator[None]:
    """After a SIGKILL the kernel ends Ray's own processes, but not the agents that those have started."""
    script = 'read _; folder=$1; shift; kill -s KILL -- "$@"; rm -rf "$folder"'  # `read` returns when this process dies
    line = ["sh", "-c", script, "raymill-watchdog", scratch, *(f"-{group}" for group in groups)]
    with subprocess.Popen(line, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _kill(processes: list[psutil.Process]) -> None:
    """Now and then one of Ray's workers deadlocks as it exits, and would stay for ever."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def _embed(cpus: int) -> Iterator[Session]:
    global _embedded
    with ExitStack() as stack:
        # Not TMPDIR: a long one would push Ray's socket paths past the kernel's limit.
        scratch = tempfile.mkdtemp(prefix="raymill-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        # Without this file in its HOME, a head node asks cloud metadata services where it is.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            **_LEAN,
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
        }
        stack.callback(private.forget_token)
        stack.enter_context(environment(settings))
        private.forget_token()
        on_loopback = stack.enter_context(private.single_node(scratch))
        workers: list[psutil.Process] = []
        stack.callback(_kill, workers)
        for_workers = {"HOME": str(Path.home())}
        # `timeout` and batch systems signal the whole group, and Ray must outlive that to save the run. Only Linux
        # still ends Ray with this process then.
        apart = private.in_new_process_groups() if sys.platform == "linux" else nullcontext()
        with environment({"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}), apart, private.without_services():
            stack.enter_context(
                _initialised(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": for_workers, "worker_process_setup_hook": "raymill.process.claim"},
                    **on_loopback,
                )
            )
        _embedded, started = Session(scratch), private.started_pids()
        if sys.platform == "linux":
            stack.enter_context(_ended_with_this_process(started, scratch))
        try:
            yield _embedded
        finally:
            _embedded = None
            for pid in started:
                with suppress(psutil.Error):
                    workers += psutil.Process(pid).children(recursive=True)


@contextmanager
def connect(cpus: int = 1) -> Iterator[Session]:
    """The Ray of this process, else the one at RAY_ADDRESS, else an embedded one that declares at least `cpus`."""
    address = os.environ.get("RAY_ADDRESS", "")
    if ray.is_initialized():
        yield _embedded or Session()
    elif address.startswith(("http://", "https://", "ray://")):
        raise InputError(f"RAY_ADDRESS is {address}, which takes jobs; send this one with `ray job submit`")
    elif address:
        with ExitStack() as stack:
            try:
                stack.enter_context(_initialised(address=address))
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"RAY_ADDRESS: cannot join the cluster at {address}: {error}") from error
            yield Session()
    else:
        with _embed(max(cpus, joblib.cpu_count())) as session:
            yield session
