"""Muon: momentum, orthogonalised. Matrices of one shape are done together, which torch's own Muon does not do."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.9
# Of the quintic Newton-Schulz iteration, as published by Keller Jordan.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Moves the singular values of each of `[count, rows, columns]` near 1. There are no more rows than columns."""
    a, b, c = _COEFFICIENTS
    result = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(_ITERATIONS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result.float()


def _wide(matrices: Tensor) -> Tensor:
    matrices = matrices.view(-1, *matrices.shape[-2:])
    return matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices


def muon_step(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    momenta: Sequence[Tensor],
    lr: Tensor | float,
    decay: float,
    go: Tensor,
) -> None:
    """Updates in place. `go` is 1, or 0 for a step that must change nothing; the gradients are finite either way."""
    shapes: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    pull = go * (1 - MOMENTUM)
    for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
        momentum.lerp_(grad, pull)
        shapes[_wide(weight).shape[1:]].append((_wide(weight), _wide(grad.lerp_(momentum, MOMENTUM))))
    if decay:
        torch._foreach_mul_(list(weights), 1 - go * (lr * decay))
    for (_, columns), pairs in shapes.items():
        targets, directions = zip(*pairs, strict=True)
        # Scaled to the root mean square of a typical AdamW update, so that both take the same learning rate.
        updates = orthogonalise(torch.cat(directions)).mul_(go * (lr * 0.2 * columns**0.5))
        torch._foreach_sub_(list(targets), updates.split([len(target) for target in targets]))
