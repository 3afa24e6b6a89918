"""Workers of the embedded Ray meet in a file: torch's TCP store would listen on every interface."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig
from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group, _TorchBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: "FileRendezvous") -> None:
        worker_group.execute(_set_torch_distributed_env_vars)
        size, meeting = len(worker_group), f"file://{os.path.join(backend_config.folder, uuid.uuid4().hex)}"
        settings = {"backend": backend_config.backend, "world_size": size, "init_method": meeting}
        join = worker_group.execute_single_async
        ray.get([join(rank, _setup_torch_process_group, world_rank=rank, **settings) for rank in range(size)])


@dataclass
class FileRendezvous(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend
