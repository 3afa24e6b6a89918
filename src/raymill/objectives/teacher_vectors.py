"""How far a student's vector for each token is from its teacher's."""

from typing import Any

import torch
from torch import Tensor

_SHORTEST = 1e-8  # as in torch's cosine_similarity


class VectorLoss(torch.autograd.Function):
    """The loss, the mean squared errors and the cosines, each summed over the tokens. Only the loss has a gradient."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, targets: Tensor, weight: float) -> tuple[Tensor, Tensor, Tensor]:
        ours, theirs = (values.norm(dim=1, keepdim=True).clamp_(min=_SHORTEST) for values in (vectors, targets))
        errors = (vectors - targets).norm(dim=1).square_() / vectors.shape[1]
        cosines = (vectors * targets).sum(1, keepdim=True) / (ours * theirs)
        # A token's gradient is a multiple of its vector minus a multiple of its target.
        slope = 2 / vectors.shape[1]
        ctx.save_for_backward(vectors, targets, slope + weight * cosines / ours**2, slope + weight / (ours * theirs))
        return errors.sum() + weight * (1 - cosines).sum(), errors.sum(), cosines.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor, None, None]:
        vectors, targets, of_vectors, of_targets = ctx.saved_tensors
        return (vectors * (grad * of_vectors)).addcmul_(targets, grad * of_targets, value=-1), None, None
