"""Every use of Ray's private parts. tests/cluster/test_private.py tests each, so a release that moves one shows."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, node, ray_constants, services
from ray._private.state import state

_LEAVING_SECONDS = 30


def session_folder() -> str:
    return str(ray._private.worker.global_worker.node.get_session_dir_path())


def started_pids() -> list[int]:
    """Of the processes that `ray.init` has started here."""
    return [process.pid for _, process in ray._private.worker.global_worker.node.live_processes()]


def is_worker() -> bool:
    return bool(ray._private.worker.global_worker.mode == ray.WORKER_MODE)


def is_head(entry: dict[str, Any]) -> bool:
    """Of an entry of `ray.nodes()`."""
    return "node:__internal_head__" in entry["Resources"]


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


@contextmanager
def without_services() -> Iterator[None]:
    """A Ray that starts meanwhile has no autoscaler and no API server, for which `ray.init` would wait."""
    with mock.patch.object(node.Node, "start_monitor"), mock.patch.object(node.Node, "start_api_server"):
        yield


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


def without_autoscaling(trainer: Any) -> Any:
    """Saves the wait for a process that tells the autoscaler about the workers."""
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    class Quiet(FixedScalingPolicy):
        def _send_resource_request(self) -> None:
            pass

        _maybe_send_resource_request = _cancel_resource_request = _send_resource_request

    run, policy = trainer._initialize_and_run_controller, Quiet(trainer.scaling_config)
    trainer._initialize_and_run_controller = lambda **parts: run(**parts | {"scaling_policy": policy})
    return trainer


def _join_group(backend: str, meeting: str) -> None:
    from ray.train.torch import config

    config._set_torch_distributed_env_vars()
    config._setup_torch_process_group(backend, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), meeting)


def _leave_group() -> None:
    from ray.train.torch import config

    config._shutdown_torch(destroy_process_group=True)


def file_rendezvous(backend: str, folder: str) -> Any:
    """In place of `TorchConfig`, whose TCP store listens on every interface, and whose controller imports torch."""
    from ray.train.backend import Backend, BackendConfig

    class InFile(Backend):
        share_cuda_visible_devices = True

        def on_start(self, worker_group: Any, _: Any) -> None:
            worker_group.execute(_join_group, backend, f"file://{os.path.join(folder, uuid.uuid4().hex)}")

        def on_shutdown(self, worker_group: Any, _: Any) -> None:
            leaving = worker_group.execute_async(_leave_group)
            ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVING_SECONDS)

    def on_its_device() -> Any:
        from ray.train.torch import config

        return config.TorchConfigContextManager()

    fields = {"backend": backend, "backend_cls": InFile, "train_func_context": staticmethod(on_its_device)}
    return type("FileRendezvous", (BackendConfig,), fields)()
