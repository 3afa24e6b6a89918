"""FSDP: each worker keeps a range of the rows of every weight."""

from raymill.ops.dtensor import first_row, local
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raymill.engine.team import Team


@torch.no_grad()
def shard(model: nn.Module, blocks: Sequence[nn.Module], team: Team) -> None:
    """Spreads the first worker's model, a tensor at a time. The other workers bring theirs on the meta device."""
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
    mesh = init_device_mesh(team.device.type, (team.size,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=team.device)

    def from_leader(tensor: Tensor) -> Tensor:
        whole = tensor.to(team.device).contiguous() if team.leads else torch.empty_like(tensor, device=team.device)
        dist.broadcast(whole, 0)
        return whole

    for name, weight in model.named_parameters():
        rows = local(weight)
        rows.copy_(from_leader(weights.pop(name))[first_row(weight) :][: len(rows)])
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(from_leader(buffers[name]))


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
