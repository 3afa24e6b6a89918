"""Cross-entropy straight from hidden states, a chunk of rows at a time, so that all logits never exist at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raymill.ops.cpu import matmul, weight_gradient

# Logits held at once. Fewer rows than 512 would leave the matrix multiplications bound by memory.
_CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28}
_FEWEST_ROWS = 512


@dataclass(frozen=True)
class _Options:
    scale: float
    cap: float | None
    smoothing: float
    dtype: torch.dtype
    recording: bool


def _chunk(
    rows: Tensor, weights: list[Tensor], targets: Tensor, options: _Options, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The summed loss, and either the count of right guesses or the gradient of the logits."""
    pieces = [matmul(rows, weight) for weight in weights]
    logits = (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).float()
    del pieces
    if options.scale != 1:
        logits *= options.scale
    slope = None
    if options.cap:
        slope = 1 - logits.div_(options.cap).tanh_().square()
        logits *= options.cap
    targets = targets[:, None]
    right = (logits.argmax(1, keepdim=True) == targets).sum() if not with_gradient else targets.new_zeros(())
    log_probs = torch.log_softmax(logits, 1, out=logits)
    loss = -log_probs.gather(1, targets).sum() * (1 - options.smoothing)
    if options.smoothing:
        loss -= log_probs.mean(1).sum() * options.smoothing
    if not with_gradient:
        return loss, right, None
    grad = log_probs.exp_().scatter_add_(1, targets, log_probs.new_full(targets.shape, options.smoothing - 1))
    if options.smoothing:
        grad -= options.smoothing / grad.shape[1]
    if slope is not None:
        grad *= slope
    return loss, right, grad.to(options.dtype)


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient on the spot, while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, options: _Options, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        with_gradient = options.recording and any(ctx.needs_input_grad)
        cast = [weight.to(options.dtype) for weight in weights]
        sizes = [len(weight) for weight in weights]
        count = max(_FEWEST_ROWS, _CHUNK_LOGITS.get(hidden.device.type, 0) // sum(sizes))
        loss, right = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        hidden_grad = torch.zeros_like(hidden) if with_gradient else hidden
        weight_grads: list[Tensor | None] = [None] * len(weights)
        for at in range(0, max(len(hidden), 1), count):
            rows = hidden[at : at + count].to(options.dtype)
            chunk_loss, chunk_right, grad = _chunk(rows, cast, targets[at : at + count], options, with_gradient)
            loss += chunk_loss
            right += chunk_right
            for number, part in enumerate(grad.split(sizes, 1) if grad is not None else ()):
                part = part.contiguous() if part.is_cpu else part
                hidden_grad[at : at + count] += matmul(part, cast[number].T)
                if ctx.needs_input_grad[3 + number]:
                    more, sofar = weight_gradient(part, rows), weight_grads[number]
                    weight_grads[number] = more.to(weights[number].dtype) if sofar is None else sofar.add_(more)
        ctx.grads, ctx.scale = [hidden_grad, None, None, *weight_grads], options.scale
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
        options = _Options(scale, cap, smoothing, dtype, torch.is_grad_enabled())
        if real is None:
            return _CrossEntropy.apply(hidden, targets, options, *weights)
        # A row of zeros finds all tokens alike, and so has a known loss.
        loss, right = _CrossEntropy.apply(hidden * real[:, None], targets, options, *weights)
        return loss - (~real).sum() * math.log(sum(map(len, weights))), right
