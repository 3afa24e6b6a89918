"""How many rows fit in one forward pass, found by trying one, and what to do when nothing fits."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from raymill.config import Config
from raymill.data.examples import Examples
from raymill.engine import hardware
from raymill.engine.eval_step import EvalStep
from raymill.engine.execution import may_shard
from raymill.errors import RaymillError

# Fixed, and not a share of free memory, so that a CPU run is bit-identical from one start to the next.
_CPU_BUDGET = 1 << 30
# The backward pass, the loss's chunk and fragmentation need room besides what the forward pass keeps.
_CUDA_SHARE = 0.6


def heaviest_row(examples: Examples) -> np.ndarray:
    """The longest example and, in a pack, the longest that fit beside it, if need be again and again."""
    first, window = max(
        examples.windows(), key=lambda each: (max(each[1].pack_length or 0, each[1].max_length()), each[1].max_length())
    )
    lengths, row = window.lengths, [int(window.lengths.argmax())]
    room = (window.pack_length or 0) - int(lengths[row[0]])
    while room > 0 and (fitting := lengths * (lengths <= room)).any():
        count, room = divmod(room, int(fitting.max()))
        row += [int(fitting.argmax())] * count
    return first + np.array(row)


def _kept_bytes(evaluator: EvalStep, examples: Examples, ids: np.ndarray) -> int:
    """The size of what a forward pass keeps for the backward pass."""
    kept: dict[torch.UntypedStorage, int] = {}

    def keep(tensor: Tensor) -> None:  # measured now, as FSDP empties a weight's storage after its block
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    buffers = [(buffer, buffer.clone()) for buffer in evaluator.model.buffers()]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        evaluator.forward(examples.collate(examples.read(ids, 0)))
    for buffer, before in buffers:  # running statistics must not remember the probe
        buffer.copy_(before)
    return sum(kept.values())


def micro_batch_size(evaluator: EvalStep, examples: Examples) -> int:
    """The configured size, or the largest that is expected to fit on every worker."""
    train, world = evaluator.recipe.config.train, evaluator.world
    rows = -(-train.batch_size // world.size)
    if train.micro_batch_size or rows == 1:
        return min(rows, train.micro_batch_size or 1)
    row = heaviest_row(examples)
    # The difference leaves out the weights, and their copies under autocast.
    try:
        one, two = (_kept_bytes(evaluator, examples, np.tile(row[:1], count)) for count in (1, 2))
    except torch.OutOfMemoryError:
        one, two = 0, 1 << 60  # a single row may still fit
    lengths = examples.lengths_of(row)
    per_row = max(1, (two - one) * int(lengths.sum()) // max(1, int(lengths[0])))
    if evaluator.execution.gradient_checkpointing:
        per_row *= 3  # one block at a time is recomputed in full
    budget = _CPU_BUDGET
    if world.device.type == "cuda":
        gradients = sum(weight.nbytes for weight in evaluator.model.parameters() if weight.requires_grad)
        budget = int((hardware.free_gpu_bytes(world.device) - 2 * gradients) * _CUDA_SHARE)
    return min(world.gather(max(1, min(rows, budget // per_row))))


def remedies(config: Config) -> str:
    """What is left to the user, as it changes the mathematics or was set otherwise."""
    train, model = config.train, config.model
    adapter, may_adapt = getattr(model, "lora", None), hasattr(model, "lora")
    found = {
        "remove train.gradient_checkpointing=false": train.gradient_checkpointing is False,
        "set model.quantize=nf4": adapter and not getattr(model, "quantize", None),
        "set train.optimizer=adamw8bit": not adapter and train.optimizer != "adamw8bit",
        "train an adapter (model.lora, perhaps with model.quantize=nf4)": may_adapt and not adapter,
        "use more GPUs (scale.workers)": may_shard(config),
        "set scale.strategy=fsdp, on several GPUs": not may_shard(config) and train.optimizer != "muon",
        "lower data.max_length": hasattr(config.data, "max_length"),
    }
    return ", or ".join(remedy for remedy, helps in found.items() if helps)


@contextmanager
def explained(config: Config) -> Iterator[None]:
    """Running out of memory, as a message that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise RaymillError(f"out of memory: {remedies(config)}") from error
