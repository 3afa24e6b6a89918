"""What a cluster has or can launch, and what each worker asks of it."""

import math
from dataclasses import dataclass

import joblib
import psutil
import ray
from ray._private.state import state

from raymill.cluster.session import Session
from raymill.config import Scale
from raymill.errors import InputError

# About what a worker and its readers take before they hold a model.
_WORKER_BYTES = 1 << 30
_UNBOUNDED = 10**6


@dataclass(frozen=True)
class Nodes:
    cpus: float
    gpus: float
    count: int


@dataclass(frozen=True)
class Placement:
    """One worker's claim. Reading data claims nothing, so the workers can never starve it."""

    cpus: float
    gpus: float
    threads: int


def possible_nodes() -> list[Nodes]:
    """The nodes that an autoscaler may launch, or else those that are alive."""
    config = state.get_cluster_config()
    groups = [(group.resources, group.max_count) for group in config.node_group_configs] if config else []
    groups = groups or [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
    return [
        Nodes(has.get("CPU", 0), has.get("GPU", 0), _UNBOUNDED if count < 0 else count)
        for has, count in groups
        if count
    ]


def room(nodes: list[Nodes], cpus: float, gpus: float) -> int:
    """How many claims of this size fit."""
    each = [(node.gpus / gpus if gpus else math.inf, node.cpus / cpus if cpus else math.inf) for node in nodes]
    return sum(int(min(fits) + 1e-9) * node.count for fits, node in zip(each, nodes, strict=True))


def uses_gpus(device: str, nodes: list[Nodes]) -> bool:
    has_gpus = any(node.gpus for node in nodes)
    if device == "cuda" and not has_gpus:
        raise InputError("scale.device is cuda, but no node that this Ray has or can launch has a GPU")
    return has_gpus and device != "cpu"


def check_memory(workers: int) -> None:
    """CPU workers of the embedded Ray may share cores, but not memory."""
    if workers > (most := max(2, psutil.virtual_memory().total // _WORKER_BYTES)):
        raise InputError(f"scale.workers is {workers}, but this machine's memory holds {most} at most")


def place(scale: Scale, session: Session) -> Placement:
    nodes, fewest = possible_nodes(), scale.min_workers or scale.workers
    on_gpus = uses_gpus(scale.device, nodes)
    most = room(nodes, 0, 1) if on_gpus else room(nodes, 1, 0)
    if most < fewest:
        key, kind = "min_workers" if scale.min_workers else "workers", "GPU" if on_gpus else "CPU"
        raise InputError(f"scale.{key} is {fewest}, each with a {kind}, but this Ray has or can launch only {most}")
    if on_gpus:
        return Placement(0, 1, max(1, min(4, *(int(node.cpus // node.gpus) for node in nodes if node.gpus))))
    if session.embedded:
        return Placement(1, 0, max(1, joblib.cpu_count() // scale.workers))
    sizes = range(1, int(max(node.cpus for node in nodes)) + 1)
    threads = max((size for size in sizes if room(nodes, size, 0) >= scale.workers), default=1)
    # The threads go by the nodes alone, so that a run gives the same bits whatever else is on the cluster.
    free = ray.available_resources().get("CPU", 0) >= threads * scale.workers
    return Placement(threads if free else 1, 0, threads)


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())
