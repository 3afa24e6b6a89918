"""Direct preference optimization (Rafailov et al., arXiv 2305.18290). Examples come in pairs, the chosen one first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raymill.engine.recipe import Batch, Sums
from raymill.objectives.next_token import Logits, loss_of_tokens, token_losses


def log_probs(losses: Tensor, batch: Batch) -> Tensor:
    """Of each example's answer, from `token_losses`. In fp64, as what counts is a small difference of large sums."""
    return -losses.new_zeros(len(batch.host["label_counts"])).double().index_add(0, batch["owners"], losses.double())


@dataclass(frozen=True)
class Preference:
    beta: float

    def _sums(self, losses: Tensor, batch: Batch) -> dict[str, Tensor]:
        own = log_probs(losses, batch)
        # A trial pass before training has no reference, and needs none: the model still is the reference.
        rewards = self.beta * (own - (batch["reference"] if "reference" in batch.host else own.detach()))
        margins = rewards[0::2] - rewards[1::2]
        sums = {"right": (margins > 0).sum(), "margin": margins.sum(), "chosen": rewards[0::2].sum()}
        return {"loss": torch.nn.functional.softplus(-margins).sum().float(), **sums}

    def __call__(self, logits: Logits, batch: Batch) -> Sums:
        pairs = len(batch.host["label_counts"]) // 2
        if not torch.is_grad_enabled():
            return {**self._sums(token_losses(logits, batch), batch), "count": pairs}
        return {"loss": loss_of_tokens(logits, batch, lambda losses: self._sums(losses, batch)["loss"]), "count": pairs}
