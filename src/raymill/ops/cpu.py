"""Linear layers, RMS norm and dropout that are quicker on CPU. On other devices they are torch's own.

Large matrix multiplications go to oneDNN, which is twice as fast as MKL on AMD cores. RMS norm borrows the fused
backward pass of LayerNorm. Dropout draws its bits in bulk, as one draw per element takes up to a third of a step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymill.ops import simulation

# The choice goes by shape and is never timed: the two libraries round differently, so noise in a timing would change
# a run's bits. Below this many multiplications, or with a side under `_THINNEST`, oneDNN's set-up outweighs its gain.
_ONEDNN_FROM = 1 << 24
# oneDNN caches its set-up for each shape. A round number of tokens is likely to recur, so there it pays sooner.
_ROUND_TOKENS, _ROUND_FROM = 256, 1 << 21
_THINNEST = 48
_FEW_TOKENS = 256  # fewer are cheaper to transpose than to bring into oneDNN's layout
# With AVX2 alone, MKL is the quicker.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def matmul_dtype(values: Tensor) -> torch.dtype:
    """The type in which these would be multiplied: autocast's, or else their own."""
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    if (
        not (HAS_ONEDNN and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32)
        or torch.compiler.is_compiling()
        or simulation.active
    ):
        return False
    count = inputs.numel() // inputs.shape[-1] if inputs.numel() else 0
    least = _ONEDNN_FROM if count % _ROUND_TOKENS else _ROUND_FROM
    large = count * weight.numel() >= least and min(count, *weight.shape) >= _THINNEST
    return large and not torch.is_autocast_enabled("cpu")


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, for use where no gradient is recorded."""
    if _suits_onednn(inputs, weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """`grad.T @ inputs`, without a transposed copy where oneDNN does it."""
    if _suits_onednn(grad.T, inputs.T) and len(inputs) >= _FEW_TOKENS:
        return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), inputs.to_mkldnn(), grad, False)[0]
    return matmul(grad.T, inputs.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return matmul(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        weight_grad = None
        if for_weight:  # in the weight's own layout, which spares autograd a copy
            weight_grad = weight_gradient(grad, inputs) if weight.is_contiguous() else weight_gradient(inputs, grad).T
        return matmul(grad, weight.T) if for_inputs else None, weight_grad, grad.sum(0) if for_bias else None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    return _Linear.apply(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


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
    # Autocast would widen the input, and each layer that reads the result would then narrow it again.
    dtype = matmul_dtype(values)
    with torch.autocast(values.device.type, enabled=False):
        if simulation.active:  # it keeps for the backward pass what CUDA's fused kernel keeps
            return _RMSNorm.apply(values, weight.to(values.dtype), eps).to(dtype)
        if values.is_cpu and values.dtype != torch.float64 and not torch.compiler.is_compiling():
            return _RMSNorm.apply(values.float(), weight.float(), eps).to(dtype)
        return nn.functional.rms_norm(values, weight.shape, weight.to(values.dtype), eps).to(dtype)


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, values: Tensor) -> Tensor:
        return rms_norm(values, self.weight, self.eps)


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
    if simulation.is_gpu(values.device) or torch.compiler.is_compiling():
        return torch.native_dropout(values, rate, True)[0]
    kept, factor = keep_mask(values.shape, rate)
    return values * kept.to(values.dtype).mul_(factor)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input
