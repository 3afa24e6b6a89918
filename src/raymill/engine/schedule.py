"""The learning rate as a pure function of the step."""

import math

from raymill.config import Train


def rate_factor(train: Train, step: int, steps: int) -> float:
    """The share of the peak rate that a step uses. Steps count from 0, and none of them has rate 0."""
    warmup = round(train.warmup * steps if train.warmup < 1 else train.warmup)
    if step < warmup:
        risen = step / warmup if train.warmup_from else (step + 1) / (warmup + 1)
        return train.warmup_from + (1 - train.warmup_from) * risen
    if train.schedule == "constant":
        return 1.0
    done = (step - warmup) / (steps - warmup)
    left = 1 - done if train.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    floor = train.min_lr / train.lr
    return floor + (1 - floor) * left
