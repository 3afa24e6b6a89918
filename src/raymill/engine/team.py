"""The workers of a run, as one of them sees them."""

from collections.abc import Sequence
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

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some worker has set it."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self._hosts)
        return [count > 0 for count in counts.tolist()]

    def gather[T](self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def wait(self) -> None:
        self.any([False])
