"""How far a run has come. Each checkpoint holds this."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0  # steps done, which is also the position in the plan and in the schedule
    examples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0
    eval_seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int = 0  # of the latest periodic evaluation
    best_step: int | None = None  # of the checkpoint with the best `train.best_metric`
    best_loss: float | None = None  # that metric, negated if more is better
    evaluations_without_gain: int = 0
    stopped: bool = False  # by a callback of the user's
    eval_examples: int | None = None  # of each periodic evaluation
    previews: list[dict[str, Any]] = field(default_factory=list)

    def is_best(self, loss: float) -> bool:
        return math.isfinite(loss) and (self.best_loss is None or loss < self.best_loss)
