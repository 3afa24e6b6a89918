"""`model.quantize: nf4`. The weights are plain tensors, so that FSDP, the compiler and the planner take them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula
from transformers.pytorch_utils import Conv1D

from raymill.ops import bnb
from raymill.ops.cpu import matmul_dtype

_BLOCK = 64  # weights that share a scale


def _dequantized(packed: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    state = bnb.functional().QuantState(scales.view(torch.float32), shape, None, _BLOCK, "nf4", dtype)
    return bnb.functional().dequantize_4bit(packed[:, None], state)


# An operator of its own, or the compiler would keep each layer's 16-bit weights for the backward pass.
@torch.library.custom_op("raymill::nf4_matmul", mutates_args=())
def _matmul(inputs: Tensor, packed: Tensor, scales: Tensor, shape: Sequence[int], transposed: bool) -> Tensor:
    weight = _dequantized(packed, scales, shape, inputs.dtype)
    return inputs @ (weight.T if transposed else weight)


@_matmul.register_fake
def _(inputs: Tensor, packed: Tensor, scales: Tensor, shape: Sequence[int], transposed: bool) -> Tensor:
    return inputs.new_empty(inputs.shape[0], shape[0 if transposed else 1])  # `len` would tie a graph to one size


@register_flop_formula(torch.ops.raymill.nf4_matmul)
def _flops(inputs: torch.Size, packed: torch.Size, scales: torch.Size, shape: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * inputs[0] * shape[0] * shape[1]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, scales, ctx.shape, ctx.transposed = inputs
    ctx.save_for_backward(packed, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _matmul(grad, *ctx.saved_tensors, ctx.shape, not ctx.transposed), None, None, None, None


_matmul.register_autograd(_backward, setup_context=_keep)


class NF4Linear(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        self.shape, self.dtype, self.bias = tuple(weight.shape), weight.dtype, layer.bias
        if weight.is_meta:
            packed = weight.new_empty(-(-weight.numel() // 2), dtype=torch.uint8)
            scales = weight.new_empty(-(-weight.numel() // _BLOCK), dtype=torch.float32)
        else:
            # By way of bf16, so that a model that is read in any type gets the same codes.
            rounded = weight.to("cuda" if torch.cuda.is_initialized() else "cpu", torch.bfloat16).contiguous()
            packed, state = bnb.functional().quantize_4bit(rounded, blocksize=_BLOCK, quant_type="nf4")
            scales = state.absmax
        # The scales pass for integers, which FSDP's mixed precision leaves as they are.
        self.packed, self.scales = (
            nn.Parameter(part.to(weight.device), False) for part in (packed.flatten(), scales.view(torch.int32))
        )
        layer.weight = None
        self._emptied = [layer]  # in a list, so that it is no submodule

    @property
    def weight(self) -> Tensor:
        """For the layers that read their neighbour's."""
        return _dequantized(self.packed, self.scales, self.shape, self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = matmul_dtype(inputs)
        result = _matmul(inputs.flatten(0, -2).to(dtype), self.packed, self.scales, self.shape, True)
        result = result if self.bias is None else result + self.bias.to(dtype)
        return result if inputs.ndim == 2 else result.unflatten(0, inputs.shape[:-1])

    def restored(self) -> nn.Module:
        (layer,) = self._emptied
        layer.weight = nn.Parameter(self.weight.T.contiguous() if isinstance(layer, Conv1D) else self.weight, False)
        return layer


def quantize(blocks: Sequence[nn.Module]) -> None:
    """The frozen linear layers, but for those that route tokens to experts."""
    for block in blocks:
        for name, layer in list(block.named_modules()):
            is_linear = isinstance(layer, nn.Linear | Conv1D) and "Router" not in type(layer).__name__
            if is_linear and not layer.weight.requires_grad:
                block.set_submodule(name, NF4Linear(layer))


def dequantize(lm: nn.Module) -> None:
    """To the weights that the adapter was trained on, which are not quite the original ones."""
    for name, layer in list(lm.named_modules()):
        if isinstance(layer, NF4Linear):
            lm.set_submodule(name, layer.restored())
