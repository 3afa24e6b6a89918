"""The KL divergence from a teacher's next-token distribution to the model's, at each label."""

from typing import Any

import torch
from torch import Tensor, nn

from raymill.engine.recipe import Batch, Sums
from raymill.objectives.next_token import Logits, cross_entropy
from raymill.ops.cpu import matmul_dtype


class TeacherLogits(nn.Module):
    def __init__(self, teacher: Any) -> None:
        super().__init__()
        self.teacher = teacher.requires_grad_(False)

    def forward(self, logits: Logits, batch: Batch) -> Sums:
        with torch.no_grad():
            taught = self.teacher.predict(batch)[0]
        size, dtype = sum(logits.sizes), matmul_dtype(taught.hidden)

        def probabilities(rows: slice) -> Tensor:
            # Models of one family pad their vocabulary to different sizes, with rows that no token has.
            shares = taught.rows(rows, dtype)[:, :size].softmax(1)
            return nn.functional.pad(shares, (0, size - shares.shape[1])) if shares.shape[1] < size else shares

        sums = {"loss": cross_entropy(logits, probabilities, batch.real)[0], "count": batch.labels}
        if torch.is_grad_enabled():
            return sums
        on_labels, _, right = cross_entropy(logits, batch["targets"])
        return sums | {"right": right, "cross_entropy": on_labels}
