"""Every use of Ray's private parts. tests/cluster/test_private.py tests each, so a release that moves one shows."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.state import state


def session_folder() -> str:
    return str(ray._private.worker.global_worker.node.get_session_dir_path())


def started_pids() -> list[int]:
    """Of the processes that `ray.init` has started here."""
    return [process.pid for _, process in ray._private.worker.global_worker.node.live_processes()]


def is_worker() -> bool:
    return bool(ray._private.worker.global_worker.mode == ray.WORKER_MODE)


def is_head(node: dict[str, Any]) -> bool:
    """Of an entry of `ray.nodes()`."""
    return "node:__internal_head__" in node["Resources"]


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def forget_token() -> None:
    """Ray reads its token once in a process, and may hold that of an earlier Ray."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def never_start_by_itself() -> None:
    auto_init_hook.enable_auto_connect = False


@contextmanager
def single_node(folder: str) -> Iterator[dict[str, str]]:
    """Keeps Ray on loopback, and gives the arguments of `ray.init` for that, with its files in `folder`."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False  # read when Ray was imported
    try:
        yield {"_node_ip_address": "127.0.0.1", "_temp_dir": folder}
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def in_new_process_groups() -> Iterator[None]:
    """For the processes that Ray starts meanwhile."""
    popen, services.ConsolePopen = services.ConsolePopen, partial(services.ConsolePopen, start_new_session=True)
    try:
        yield
    finally:
        services.ConsolePopen = popen


def start_data_statistics() -> Any:
    """Ray Data needs this actor. Started by a worker, it delays the stream, and crashes if a short run ends first."""
    from ray.data._internal.stats import get_or_create_stats_actor

    return get_or_create_stats_actor()


def silence_reports() -> None:
    """Each worker would print each report. That logger is named after its file, so no `LoggingConfig` reaches it."""
    from ray.train.v2._internal.execution import context

    context.logger.setLevel("WARNING")


def found_no_room(error: BaseException | None) -> bool:
    """Whether a `fit` ended because its workers could not be placed in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


def without_helpers(trainer: Any) -> Any:
    """Saves two processes: placement groups go with the driver anyway, and workers make their own Datasets."""
    unused = "PlacementGroupCleanerCallback", "DatasetsCallback"
    callbacks = [each for each in trainer._create_default_callbacks() if type(each).__name__ not in unused]
    trainer._create_default_callbacks = lambda: callbacks
    return trainer


def file_rendezvous(backend: str, folder: str) -> Any:
    """A `TorchConfig` whose workers meet in a file: torch's TCP store would listen on every interface."""
    from ray.train.torch import config

    class Backend(config._TorchBackend):
        def on_start(self, worker_group: Any, _: Any) -> None:
            worker_group.execute(config._set_torch_distributed_env_vars)
            size, meeting = len(worker_group), f"file://{os.path.join(folder, uuid.uuid4().hex)}"
            settings = {"backend": backend, "world_size": size, "init_method": meeting}
            join = partial(worker_group.execute_single_async, **settings)
            ray.get([join(rank, config._setup_torch_process_group, world_rank=rank) for rank in range(size)])

    @dataclass
    class FileRendezvous(config.TorchConfig):
        @property
        def backend_cls(self) -> type:
            return Backend

    return FileRendezvous(backend)
