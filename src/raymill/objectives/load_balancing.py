"""Losses that spread tokens over a mixture's experts. Each is of one example, so that batches do not change it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raymill.engine.recipe import Batch


def top_k_loss(routers: Sequence[Tensor], chosen: int, batch: Batch) -> Tensor:
    """transformers' load-balancing loss of each example alone, times the example's labels, summed."""
    shares, example = torch.stack(list(routers)).softmax(-1, torch.float32), (batch["positions"] == 0).cumsum(0) - 1
    choices = torch.zeros_like(shares).scatter_(-1, shares.topk(chosen).indices, 1.0)
    lengths, experts = batch["lengths"][:, None], shares.shape[-1]
    load, share = (
        shares.new_zeros(len(lengths), experts).index_add(0, example, values.mean(0)) / lengths
        for values in (choices, shares)
    )
    return (load * share).sum(1)[example[batch["rows"]]].sum() * experts


def switch_loss(logits: Tensor, row_of: Tensor, lengths: Tensor) -> Tensor:
    """Switch Transformer's loss of each row, times the row's tokens, summed, and averaged over the layers.

    `logits` are the routers', `[layers, tokens, experts]`. A row whose tokens spread evenly adds its length.
    """
    layers, _, experts = logits.shape
    probabilities = logits.softmax(-1, torch.float32)
    choices = torch.zeros_like(probabilities).scatter_(-1, probabilities.argmax(-1, keepdim=True), 1.0)
    loads = probabilities.new_zeros(layers, len(lengths), experts).index_add_(1, row_of, choices) / lengths[:, None]
    return (loads[:, row_of] * probabilities).sum() * (experts / layers)
