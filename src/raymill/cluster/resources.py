"""What a cluster has or can launch, and what each worker asks of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import joblib
import ray

from raymill.cluster import in_trial, private
from raymill.cluster.session import Session
from raymill.config import Scale
from raymill.config.loading import read_values
from raymill.errors import InputError
from raymill.process import allowed_threads

_UNBOUNDED = 10**6
# Ray wants some resource for each trial and worker, also for one that must take nothing that others need.
SMALLEST_REQUEST = {"memory": float(1 << 20)}


@dataclass(frozen=True)
class Nodes:
    cpus: float
    gpus: float
    count: int


@dataclass(frozen=True)
class Placement:
    """The resources that one worker requests. Tasks that read data request none, so workers cannot starve them."""

    cpus: float
    gpus: float
    threads: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def request(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} | ({} if self.cpus or self.gpus else SMALLEST_REQUEST)

    def __str__(self) -> str:
        return f"{self.gpus:g} GPU" if self.gpus else f"{self.threads} CPU"


def _launchable() -> list[tuple[dict[str, float], int]]:
    """The node types of the cluster launcher's config, which it leaves on the head. Ray has no call that gives them."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    config = read_values(file) if file.exists() else {}
    most = config.get("max_workers", _UNBOUNDED)
    return [
        (kind.get("resources", {}), (name == config.get("head_node_type")) + min(most, kind.get("max_workers", most)))
        for name, kind in config.get("available_node_types", {}).items()
    ]


def possible_nodes(session: Session) -> list[Nodes]:
    """The nodes that the autoscaler may launch, or else those that are alive."""
    groups = [] if session.embedded else _launchable()
    if not any(has for has, _ in groups):  # the config of an on-premises cluster lists no resources
        groups = [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
    return [Nodes(has.get("CPU", 0), has.get("GPU", 0), count) for has, count in groups if count]


def room(nodes: list[Nodes], cpus: float, gpus: float) -> int:
    """How many requests of this size fit."""
    each = [(node.gpus / gpus if gpus else math.inf, node.cpus / cpus if cpus else math.inf) for node in nodes]
    return sum(int(min(fits) + 1e-9) * node.count for fits, node in zip(each, nodes, strict=True))


def uses_gpus(device: str, nodes: list[Nodes]) -> bool:
    has_gpus = any(node.gpus for node in nodes)
    if device == "cuda" and not has_gpus:
        raise InputError("scale.device is cuda, but no node that this Ray has or can launch has a GPU")
    return has_gpus and device != "cpu"


def _own_threads(workers: int) -> int:
    """On this machine, a worker has its share of the cores, or what the user's OMP_NUM_THREADS allows."""
    return allowed_threads(joblib.cpu_count() // workers)


def _threads(nodes: list[Nodes], workers: int) -> int:
    sizes = range(1, int(max(node.cpus for node in nodes)) + 1)
    return max((size for size in sizes if room(nodes, size, 0) >= workers), default=1)


def held() -> Placement:
    """What Ray has given this task or actor."""
    has = ray.get_runtime_context().get_assigned_resources()
    return Placement(has.get("CPU", 0), has.get("GPU", 0), max(1, int(has.get("CPU", 0))))


def of_trial(scale: Scale) -> list[dict[str, float]]:
    """The bundles that a trial in a user's Tuner requests. Several workers on GPUs request those themselves."""
    if not place(scale, Session()).gpus:
        return [{"CPU": 1}] * scale.workers
    return [{"CPU": 1, "GPU": 1} if scale.workers == 1 else {"CPU": 1}]


def place(scale: Scale, session: Session) -> Placement:
    nodes, fewest = possible_nodes(session), scale.min_workers or scale.workers
    on_gpus = uses_gpus(scale.device, nodes)
    most = room(nodes, 0, 1) if on_gpus else room(nodes, 1, 0)
    if most < fewest:
        key, kind = "min_workers" if scale.min_workers else "workers", "GPU" if on_gpus else "CPU"
        raise InputError(f"scale.{key} is {fewest}, each with a {kind}, but this Ray has or can launch only {most}")
    if on_gpus and in_trial() and held().gpus:
        raise InputError("the workers request their own GPUs, and would wait for this trial's; give the trial none")
    if on_gpus:
        return Placement(0, 1, max(1, min(4, *(int(node.cpus // node.gpus) for node in nodes if node.gpus))))
    if in_trial():  # they use the trial's CPUs, as other trials may hold all the rest
        return Placement(0, 0, max(1, held().threads // scale.workers))
    if session.embedded:
        return Placement(1, 0, _own_threads(scale.workers))
    threads = _threads(nodes, scale.workers)
    # The threads go by the nodes alone, so that a run gives the same bits whatever else is on the cluster.
    free = ray.available_resources().get("CPU", 0) >= threads * scale.workers
    return Placement(threads if free else 1, 0, threads)


def share(scale: Scale, session: Session, gpus: float, most: int) -> tuple[Placement, int]:
    """What each worker of a sweep's trials takes, and how many trials run at once."""
    nodes, alone = possible_nodes(session), place(scale, session)
    if alone.gpus:
        # A fraction of a GPU cannot span two cards, so 0.4 is two trials a GPU.
        trials = room(nodes, 0, 1) * int(1 / gpus + 1e-9) // scale.workers
        return Placement(0, gpus, max(1, int(alone.threads * gpus))), max(1, min(most, trials))
    trials = max(1, min(most, room(nodes, 1, 0) // scale.workers))
    workers = trials * scale.workers
    return Placement(1, 0, _own_threads(workers) if session.embedded else _threads(nodes, workers)), trials


def on_draining_node() -> bool:
    return ray.get_runtime_context().get_node_id() in private.draining_nodes()


def reader_nodes(training: Sequence[str]) -> dict[str, float]:
    """The CPUs of each node that has no GPU and no worker, if there is one for every worker. The head is spared."""
    taken = {*training, *private.draining_nodes()}
    nodes = [
        node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in taken and not private.is_head(node)
    ]
    has = {node["NodeID"]: node["Resources"] for node in nodes}
    cpus = {node: its["CPU"] for node, its in has.items() if its.get("CPU") and not its.get("GPU")}
    return cpus if sum(cpus.values()) >= len(training) else {}
