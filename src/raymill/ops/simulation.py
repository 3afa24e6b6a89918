"""Lets a machine without a GPU plan for one: fake CPU tensors take the paths that CUDA tensors would."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

active = False


@contextmanager
def as_on_gpu() -> Iterator[None]:
    global active
    active = True
    try:
        yield
    finally:
        active = False


def is_gpu(device: torch.device) -> bool:
    return active or device.type == "cuda"
