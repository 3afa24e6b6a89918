"""RMS norm. Torch fuses it on CUDA only; on CPU, LayerNorm's fused backward pass does most of the work."""

from typing import Any

import torch
from torch import Tensor, nn


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        values = values.contiguous()
        scale = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(values, weight, scale)
        return (values * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        values, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        for_values, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, values, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # LayerNorm took out the gradient's mean, which RMS norm keeps.
        return for_values.addcmul_((grad @ weight).unsqueeze(-1), scale, value=1 / len(weight)), for_weight, None


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    plain = values.is_cpu and values.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and not torch.compiler.is_compiling():
        return _RMSNorm.apply(values, weight, eps)
    return nn.functional.rms_norm(values, weight.shape, weight.to(values.dtype), eps)


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, values: Tensor) -> Tensor:
        return rms_norm(values, self.weight, self.eps)
