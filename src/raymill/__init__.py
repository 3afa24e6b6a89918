"""A fast trainer on Ray that gives the same loss curve on any number of workers."""

import importlib
from typing import TYPE_CHECKING, Any

from raymill.engine.callback import Callback
from raymill.errors import InputError, RaymillError

if TYPE_CHECKING:
    from raymill.api.comparing import report
    from raymill.api.generating import generate, predict
    from raymill.api.models import evaluate, export
    from raymill.api.sweeps import sweep
    from raymill.api.training import torch_trainer, train
    from raymill.api.trials import trainable
    from raymill.cluster.datasets import read_npz, read_tfrecords, read_zips
    from raymill.engine.run_state import Run

# Imported on first use: `--help` and the processes that read data should not wait for torch or Ray.
_HOMES = {
    "Run": "engine.run_state",
    "train": "api.training",
    "torch_trainer": "api.training",
    "trainable": "api.trials",
    "sweep": "api.sweeps",
    "evaluate": "api.models",
    "generate": "api.generating",
    "predict": "api.generating",
    "report": "api.comparing",
    "export": "api.models",
    "read_zips": "cluster.datasets",
    "read_npz": "cluster.datasets",
    "read_tfrecords": "cluster.datasets",
}

__all__ = [
    "Callback",
    "InputError",
    "RaymillError",
    "Run",
    "evaluate",
    "export",
    "generate",
    "predict",
    "read_npz",
    "read_tfrecords",
    "read_zips",
    "report",
    "sweep",
    "torch_trainer",
    "train",
    "trainable",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raymill' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raymill.{_HOMES[name]}"), name)
