"""A model with its optimizer, on one worker: one training step, wherever the other workers are."""

import gc
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raymill import folders
from raymill.data.examples import Arrays
from raymill.data.loading import Step
from raymill.engine import compiling, cuda_graphs, hardware, self_check
from raymill.engine.compiling import CompiledBlocks
from raymill.engine.cuda_graphs import Graphs, Work
from raymill.engine.distributed import World
from raymill.engine.eval_step import EvalStep, seed_torch
from raymill.engine.execution import Execution, Fallback
from raymill.engine.model_state import model_state
from raymill.engine.optimizer import Optimizer
from raymill.engine.recipe import Batch, Recipe
from raymill.errors import InputError
from raymill.ops import dtensor

_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWS_AFTER = 2000


class TrainStep(EvalStep):
    def __init__(
        self, recipe: Recipe[Any, Any], assets: Path, world: World, execution: Execution | None = None
    ) -> None:
        super().__init__(recipe, assets, world, execution)
        self.model.train()
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise InputError("the model has no weights to train")
        self._blocks, self._compiling_checked = CompiledBlocks(recipe.blocks(self.model)), False
        for block in recipe.blocks(self.model):
            block.forward = partial(self._recomputed, block.forward)
        # CUDA cannot capture DDP's exchange, or an optimizer's wait for the device.
        replayable = self.execution.cuda_graphs and recipe.config.scale.workers == 1
        replayable = replayable and recipe.config.train.optimizer in ("adamw", "muon")
        self._graphs = Graphs(world.device) if replayable and cuda_graphs.Recorder.suits(world.device) else None
        self.optimizer = self._new_optimizer()
        self._state = model_state(self.model)
        self._loss_scale = torch.tensor(1.0, device=world.device)
        self._clean_steps = torch.tensor(0, dtype=torch.int32, device=world.device)
        if self.dtype == torch.float16:
            self._loss_scale.fill_(_FIRST_LOSS_SCALE)
            self._state |= {"scaler/scale": self._loss_scale, "scaler/clean_steps": self._clean_steps}
        self._buffers = [tensor for tensor in self._state.values() if not tensor.requires_grad]
        self._module, self._updating = self.model, False
        self._tokens = self._spared = 0.0
        if world.size > 1 and not self.sharded:
            # Looking for unused weights also keeps DDP from regrouping its buckets after the first step, which
            # would change the order of a resumed run's sums.
            self._module = nn.parallel.DistributedDataParallel(
                self.model, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def _new_optimizer(self) -> Optimizer:
        names = {weight: name for name, weight in self.model.named_parameters()}
        rates = {names[weight]: rate for weight, rate in self.recipe.rates(self.model).items()}
        inner = (weight for block in self.recipe.blocks(self.model) for weight in block.parameters())
        matrices = [names[weight] for weight in inner if weight.ndim in (2, 3)]
        return Optimizer(self.weights, self.recipe.config.train, rates, matrices, self.world, self.sharded)

    def _recomputed(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.execution.gradient_checkpointing and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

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

    def count_parameters(self) -> int:
        """A frozen byte holds two 4-bit weights, and frozen integers are their scales. A teacher does not count."""
        each = {torch.uint8: 2, torch.int32: 0}
        own = (weight for name, weight in self.model.named_parameters() if not name.startswith("objective."))
        return sum(weight.numel() * each.get(weight.dtype, 1) for weight in own)

    def fall_back(self, fallback: Fallback) -> None:
        self.drop_graphs()
        self.execution = fallback.execution

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.forget()

    def speed_ups(self) -> dict[str, bool]:
        """Which have run, and have not been turned off."""
        replayed = self.execution.cuda_graphs and self._graphs is not None and self._graphs.checked
        return {"compiled": self.execution.compile and self._blocks.ran, "cuda_graphs": replayed}

    @property
    def _replays(self) -> bool:
        # Nor can CUDA capture the random state that gradient checkpointing restores.
        return bool(self._graphs and self.execution.cuda_graphs and not self.execution.gradient_checkpointing)

    @property
    def shared_tokens(self) -> float:
        """The share of this worker's tokens so far that shared prefixes have spared it."""
        return self._spared / max(self._tokens, 1)

    def _batches(self, step: Step[Arrays]) -> Step[Batch]:
        device, batches = self.world.device, []
        fills = self.execution.compile or (self._replays and len(step.micro_batches) == 1)
        for arrays in step.micro_batches:
            static = self.recipe.steady(self.model, arrays, device, self.dtype) if fills else None
            batches.append(Batch(static or arrays, device, static is not None))
        return Step(step.number, batches, step.real, step.examples, step.tokens)

    def stage(self, step: Step[Arrays], shares: bool = True) -> Step[Batch]:
        """The host's work for a step, which another thread may do."""
        shared, tokens = self.share_prefixes(step, training=True) if shares else step, step.tokens / self.world.size
        spared = sum(len(each["keys"]) - len(each["input_ids"]) for each in shared.micro_batches if "keys" in each)
        staged, device = self._batches(shared), self.world.device
        # Without flash attention, sharing has no static shapes, which are worth about half of a step.
        loses = 0 < spared < tokens / 2 and not all(batch.static_shapes for batch in staged.micro_batches)
        if loses and (plain := self._batches(step)).micro_batches[0].static_shapes:
            staged, spared = plain, 0
        self._tokens, self._spared = self._tokens + tokens * shares, self._spared + spared
        if device.type == "cuda":
            with torch.cuda.device(device):  # or pinning would open the first GPU too
                for batch in staged.micro_batches:
                    batch.stage()
        return staged

    def step(self, step: Step[Batch], lr_factor: float) -> Tensor:
        """Trains on this worker's share. Returns the whole step's loss, its gradient norm, and 1 if it was skipped.

        A `Fallback` says how to try again.
        """
        if not self.model.training:  # a callback has left it in eval mode
            self.model.train()
        buffers, self._updating = [buffer.clone() for buffer in self._buffers], False
        try:
            with self._graphs.recorder.step() if self._graphs and self._replays else nullcontext():
                return self._run(self._checked_work(step), step, lr_factor)
        except Exception as error:
            if self._updating or not (fallback := self._fallback(error)):
                raise
        # The tracebacks hold the failed pass's activations, and would keep their memory from the next try.
        fallback.__traceback__ = fallback.__context__ = None
        self.model.zero_grad()
        self._restore(buffers)
        gc.collect()
        raise fallback

    def _fallback(self, error: Exception) -> Fallback | None:
        if isinstance(error, Fallback):
            return error
        if hardware.is_out_of_memory(error):
            smaller = self.execution.after_out_of_memory(self.recipe.config, self.world.size)
            return Fallback(f"out of memory; going on with {smaller}", smaller) if smaller else None
        if self.execution.compile and (not self._compiling_checked or compiling.is_its_error(error)):
            return self._without("compile", self_check.one_line(error))
        return None

    def _without(self, fast_path: str, problem: str, together: bool = False) -> Fallback:
        changes: dict[str, Any] = {fast_path: False}
        return Fallback(f"train.{fast_path} is turned off: {problem}", replace(self.execution, **changes), together)

    def _checked_work(self, step: Step[Batch]) -> Work:
        """The fastest way to do this step. Before a way is first used, it is compared with the plain one."""
        work = partial(self._step, step.real, self.execution.compile)
        if self.execution.compile and not self._compiling_checked:
            first, real = replace(step, micro_batches=step.micro_batches[:1]), min(1, step.real)
            plain, fast = (partial(self._tried, partial(self._step, real, each), first) for each in (False, True))
            static = self.world.maximum(first.micro_batches[0].static_shapes)[0]
            if static and (problem := self_check.disagreement(plain, fast, self_check.OTHER_ROUNDING)):
                raise self._without("compile", problem, together=True)
            self._compiling_checked = True
        if not (self._graphs and self._replays):
            return work
        try:
            replay = self._graphs.replayer(work, step.micro_batches)
        except Exception as error:
            self._updating = False  # recording runs no kernel
            raise self._without("cuda_graphs", self_check.one_line(error)) from None
        if replay and not self._graphs.checked:
            plain, fast = (partial(self._tried, each, step) for each in (work, replay))
            if problem := self_check.disagreement(plain, fast, self_check.SAME_KERNELS):
                raise self._without("cuda_graphs", problem)
            self._graphs.checked = True
        return replay or work

    def _tried(self, work: Work, step: Step[Batch], seed: int) -> Tensor:
        """A step that changes nothing."""
        buffers = [buffer.clone() for buffer in self._buffers]
        result = self._run(work, replace(step, number=step.number + seed), -1.0)
        self._restore(buffers)
        return result

    def _restore(self, buffers: list[Tensor]) -> None:
        for buffer, before in zip(self._buffers, buffers, strict=True):
            buffer.copy_(before)

    def _run(self, work: Work, step: Step[Batch], lr_factor: float) -> Tensor:
        seed_torch(self.recipe.config.seed, 1, step.number, self.world.rank)
        numbers: list[Any] = [lr_factor, float(step.tokens)]
        if self.world.device.type == "cuda":  # as a replay has them, so that it gives the same bits
            numbers = [torch.full((), number, device=self.world.device) for number in numbers]
        return work(step.micro_batches, *numbers)

    def _step(
        self, real: int, compiles: bool, batches: list[Batch], lr_factor: Tensor | float, tokens: Tensor | float
    ) -> Tensor:
        # The count is known only after the passes. Until then the tokens stand in for it, to keep fp16 in range.
        provisional = self._loss_scale / tokens
        loss, count = self.world.sum(self._passes(real, batches, provisional, compiles)).float()
        count = count.clamp(min=1e-30)
        self._updating = True  # an update that fails half-way cannot be repeated
        norm, skipped = self.optimizer.step(lr_factor, count * provisional, loss)
        self._updating = False
        if self.dtype == torch.float16:
            torch._amp_update_scale_(self._loss_scale, self._clean_steps, skipped, 2.0, 0.25, _LOSS_SCALE_GROWS_AFTER)
        return torch.stack([loss / count, norm, skipped])

    def _passes(self, real: int, batches: list[Batch], scale: Tensor | float, compiles: bool = False) -> Tensor:
        """Leaves the gradients, times `scale`. Returns the summed loss and count of the first `real` batches."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for number, batch in enumerate(batches):
            compiled = self._blocks.used() if compiles and batch.static_shapes else nullcontext()
            with self._exchanging(number == len(batches) - 1), compiled:
                with hardware.autocast(self.world.device, self.dtype):
                    sums = self._module(batch)
                objective = sums["loss"] + sums["penalty"] if "penalty" in sums else sums["loss"]
                # DDP and FSDP average over the workers, and the sum is wanted.
                torch.autograd.backward(objective * (scale * (self.world.size * (number < real))))
            if number < real:
                totals[0] += torch.as_tensor(sums["loss"]).detach()
                totals[1] += sums["count"]
        return totals

    def _exchanging(self, last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once a step. FSDP does after each pass, or it would hold them whole."""
        if last or not isinstance(self._module, nn.parallel.DistributedDataParallel):
            return nullcontext()
        return self._module.no_sync()
