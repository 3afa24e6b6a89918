"""Matrix products. On CPU, large ones go to oneDNN, which is twice as fast as torch's default MKL on AMD cores."""

from typing import Any

import torch
from torch import Tensor, nn

# Below this many multiplications, or with a thin side, oneDNN's set-up costs more than it saves.
_ONEDNN_FROM = 1 << 24
# It keeps what it has set up for each shape, and a round number of rows comes again.
_ROUND_ROWS, _ROUND_FROM = 256, 1 << 21
_THINNEST = 48
_FEW_ROWS = 256  # fewer are cheaper to transpose than to bring into oneDNN's layout
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    if (
        not (HAS_ONEDNN and rows.is_cpu and rows.dtype == weight.dtype == torch.float32)
        or torch.compiler.is_compiling()
    ):
        return False
    count = rows.numel() // rows.shape[-1] if rows.numel() else 0
    least = _ONEDNN_FROM if count % _ROUND_ROWS else _ROUND_FROM
    large = count * weight.numel() >= least and min(count, *weight.shape) >= _THINNEST
    return large and not torch.is_autocast_enabled("cpu")


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, for use where no gradient is recorded."""
    if _suits_onednn(rows, weight):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """`grad.T @ rows`, without a transposed copy where oneDNN does it."""
    if _suits_onednn(grad.T, rows.T) and len(rows) >= _FEW_ROWS:
        return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), rows.to_mkldnn(), grad, False)[0]
    return product(grad.T, rows.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        weight_grad = None
        if for_weight:  # in the weight's own layout, which spares autograd a copy
            weight_grad = weight_gradient(grad, rows) if weight.is_contiguous() else weight_gradient(rows, grad).T
        return product(grad, weight.T) if for_rows else None, weight_grad, grad.sum(0) if for_bias else None


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(rows, weight):
        return nn.functional.linear(rows, weight, bias)
    return _Linear.apply(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
