"""Cross-entropy straight from hidden states, a chunk of rows at a time, so that all logits never exist at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raymill.engine.compiling import fused
from raymill.engine.recipe import Batch, Sums
from raymill.ops import simulation
from raymill.ops.cpu import matmul, matmul_dtype, weight_gradient

# Logits held at once. Fewer rows than 512 would leave the matrix multiplications bound by memory.
_CPU_LOGITS, _GPU_LOGITS = 1 << 22, 1 << 29
_FEWEST_ROWS = 512
# A GPU's fast matrix kernels need sizes that are a multiple of this, and a vocabulary's may be anything.
_ALIGNMENT = 8

# Each row's token, or what gives some rows' probabilities of all tokens.
type Targets = Tensor | Callable[[slice], Tensor]


@dataclass(frozen=True)
class Logits:
    """`cap * tanh(scale * hidden @ cat(head).T / cap)`, not yet computed. Without a head, `hidden` is the logits."""

    hidden: Tensor
    head: Sequence[Tensor] = ()
    scale: float = 1.0
    cap: float | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the parts of the vocabulary."""
        return tuple(map(len, self.head)) or (self.hidden.shape[1],)

    def rows(self, chosen: slice, dtype: torch.dtype) -> Tensor:
        """Some of them in fp32, without a gradient."""
        hidden = self.hidden[chosen]
        parts = [matmul(hidden.to(dtype), weight.to(dtype)) for weight in self.head] or [hidden.clone()]
        return _joined(parts, self.sizes, self.scale, self.cap)


@dataclass(frozen=True)
class _Options:
    scale: float
    cap: float | None
    smoothing: float
    dtype: torch.dtype
    recording: bool
    sizes: tuple[int, ...]


def _joined(parts: Sequence[Tensor], sizes: Sequence[int], scale: float, cap: float | None) -> Tensor:
    pieces = [part[:, :size] for part, size in zip(parts, sizes, strict=True)]
    logits = (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).float()
    if scale != 1:
        logits *= scale
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


@fused
def _chunk(
    targets: Tensor, *parts: Tensor, options: _Options, with_gradient: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Each row's loss, and either the count of right guesses or the gradient of each part of the logits."""
    logits = _joined(parts, options.sizes, options.scale, options.cap)
    slope = 1 - (logits / options.cap).square() if options.cap and with_gradient else None
    soft, smoothing = targets.ndim == 2, options.smoothing
    right = (logits.argmax(1) == targets).sum() if not (with_gradient or soft) else logits.new_zeros(()).long()
    # In place, a chunk needs half the memory. Without such writes, the compiler makes one kernel of it.
    compiled = torch.compiler.is_compiling()
    log_probs = logits.log_softmax(1) if compiled else torch.log_softmax(logits, 1, out=logits)
    if soft:
        losses = targets.xlogy(targets).addcmul_(targets, log_probs, value=-1).sum(1)
    else:
        losses = -log_probs.gather(1, targets[:, None])[:, 0] * (1 - smoothing)
    if smoothing:
        losses -= log_probs.mean(1) * smoothing
    if not with_gradient:
        return losses, right, []
    if soft:
        grad = log_probs.exp_().sub_(targets)
    elif compiled:
        columns = torch.arange(logits.shape[1], device=logits.device)
        grad = log_probs.exp() - (columns == targets[:, None]) * (1 - smoothing)
    else:
        grad = log_probs.exp_().scatter_add_(1, targets[:, None], log_probs.new_full((len(targets), 1), smoothing - 1))
    if smoothing:
        grad -= smoothing / grad.shape[1]
    if slope is not None:
        grad *= slope
    grads = zip(grad.split(options.sizes, 1), parts, strict=True)
    return losses, right, [_padded(piece.to(options.dtype).contiguous(), part.shape[1], 1) for piece, part in grads]


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    most = _CPU_LOGITS // vocabulary
    # A small pass may be all that fits the card, and then its chunks must be small too.
    if simulation.is_gpu(hidden.device):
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
        ctx: Any, hidden: Tensor, targets: Targets, weights: Tensor | None, options: _Options, *head: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        with_gradient = options.recording and any(ctx.needs_input_grad)
        multiple = _ALIGNMENT if simulation.is_gpu(hidden.device) else 1
        cast = [_padded(part.to(options.dtype), len(part) + -len(part) % multiple, 0) for part in head]
        count = _chunk_rows(hidden, sum(options.sizes))
        losses, right = hidden.new_empty(len(hidden), dtype=torch.float32), hidden.new_zeros((), dtype=torch.int64)
        hidden_grad = torch.zeros_like(hidden) if with_gradient else hidden
        head_grads: list[Tensor | None] = [None] * len(head)
        for chosen in (slice(at, at + count) for at in range(0, max(len(hidden), 1), count)):
            rows = hidden[chosen].to(options.dtype)
            losses[chosen], chunk_right, grads = _chunk(
                # A copy, or the compiler would specialize on the offset.
                targets(chosen) if callable(targets) else targets[chosen].clone(),
                *([matmul(rows, part) for part in cast] or [rows.clone()]),
                options=options,
                with_gradient=with_gradient,
            )
            right += chunk_right
            if grads and weights is not None:
                rows = (rows * weights[chosen, None]).to(options.dtype)
            for number in range(len(grads)):
                hidden_grad[chosen] += matmul(grads[number], cast[number].T) if head else grads[0]
                if head and ctx.needs_input_grad[4 + number]:
                    head_grads[number] = _add_weight_gradient(head_grads[number], grads[number], rows)
            del grads
        if with_gradient and weights is not None:
            hidden_grad *= weights[:, None]
        trimmed = [grad if grad is None else grad[: len(part)] for grad, part in zip(head_grads, head, strict=True)]
        ctx.grads, ctx.scale = [hidden_grad, None, None, None, *trimmed], options.scale
        ctx.mark_non_differentiable(losses, right)
        return (losses if weights is None else losses * weights).sum(), losses, right

    @staticmethod
    def backward(ctx: Any, outer: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return tuple(None if grad is None else grad.mul_(outer * ctx.scale) for grad in grads)


def cross_entropy(
    logits: Logits, targets: Targets, weights: Tensor | None = None, smoothing: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the rows' losses, each times its weight. From probabilities, a loss is their KL divergence.

    Also each row's loss, without a gradient, and under `no_grad` the count of rows whose largest logit is the target.
    """
    dtype = matmul_dtype(logits.hidden) if logits.head else torch.float32
    with torch.autocast(logits.hidden.device.type, enabled=False):
        options = _Options(logits.scale, logits.cap, smoothing, dtype, torch.is_grad_enabled(), logits.sizes)
        return _CrossEntropy.apply(logits.hidden, targets, weights, options, *logits.head)


@torch.no_grad()
def token_losses(logits: Logits, batch: Batch) -> Tensor:
    """The cross-entropy of each label, and 0 for fillers."""
    losses = cross_entropy(logits, batch["targets"])[1]
    return losses * batch["real"] if batch.static_shapes else losses


def loss_of_tokens(logits: Logits, batch: Batch, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of what `function` makes of `token_losses`, with its gradient. The logits are computed twice for it."""
    losses = token_losses(logits, batch)
    if not torch.is_grad_enabled():
        return function(losses).sum()
    # The hooks by which memory is measured keep no tensor.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        (slopes,) = torch.autograd.grad(loss := function(losses.requires_grad_()).sum(), losses)
    weighted = cross_entropy(logits, batch["targets"], slopes * batch["real"] if batch.static_shapes else slopes)[0]
    return loss.detach().float() + (weighted - weighted.detach())


def next_token(logits: Logits, batch: Batch) -> Sums:
    loss, _, right = cross_entropy(logits, batch["targets"], batch.real)
    return {"loss": loss, "count": batch.labels, "right": right}
