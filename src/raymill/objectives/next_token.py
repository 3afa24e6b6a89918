"""Cross-entropy straight from hidden states, a chunk of rows at a time, so that all logits never exist at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raymill.engine.compiling import fused
from raymill.ops import simulation
from raymill.ops.cpu import matmul, weight_gradient

# Logits held at once. Fewer rows than 512 would leave the matrix multiplications bound by memory.
_CPU_LOGITS, _GPU_LOGITS = 1 << 22, 1 << 29
_FEWEST_ROWS = 512
# A GPU's fast matrix kernels need sizes that are a multiple of this, and a vocabulary's may be anything.
_ALIGNMENT = 8


@dataclass(frozen=True)
class _Options:
    scale: float
    cap: float | None
    smoothing: float
    dtype: torch.dtype
    recording: bool
    sizes: tuple[int, ...]  # of the parts of the vocabulary


@fused
def _chunk(
    targets: Tensor, *parts: Tensor, options: _Options, with_gradient: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The summed loss, and either the count of right guesses or the gradient of each part of the logits."""
    pieces = [part[:, :size] for part, size in zip(parts, options.sizes, strict=True)]
    logits = (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).float()
    if options.scale != 1:
        logits *= options.scale
    slope = None
    if options.cap:
        slope = 1 - logits.div_(options.cap).tanh_().square()
        logits *= options.cap
    targets = targets[:, None]
    right = (logits.argmax(1, keepdim=True) == targets).sum() if not with_gradient else targets.new_zeros(())
    # In place, a chunk needs half the memory. Without such writes, the compiler makes one kernel of it.
    compiled = torch.compiler.is_compiling()
    log_probs = logits.log_softmax(1) if compiled else torch.log_softmax(logits, 1, out=logits)
    loss = -log_probs.gather(1, targets).sum() * (1 - options.smoothing)
    if options.smoothing:
        loss -= log_probs.mean(1).sum() * options.smoothing
    if not with_gradient:
        return loss, right, []
    if compiled:
        columns = torch.arange(logits.shape[1], device=logits.device)
        grad = log_probs.exp() - (columns == targets) * (1 - options.smoothing)
    else:
        grad = log_probs.exp_().scatter_add_(1, targets, log_probs.new_full(targets.shape, options.smoothing - 1))
    if options.smoothing:
        grad -= options.smoothing / grad.shape[1]
    if slope is not None:
        grad *= slope
    grads = zip(grad.split(options.sizes, 1), parts, strict=True)
    return loss, right, [_padded(piece.to(options.dtype).contiguous(), part.shape[1], 1) for piece, part in grads]


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    most = _CPU_LOGITS // vocabulary
    if simulation.is_gpu(
        hidden.device
    ):  # a small pass may be all that fits the card, and then its chunks must be small too
        most = max(min(_GPU_LOGITS // vocabulary, len(hidden) // 4), _GPU_LOGITS // 16 // vocabulary)
    return max(1, most // _FEWEST_ROWS) * _FEWEST_ROWS


def _padded(matrix: Tensor, size: int, dim: int) -> Tensor:
    missing = size - matrix.shape[dim]
    return nn.functional.pad(matrix, (0, missing) if dim else (0, 0, 0, missing)) if missing else matrix


def _add_weight_gradient(total: Tensor | None, grad: Tensor, rows: Tensor) -> Tensor:
    """In fp32: a sum over thousands of rows would pass the largest fp16 number."""
    if simulation.is_gpu(grad.device) and grad.dtype != torch.float32:
        if total is None:
            return torch.mm(grad.T, rows, torch.float32)
        # Fake tensors do not know this form in every torch, and it allocates nothing.
        return total if simulation.active else torch.addmm(total, grad.T, rows, torch.float32, out=total)
    more = weight_gradient(grad.float(), rows.float()) if grad.dtype == torch.float16 else weight_gradient(grad, rows)
    return more.float() if total is None else total.add_(more)


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient on the spot, while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, options: _Options, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        with_gradient = options.recording and any(ctx.needs_input_grad)
        multiple = _ALIGNMENT if simulation.is_gpu(hidden.device) else 1
        cast = [_padded(weight.to(options.dtype), len(weight) + -len(weight) % multiple, 0) for weight in weights]
        count = _chunk_rows(hidden, sum(options.sizes))
        loss, right = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        hidden_grad = torch.zeros_like(hidden) if with_gradient else hidden
        weight_grads: list[Tensor | None] = [None] * len(weights)
        for at in range(0, max(len(hidden), 1), count):
            rows = hidden[at : at + count].to(options.dtype)
            chunk_loss, chunk_right, grads = _chunk(
                targets[at : at + count].clone(),  # or the compiler would specialize on the offset
                *(matmul(rows, weight) for weight in cast),
                options=options,
                with_gradient=with_gradient,
            )
            loss += chunk_loss
            right += chunk_right
            for number in range(len(grads)):
                hidden_grad[at : at + count] += matmul(grads[number], cast[number].T)
                if ctx.needs_input_grad[3 + number]:
                    weight_grads[number] = _add_weight_gradient(weight_grads[number], grads[number], rows)
            del grads
        trimmed = [
            grad if grad is None else grad[:size] for grad, size in zip(weight_grads, options.sizes, strict=True)
        ]
        ctx.grads, ctx.scale = [hidden_grad, None, None, *trimmed], options.scale
        ctx.mark_non_differentiable(right)
        return loss, right

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return tuple(None if grad is None else grad.mul_(outer * ctx.scale) for grad in grads)


def cross_entropy(
    hidden: Tensor,
    weights: Sequence[Tensor],
    targets: Tensor,
    *,
    scale: float = 1.0,
    cap: float | None = None,
    smoothing: float = 0.0,
    real: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss of the logits `cap * tanh(scale * hidden @ cat(weights).T / cap)`.

    The second result counts the rows whose largest logit is the target. It is counted only under `no_grad`.
    Rows that are not `real` add nothing to the loss or to any gradient.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    with torch.autocast(kind, enabled=False):
        options = _Options(scale, cap, smoothing, dtype, torch.is_grad_enabled(), tuple(map(len, weights)))
        if real is None:
            return _CrossEntropy.apply(hidden, targets, options, *weights)
        # A row of zeros finds all tokens alike, and so has a known loss.
        loss, right = _CrossEntropy.apply(hidden * real[:, None], targets, options, *weights)
        return loss - (~real).sum() * math.log(sum(options.sizes)), right
