"""A model on one worker's device, ready for forward passes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raymill import process
from raymill.data.examples import Arrays
from raymill.data.loading import Step
from raymill.engine import distributed, hardware, self_check
from raymill.engine.distributed import World
from raymill.engine.execution import Execution
from raymill.engine.recipe import Batch, Recipe, Sums


def seed_torch(seed: int, *purpose: int) -> None:
    """Random state is a function of its purpose, so a checkpoint need not hold it."""
    state = int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(state)
    random.seed(state)  # a recipe may draw from these too
    np.random.seed(state % 2**32)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(state)


class EvalStep:
    def __init__(
        self, recipe: Recipe[Any, Any], assets: Path, world: World, execution: Execution | None = None
    ) -> None:
        self.recipe, self.world, self.execution = recipe, world, execution or Execution.asked(recipe.config, world.size)
        self.sharded = self.execution.sharded
        self.dtype = hardware.compute_dtype(recipe.config.train.precision, world.device)
        self.notices: list[str] = []
        self.model = self._load(assets)

    def _load(self, assets: Path) -> nn.Module:
        recipe, world = self.recipe, self.world
        self._set_up_device()
        seed_torch(recipe.config.seed, 0)
        with torch.device("meta") if self.sharded and not world.is_main else nullcontext():
            self.model = recipe.build(assets, self.dtype)
        if self.sharded:
            distributed.shard(self.model, recipe.blocks(self.model), world, self.dtype)
        else:
            for weight in self.model.parameters():  # widened on the device, so that the host never holds a copy
                if weight.requires_grad:
                    weight.data = weight.data.to(world.device).float().contiguous()
            self.model.to(world.device)
        with self.evaluating():
            self.notices += filter(None, [recipe.verify(self.model)])
        return self.model

    def _set_up_device(self) -> None:
        if self.world.device.type == "cpu":
            process.keep_freed_memory()
        else:  # SDPA and `varlen_attn` prefer cuDNN, which builds a plan for each new shape, and batches keep changing
            torch.backends.cuda.enable_cudnn_sdp(False)
        checks = self.execution.flash_attention
        problems = self.world.gather(
            self_check.check_flash_attention(self.world.device, self.dtype) if checks else None
        )
        if any(problems) or not checks:
            torch.backends.cuda.enable_flash_sdp(False)
            self.execution = replace(self.execution, flash_attention=False)
            self.notices += dict.fromkeys(filter(None, problems))

    def share_prefixes(self, step: Step[Arrays], training: bool) -> Step[Arrays]:
        """With the tokens that its examples share computed once. Under FSDP the count of passes has to stay."""
        real, fillers = step.micro_batches[: step.real], step.micro_batches[step.real :]
        parts = [[arrays] for arrays in real] if self.sharded else [real] * bool(real)
        passes = [arrays for part in parts for arrays in self.recipe.share_prefixes(self.model, part, training) or part]
        return replace(step, micro_batches=passes + fillers, real=len(passes))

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
            with torch.no_grad(), gathered, hardware.autocast(self.world.device, self.dtype, cached=not self.sharded):
                yield
        finally:
            self.model.train(training)
