"""The workers of a run as one of them sees them, and FSDP, under which each keeps some rows of every weight."""

import datetime
from collections.abc import Callable, Iterator, Sequence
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

    def check_all_reduce(self, timeout: datetime.timedelta) -> None:
        for group, device in ((self._hosts, "cpu"), (None, self.device)) if self.size > 1 else ():
            dist.all_reduce(ones := torch.ones(1, device=device), group=group, async_op=True).wait(timeout)
            if ones.item() != self.size:
                raise RuntimeError(f"{self.size} ones add up to {ones.item()}")


def replace_tensors(model: nn.Module, make: Callable[[Tensor, torch.dtype], Tensor]) -> None:
    """`make` gets each weight or buffer, and the type that it has in training. Tied weights stay tied."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if old not in made:
                new = make(old, torch.float32 if old.requires_grad else old.dtype)
                made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(module, name, made[old])


@torch.no_grad()
def shard(model: nn.Module, blocks: Sequence[nn.Module], world: World, dtype: torch.dtype) -> None:
    """Spreads the main worker's model, a tensor at a time. The other workers bring theirs on the meta device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    weights = {name: weight.data for name, weight in model.named_parameters()}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # The main worker's files may hold some frozen weights in another type than the others have guessed.
    types = world.gather({name: tensor.dtype for name, tensor in (weights | buffers).items()})[0]
    names = {tensor: name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    replace_tensors(
        model,
        lambda old, kind: torch.empty_like(old, device="meta", dtype=kind if old.requires_grad else types[names[old]]),
    )
    names.clear()
    mesh = init_device_mesh(world.device.type, (world.size,))
    # A block is gathered in the type of the arithmetic, or autocast would keep a copy of each until the backward pass.
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)
    model.to_empty(device=world.device)

    def from_main(name: str, tensor: Tensor) -> Tensor:
        whole = torch.empty(tensor.shape, dtype=types[name], device=world.device)
        dist.broadcast(whole.copy_(tensor) if world.is_main else whole, 0)
        return whole

    # Pretrained weights are mapped from their files, and each file is let go when its last tensor has been sent.
    for name, weight in model.named_parameters():
        rows = local(weight)
        rows.copy_(from_main(name, weights.pop(name))[first_row(weight) :][: len(rows)])
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(from_main(name, buffers[name]))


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
