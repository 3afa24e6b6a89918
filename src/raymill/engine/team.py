"""The workers of a run, as one of them sees them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Team:
    def __init__(self, device: torch.device, distributed: bool = False) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        # Decisions travel between the hosts, so that they never wait for a GPU.
        self._hosts: Any = dist.new_group(backend="gloo") if self.size > 1 and device.type != "cpu" else None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def maximum(self, *values: float) -> list[float]:
        """Of each value, the largest that any worker has. For a flag, that is whether some worker has set it."""
        if self.size == 1:
            return list(values)
        largest = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._hosts)
        return list(largest.tolist())

    def gather[T](self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def barrier(self) -> None:
        self.maximum(0)
