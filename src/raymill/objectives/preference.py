"""Direct preference optimization (Rafailov et al., arXiv 2305.18290). Examples come in pairs, the chosen one first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raymill.engine.recipe import Batch, Sums
from raymill.objectives.next_token import Logits, cross_entropy


@torch.no_grad()
def log_probs(logits: Logits, batch: Batch) -> Tensor:
    """Of each example's answer. In fp64, as what counts is a small difference of large sums."""
    losses = cross_entropy(logits, batch["targets"])[1].double()
    totals = losses.new_zeros(len(batch.host["label_counts"]))
    return -totals.index_add_(0, batch["owners"], losses * batch["real"] if batch.static_shapes else losses)


@dataclass(frozen=True)
class Preference:
    beta: float

    def __call__(self, logits: Logits, batch: Batch) -> Sums:
        own = log_probs(logits, batch)
        # A trial pass before training has no reference, and needs none: the model still is the reference.
        rewards = self.beta * (own - (batch["reference"] if "reference" in batch.host else own))
        margins = rewards[0::2] - rewards[1::2]
        loss = torch.nn.functional.softplus(-margins).sum().float()
        if not torch.is_grad_enabled():
            sums = {"right": (margins > 0).sum(), "margin": margins.sum(), "chosen": rewards[0::2].sum()}
            return {"loss": loss, "count": len(margins), **sums}
        # The gradient is that of a cross-entropy in which the chosen answer counts up and the rejected one down.
        slopes = self.beta * torch.sigmoid(-margins).float()
        weights = torch.stack([slopes, -slopes], 1).flatten()[batch["owners"]]
        weights = weights * batch["real"] if batch.static_shapes else weights
        weighted = cross_entropy(logits, batch["targets"], weights)[0]
        return {"loss": loss + (weighted - weighted.detach()), "count": len(margins)}
