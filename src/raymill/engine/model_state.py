"""What training changes in a model, and the model that a checkpoint holds."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymill.engine.eval_step import seed_torch
from raymill.engine.recipe import Recipe
from raymill.run.checkpoints import Checkpoint

_MAPPED_FROM_BYTES = 1 << 20


def model_state(model: nn.Module) -> dict[str, Tensor]:
    """Trained weights and saved buffers, by their names in a checkpoint."""
    saved = model.state_dict().keys()
    state: dict[str, Tensor] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    state |= {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {f"model/{name}": tensor for name, tensor in state.items()}


def model_of(
    recipe: Recipe[Any, Any], assets: Path, checkpoint: Checkpoint, frozen: torch.dtype = torch.float32
) -> nn.Module:
    """On the CPU, for saving. Large weights are mapped from a temporary file, as the host may not hold them all."""
    seed_torch(recipe.config.seed, 0)
    model: nn.Module = recipe.without_loss().build(assets, frozen)
    saved, offset = recipe.saved_dtype(model), 0
    with tempfile.TemporaryFile(prefix="raymill-") as file:
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            if (size := weight.numel() * saved.itemsize) < _MAPPED_FROM_BYTES:
                weight.data = weight.data.float()
                continue
            mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+", offset, size))
            weight.data, offset = mapped.view(saved).view(weight.shape), offset + size
    checkpoint.load_into(model_state(model))
    return model
