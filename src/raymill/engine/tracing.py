"""A pass on fake tensors, which have shapes and no contents: what it would take of a GPU, with none at hand."""

import logging
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raymill.data.examples import Arrays
from raymill.engine.distributed import World, replace_tensors
from raymill.engine.execution import Execution
from raymill.engine.recipe import Batch, Recipe
from raymill.engine.train_step import TrainStep
from raymill.ops import simulation

# A compiler fuses none of these, or they touch only a small part of what they are given.
_NOT_TRAFFIC = ("mm", "attention", "attn", "empty", "embedding", "gather", "scatter", "_unsafe_view", "detach")
_MOST_OPERATIONS = 150_000  # as in a recurrent layer's loop over tokens


# A pass that cannot be traced is no failure for the user to see.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)


class Meter(TorchDispatchMode):
    """The peak of the memory that operations allocate, and the bytes that all but matrix multiplications move."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = self.traffic = self.operations = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if operation.is_view or not (outputs := [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]):
            return result
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in {tensor.untyped_storage() for tensor in outputs}:
            if id(storage) not in known:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        if not any(word in operation.__name__ for word in _NOT_TRAFFIC):
            self.traffic += sum(tensor.nbytes for tensor in inputs + outputs)
        self.operations += 1
        if self.operations > _MOST_OPERATIONS:
            raise TimeoutError("the pass has too many operations")
        return result

    def _count(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


@dataclass(frozen=True)
class Trace:
    peak: int  # bytes on one worker's GPU
    traffic: int = 0
    operations: int = 0


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class FakeTrainStep(TrainStep):
    """It reads no weights, and allocates nothing."""

    def __init__(self, recipe: Recipe[Any, Any], assets: Path, workers: int) -> None:
        self._fake, self._workers = FakeTensorMode(allow_non_fake_inputs=True), workers
        with simulation.as_on_gpu(), torch.random.fork_rng([]):
            super().__init__(recipe, assets, World(torch.device("cpu")), Execution(1))
        self.gradients = _bytes(self.weights.values())
        self.held = _bytes({*self.model.parameters(), *self.model.buffers(), *self.state().values()})
        if ":" in recipe.config.train.optimizer:  # its state is made in its first step, and is taken to be AdamW's
            self.held += 2 * self.gradients

    def _load(self, assets: Path) -> nn.Module:
        with torch.device("meta"):
            model: nn.Module = self.recipe.build(assets, self.dtype)
        with self._fake:
            replace_tensors(model, lambda tensor, dtype: torch.empty(tensor.shape, dtype=dtype))
        return model

    def _new_optimizer(self) -> Any:
        with self._fake:
            return super()._new_optimizer()

    def least(self, sharded: bool) -> int:
        """Weights, gradients and the optimizer's state, and what FSDP gathers of them."""
        if not sharded:
            return self.held + self.gradients
        blocks = [list(block.parameters()) for block in self.recipe.blocks(self.model)]
        outer = set(self.model.parameters()).difference(*blocks)
        # The block at work, the next, and the buffer in which that arrives. Gradients are summed in fp32.
        largest = max(map(_bytes, blocks), default=0)
        gathered = _bytes(outer) + 2 * _bytes(weight for weight in outer if weight.requires_grad) + 3 * largest
        return (self.held + self.gradients) // self._workers + gathered

    def trace(self, arrays: Arrays, execution: Execution, accumulates: bool) -> Trace:
        """`accumulates` says that the step has more passes than this one."""
        self.execution, batch = execution, Batch(arrays, self.world.device).stage()
        inner = {weight for block in self.recipe.blocks(self.model) for weight in block.parameters()}
        has_gradients = accumulates or self._workers > 1
        least = self.least(execution.sharded) - (0 if has_gradients else self.gradients)
        if accumulates and self._workers > 1 and not execution.sharded:
            least += self.gradients  # DDP's buckets, beside the sum that is not exchanged yet
        with simulation.as_on_gpu(), self._fake, torch.random.fork_rng([]):
            for weight in self.weights.values():  # FSDP gathers a block's in 16 bits, so autocast makes no copy
                weight.data = weight.data.to(self.dtype if execution.sharded and weight in inner else torch.float32)
                weight.grad = torch.empty_like(weight) if has_gradients else None
            try:
                with Meter() as meter:
                    self._passes(1, [batch], 1.0)
            finally:
                for weight in self.weights.values():
                    weight.grad, weight.data = None, weight.data.float()
        return Trace(least + meter.peak, meter.traffic, meter.operations)
