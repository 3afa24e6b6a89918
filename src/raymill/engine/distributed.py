"""The workers of a run as one of them sees them, and FSDP, under which each keeps some rows of every weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raymill.ops.dtensor import first_row, local


class World:
    def __init__(self, device: torch.device, distributed: bool = False) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        # Decisions travel between the hosts, so that they never wait for a GPU.
        self._hosts: Any = dist.new_group(backend="gloo") if self.size > 1 and device.type != "cpu" else None

    @property
    def is_main(self) -> bool:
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


@torch.no_grad()
def shard(model: nn.Module, blocks: Sequence[nn.Module], world: World) -> None:
    """Spreads the main worker's model, a tensor at a time. The other workers bring theirs on the meta device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    weights = {name: weight.data for name, weight in model.named_parameters()}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    hollow: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            # One stand-in for each tensor keeps tied weights tied.
            setattr(module, name, hollow.setdefault(weight, nn.Parameter(weight.to("meta"), weight.requires_grad)))
    hollow.clear()
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=world.device)

    def from_main(tensor: Tensor) -> Tensor:
        whole = tensor.to(world.device).contiguous() if world.is_main else torch.empty_like(tensor, device=world.device)
        dist.broadcast(whole, 0)
        return whole

    for name, weight in model.named_parameters():
        rows = local(weight)
        rows.copy_(from_main(weights.pop(name))[first_row(weight) :][: len(rows)])
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(from_main(buffers[name]))


@contextmanager
def outer_weights_gathered(model: Any) -> Iterator[None]:
    """For calling a sharded model's parts directly. The blocks gather their own weights when they run."""
    model.unshard()
    try:
        yield
    finally:
        for module in model.modules():
            if hasattr(module, "reshard"):
                module.reshard()
