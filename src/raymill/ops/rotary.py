"""Rotary position embedding in 10 passes over memory, forward and backward, where transformers' takes about 25."""

from typing import Any

import torch
from torch import Tensor


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    result, half = heads * cos, heads.shape[-1] // 2
    result[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-sign)
    result[..., half:].addcmul_(heads[..., :half], sin[..., half:], value=sign)
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is `[..., tokens, heads, size]`. The others are `[..., tokens, size]`, with two equal halves."""
    return _Rotation.apply(heads, cos.unsqueeze(-2), sin.unsqueeze(-2))
