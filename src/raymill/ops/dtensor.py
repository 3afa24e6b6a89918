"""A tensor that FSDP may have split by rows, as one worker sees it."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def _is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor takes most of a second, which only FSDP should pay.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This worker's rows, sharing their memory."""
    return tensor._local_tensor if _is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def first_row(tensor: Tensor) -> int | None:
    """Where this worker's rows begin; None if every worker has the whole tensor."""
    if not _is_sharded(tensor):
        return None
    return dist.get_rank() * -(-len(tensor) // dist.get_world_size())


def shaped_like(rows: Tensor, weight: Any) -> Tensor:
    """`rows` as this worker's part of a tensor that is spread as `weight` is."""
    if not _is_sharded(weight):
        return rows
    whole = torch.empty(len(weight), *rows.shape[1:], device="meta")
    return type(weight).from_local(
        rows, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
    )


def most_calls(count: int, block: nn.Module, device: torch.device) -> int:
    """Under FSDP each call of a block gathers its weights, so all workers must call it as often as the busiest."""
    if not hasattr(block, "unshard"):
        return count
    dist.all_reduce(most := torch.tensor(count, device=device), dist.ReduceOp.MAX)
    return int(most)
