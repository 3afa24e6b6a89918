"""Dropout. On CPU the bits are drawn in bulk: torch's one draw per element takes up to a third of a step."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


def keep_mask(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """Bytes that are 1 where an element stays, and the factor that keeps the mean. The rate is met to 2**-17."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    # Seeded from torch's generator, so that `manual_seed` and gradient checkpointing govern it.
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-shape.numel() // 4))
    kept = bits.view(np.uint16)[: shape.numel()] >= dropped
    return torch.from_numpy(kept.view(np.uint8)).view(shape), _LEVELS / (_LEVELS - dropped)


def dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    if not values.is_cpu or torch.compiler.is_compiling():
        return nn.functional.dropout(values, rate)
    kept, factor = keep_mask(values.shape, rate)
    return values * kept.to(values.dtype).mul_(factor)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input
