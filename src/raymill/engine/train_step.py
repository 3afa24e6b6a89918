"""A model with its optimizer, on one worker: one training step, wherever the other workers are."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raymill import folders, process
from raymill.data.examples import Arrays
from raymill.data.loading import Step
from raymill.engine import cuda_graphs, distributed, hardware
from raymill.engine.compiling import CompiledBlocks
from raymill.engine.distributed import World
from raymill.engine.optimizer import Optimizer
from raymill.engine.recipe import Batch, Recipe, Sums
from raymill.errors import InputError
from raymill.ops import dtensor
from raymill.run.checkpoints import Checkpoint

_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWS_AFTER = 2000


def seed_torch(seed: int, *purpose: int) -> None:
    """Random state is a function of its purpose, so a checkpoint need not hold it."""
    state = int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(state)
    random.seed(state)  # a recipe may draw from these too
    np.random.seed(state % 2**32)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(state)


def model_state(model: nn.Module) -> dict[str, Tensor]:
    """What training changes in a model, by its name in a checkpoint: trained weights and saved buffers."""
    saved = model.state_dict().keys()
    state: dict[str, Tensor] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    state |= {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {f"model/{name}": tensor for name, tensor in state.items()}


class EvalStep:
    """A model on its device, ready for forward passes."""

    def __init__(self, recipe: Recipe[Any, Any], assets: Path, world: World, sharded: bool = False) -> None:
        self.recipe, self.world, self.sharded = recipe, world, sharded
        self.dtype = hardware.compute_dtype(recipe.config.train.precision, world.device)
        if world.device.type == "cpu":
            process.keep_freed_memory()
        else:  # SDPA and `varlen_attn` prefer cuDNN, which builds a plan for each new shape, and batches keep changing
            torch.backends.cuda.enable_cudnn_sdp(False)
        seed_torch(recipe.config.seed, 0)
        with torch.device("meta") if sharded and not world.is_main else nullcontext():
            self.model: nn.Module = recipe.build(assets, self.dtype if world.device.type == "cuda" else torch.float32)
        for weight in self.model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float().contiguous()
        if sharded:
            distributed.shard(self.model, recipe.blocks(self.model), world)
        else:
            self.model.to(world.device)
        with self.evaluating():
            self.notice = recipe.verify(self.model)

    def forward(self, arrays: Arrays) -> Sums:
        with hardware.autocast(self.world.device, self.dtype):
            return self.model(Batch(arrays, self.world.device))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients. The model's own methods may be called."""
        training = self.model.training
        self.model.eval()
        gathered = distributed.outer_weights_gathered(self.model) if self.sharded else nullcontext()
        try:
            with torch.no_grad(), gathered, hardware.autocast(self.world.device, self.dtype):
                yield
        finally:
            self.model.train(training)


class TrainStep(EvalStep):
    def __init__(self, recipe: Recipe[Any, Any], assets: Path, world: World) -> None:
        config = recipe.config
        super().__init__(recipe, assets, world, sharded=config.scale.strategy == "fsdp" and world.size > 1)
        self.model.train()
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise InputError("the model has no weights to train")
        blocks = recipe.blocks(self.model)
        self._blocks = CompiledBlocks(blocks, insist=bool(config.train.compile))
        self.compiles = bool(config.train.compile)
        # CUDA cannot capture DDP's exchange, the random state that checkpointing restores, or a wait for the device.
        replayable = config.train.cuda_graphs and config.scale.workers == 1 and not config.train.gradient_checkpointing
        replayable = replayable and ":" not in config.train.optimizer
        self._graphs = (
            cuda_graphs.Graphs(world.device, self.model)
            if replayable and cuda_graphs.Recorder.suits(world.device)
            else None
        )
        if config.train.gradient_checkpointing:
            for block in blocks:
                block.forward = partial(_recomputed, block.forward)
        names = {weight: name for name, weight in self.model.named_parameters()}
        rates = {names[weight]: rate for weight, rate in recipe.rates(self.model).items()}
        matrices = [names[weight] for block in blocks for weight in block.parameters() if weight.ndim in (2, 3)]
        self.optimizer = Optimizer(self.weights, config.train, rates, matrices, world, self.sharded)
        self._state = model_state(self.model)
        self._loss_scale = torch.tensor(1.0, device=world.device)
        self._clean_steps = torch.tensor(0, dtype=torch.int32, device=world.device)
        if self.dtype == torch.float16:
            self._loss_scale.fill_(_FIRST_LOSS_SCALE)
            self._state |= {"scaler/scale": self._loss_scale, "scaler/clean_steps": self._clean_steps}
        self._module = self.model
        if world.size > 1 and not self.sharded:
            # Looking for unused weights also keeps DDP from regrouping its buckets after the first step, which
            # would change the order of a resumed run's sums.
            self._module = nn.parallel.DistributedDataParallel(
                self.model, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        return self._state | self.optimizer.state()

    def try_saving(self, assets: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="raymill-") as folder, folders.full_disk_as_os_error(folder):
            self.recipe.try_saving(self.model, assets, Path(folder))

    @torch.no_grad()
    def round_weights(self, dtype: torch.dtype) -> None:
        for weight in map(dtensor.local, self.weights.values() if dtype != torch.float32 else ()):
            weight.copy_(weight.to(dtype))

    def start_compiling(self) -> None:
        self.compiles = True
        self.drop_graphs()

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.forget()

    def speed_ups(self) -> dict[str, bool]:
        """Which have run."""
        return {"compiled": self._blocks.ran, "cuda_graphs": bool(self._graphs and self._graphs.ran)}

    def stage(self, step: Step[Arrays]) -> Step[Batch]:
        """The host's work for a step, which another thread may do."""
        device, batches = self.world.device, []
        fills = self.compiles or (self._graphs and len(step.micro_batches) == 1)
        for arrays in step.micro_batches:
            static = self.recipe.steady(self.model, arrays, device, self.dtype) if fills else None
            batches.append(Batch(static or arrays, device, static is not None))
        if device.type == "cuda":
            with torch.cuda.device(device):  # or pinning would open the first GPU too
                for batch in batches:
                    batch.stage()
        return Step(step.number, batches, step.real, step.examples, step.tokens)

    def step(self, step: Step[Batch], lr_factor: float) -> Tensor:
        """Trains on this worker's share. Returns the whole step's loss, its gradient norm, and 1 if it was skipped."""
        if not self.model.training:  # a callback has left it in eval mode
            self.model.train()
        seed_torch(self.recipe.config.seed, 1, step.number, self.world.rank)
        work = partial(self._step, step.real)
        run = partial(self._graphs.run, work) if self._graphs else work
        return run(step.micro_batches, lr_factor, step.tokens)

    def _step(self, real: int, batches: list[Batch], lr_factor: Tensor | float, tokens: Tensor | float) -> Tensor:
        # The count is known only after the passes. Until then the tokens stand in for it, to keep fp16 in range.
        provisional = self._loss_scale / tokens
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for number, batch in enumerate(batches):
            compiled = self._blocks.used() if self.compiles and batch.static_shapes else nullcontext()
            with self._exchanging(number == len(batches) - 1), compiled:
                with hardware.autocast(self.world.device, self.dtype):
                    sums = self._module(batch)
                objective = sums["loss"] + sums["penalty"] if "penalty" in sums else sums["loss"]
                # DDP and FSDP average over the workers, and the sum is wanted.
                torch.autograd.backward(objective * (provisional * (self.world.size * (number < real))))
            if number < real:
                totals[0] += torch.as_tensor(sums["loss"]).detach()
                totals[1] += sums["count"]
        loss, count = self.world.sum(totals).float()
        count = count.clamp(min=1e-30)
        norm, skipped = self.optimizer.step(lr_factor, count * provisional, loss)
        if self.dtype == torch.float16:
            torch._amp_update_scale_(self._loss_scale, self._clean_steps, skipped, 2.0, 0.25, _LOSS_SCALE_GROWS_AFTER)
        return torch.stack([loss / count, norm, skipped])

    def _exchanging(self, last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once a step. FSDP does after each pass, or it would hold them whole."""
        if last or not isinstance(self._module, nn.parallel.DistributedDataParallel):
            return nullcontext()
        return self._module.no_sync()


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def model_of(recipe: Recipe[Any, Any], assets: Path, checkpoint: Checkpoint) -> nn.Module:
    """The whole model of a checkpoint, on the CPU."""
    seed_torch(recipe.config.seed, 0)
    model: nn.Module = recipe.build(assets, torch.float32)
    checkpoint.load_into(model_state(model))
    return model
