"""How many rows fit in one forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from raymill.config import Config
from raymill.data.examples import Examples
from raymill.engine import hardware
from raymill.engine.train_step import EvalStep
from raymill.errors import RaymillError

# Fixed, and not a share of free memory, so that a CPU run is bit-identical from one start to the next.
_CPU_BUDGET = 1 << 30
# The backward pass, the loss's chunk and fragmentation need room besides what the forward pass keeps.
_CUDA_SHARE = 0.6


def heaviest_row(examples: Examples) -> np.ndarray:
    """The longest example and, in a pack, the longest that fit beside it, if need be again and again."""
    lengths, row = examples.lengths, [int(examples.lengths.argmax())]
    room = (examples.pack_length or 0) - int(lengths[row[0]])
    while room > 0 and (fitting := lengths * (lengths <= room)).any():
        count, room = divmod(room, int(fitting.max()))
        row += [int(fitting.argmax())] * count
    return np.array(row)


def _kept_bytes(evaluator: EvalStep, examples: Examples, ids: np.ndarray) -> int:
    """The size of what a forward pass keeps for the backward pass."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    buffers = [(buffer, buffer.clone()) for buffer in evaluator.model.buffers()]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        evaluator.forward(examples.collate(examples.read(ids, 0)))
    for buffer, before in buffers:  # running statistics must not remember the probe
        buffer.copy_(before)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def micro_batch_size(evaluator: EvalStep, examples: Examples) -> int:
    """The configured size, or the largest that is expected to fit on every worker."""
    train, world = evaluator.recipe.config.train, evaluator.world
    rows = -(-train.batch_size // world.size)
    # FSDP frees and gathers weights within a pass, which hides what the pass keeps.
    if train.micro_batch_size or rows == 1 or evaluator.sharded:
        return min(rows, train.micro_batch_size or 1)
    row = heaviest_row(examples)
    # The difference leaves out the weights, and their copies under autocast.
    try:
        one, two = (_kept_bytes(evaluator, examples, np.tile(row[:1], count)) for count in (1, 2))
    except torch.OutOfMemoryError:
        one, two = 0, 1 << 60  # a single row may still fit
    per_row = max(1, (two - one) * int(examples.lengths[row].sum()) // max(1, int(examples.lengths[row[0]])))
    if train.gradient_checkpointing:
        per_row *= 3  # one block at a time is recomputed in full
    budget = _CPU_BUDGET
    if world.device.type == "cuda":
        gradients = sum(weight.nbytes for weight in evaluator.model.parameters() if weight.requires_grad)
        budget = int((hardware.free_gpu_bytes(world.device) - 2 * gradients) * _CUDA_SHARE)
    return min(world.gather(max(1, min(rows, budget // per_row))))


@contextmanager
def explained(config: Config) -> Iterator[None]:
    """Running out of memory, as a message that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        train = config.train
        remedies = ["lower train.micro_batch_size, which leaves the batch as it is"] * (train.micro_batch_size != 1)
        remedies += ["set train.gradient_checkpointing=true"] * (not train.gradient_checkpointing)
        remedies += ["use scale.strategy=fsdp on several GPUs"] * (config.scale.strategy != "fsdp")
        remedies += ["choose shorter rows or a smaller model"]
        raise RaymillError(f"out of memory: {', or '.join(remedies)}") from error
