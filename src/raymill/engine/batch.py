"""A forward pass's input, and its way to the device."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from raymill.data.examples import Arrays
from raymill.ops.segments import Bounds, Grid, Layout, Segments

A = TypeVar("A")
B = TypeVar("B")


class Batch:
    """Collated arrays. `batch[name]` is on the device; `batch.host[name]` can be read without waiting for it."""

    def __init__(self, host: Arrays, device: torch.device, steady: bool = False) -> None:
        self.host, self.device = host, device
        self.steady = steady  # it comes from `Recipe.steady`
        self.moved: dict[str, Tensor] = {}
        self._staged: dict[str, Tensor] = {}

    def staged(self, name: str) -> Tensor:
        """A host tensor, pinned for a GPU. It is a copy, since an array in Ray's object store is read-only."""
        if name not in self._staged:
            array = self.host[name]
            dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
            self._staged[name] = torch.empty(array.shape, dtype=dtype, pin_memory=self.device.type == "cuda")
            self._staged[name].numpy()[...] = array
        return self._staged[name]

    def stage(self) -> "Batch":
        for name, array in self.host.items():
            if array.dtype.kind in "biuf":
                self.staged(name)
        return self

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.moved:
            self.moved[name] = self.staged(name).to(self.device, non_blocking=True)
        return self.moved[name]

    def layout(self, lengths: str = "lengths") -> Layout:
        if not self.steady:
            return Segments(self.host[lengths], self.device)
        if "bounds" in self.host:
            return Bounds(self["bounds"], len(self.host["longest"]))
        return Grid(self["slots"], self["real_keys"])


def ahead(items: Iterator[A], work: Callable[[A], B]) -> Generator[B, None, None]:
    """`work` of each item, done by a thread while the result before it is in use."""
    results = map(work, items)
    with ThreadPoolExecutor(1, "raymill-staging") as thread:
        coming = thread.submit(next, results, None)
        while (result := coming.result()) is not None:
            coming = thread.submit(next, results, None)
            yield result
