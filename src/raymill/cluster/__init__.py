"""Everything that imports Ray."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raymill.config import Scale

# Ray reads these when it is imported. raymill reports progress itself, and slow polling delays a run's end.
for _name, _value in {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drains
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}.items():
    os.environ.setdefault(_name, _value)


def on_cluster() -> bool:
    """Inside a Ray job, with RAY_ADDRESS set, or in a program that has started Ray."""
    ray = sys.modules.get("ray")
    return bool(os.environ.get("RAY_ADDRESS")) or (ray is not None and ray.is_initialized())


def in_trial() -> bool:
    """In a trial of Ray Tune, or in any other task or actor. It and its like may hold every CPU of the cluster."""
    if "ray" not in sys.modules:
        return False
    from raymill.cluster import private

    return private.is_worker()


def uses_ray(scale: "Scale") -> bool:
    if scale.engine != "local" and scale.workers == 1 and in_trial():  # only to get a GPU that the trial lacks
        ray = sys.modules["ray"]
        return scale.device != "cpu" and not ray.get_gpu_ids() and "GPU" in ray.cluster_resources()
    return scale.engine == "ray" or (scale.engine == "auto" and (scale.workers > 1 or on_cluster()))
