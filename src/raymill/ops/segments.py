"""Where the examples lie in a flat run of tokens.

`Segments` follows the lengths exactly, and so runs other kernels for each batch. `Bounds` and `Grid` describe a
*static* batch: it is filled up to round sizes, its shapes alone decide what runs, and so it compiles and replays.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_TOKEN_STEP, _WIDTH_STEP = 128, 16
_FEW_SLOTS = 1 << 15
# The padded scores (queries times keys) that one more call is worth.
_CALL_COST = {"cpu": 1 << 12, "cuda": 1 << 19}


class Segments:
    """Where the examples lie among the tokens. It is built on the host, so using it never waits for the device."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths, self.device = lengths.astype(np.int64), device
        self.longest = int(lengths.max())

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    @cached_property
    def bounds(self) -> Tensor:
        return self._to_device(np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32))

    @cached_property
    def buckets(self) -> list[np.ndarray]:
        """The lengths, in runs that are padded alike. Runs are long when the examples come longest first."""
        starts, width, waste = [], 0, 0
        for number, length in enumerate(self.lengths.tolist()):
            waste += width**2 - length**2
            if length > width or waste > _CALL_COST.get(self.device.type, 0):
                starts.append(number)
                width, waste = length, 0
        return np.split(self.lengths, starts[1:])

    @cached_property
    def _slots(self) -> Tensor | None:
        """Each token's place among the padded ones, unless there is no padding."""
        widths = np.concatenate([np.full(len(bucket), bucket[0]) for bucket in self.buckets])
        padding = widths - self.lengths
        if not padding.any():
            return None
        return self._to_device(np.arange(self.lengths.sum()) + np.repeat(np.cumsum(padding) - padding, self.lengths))

    @cached_property
    def real_keys(self) -> list[Tensor | None]:
        """For each bucket with padding, `[examples, 1, 1, width]`: true where there is a token."""
        masks = [np.arange(bucket[0]) < bucket[:, None, None, None] for bucket in self.buckets]
        return [None if mask.all() else self._to_device(mask) for mask in masks]

    def pad(self, tokens: Tensor) -> list[Tensor]:
        """`[tokens, ...]` as one `[examples, width, ...]` for each bucket, padded with zeros."""
        sizes = [len(bucket) * int(bucket[0]) for bucket in self.buckets]
        if self._slots is not None:
            tokens = tokens.new_zeros(sum(sizes), *tokens.shape[1:]).index_copy_(0, self._slots, tokens)
        parts = tokens.split(sizes) if len(sizes) > 1 else [tokens]
        return [part.unflatten(0, (len(bucket), -1)) for part, bucket in zip(parts, self.buckets, strict=True)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        flat = [bucket.flatten(0, 1) for bucket in buckets]
        tokens = torch.cat(flat) if len(flat) > 1 else flat[0]
        return tokens if self._slots is None else tokens.index_select(0, self._slots)


@dataclass(frozen=True)
class Bounds:
    """For flash attention. The filler tokens are one more example, and empty examples follow it."""

    bounds: Tensor
    longest: int  # or more


@dataclass(frozen=True)
class Grid:
    """A single bucket. The filler tokens lie in its padding."""

    slots: Tensor  # each token's place in the bucket
    real: Tensor  # `[examples, 1, 1, width]`

    @property
    def longest(self) -> int:
        return self.real.shape[-1]

    @property
    def real_keys(self) -> list[Tensor]:
        return [self.real]

    def pad(self, tokens: Tensor) -> list[Tensor]:
        examples, width, rest = self.real.shape[0], self.longest, tokens.shape[1:]
        return [
            tokens.new_zeros(examples * width, *rest).index_copy_(0, self.slots, tokens).view(examples, width, *rest)
        ]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        return buckets[0].flatten(0, 1).index_select(0, self.slots)


type AttentionLayout = Segments | Bounds | Grid


def round_tokens(count: int) -> int:
    return count + -count % _TOKEN_STEP


def filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), filler, values.dtype)])


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def static_bounds(lengths: np.ndarray) -> tuple[int, dict[str, np.ndarray]]:
    """The tokens of a static batch, and the arrays of its `Bounds`."""
    tokens, longest = round_tokens(int(lengths.sum())), max(_TOKEN_STEP, int(lengths.max()))
    bounds = filled(np.cumsum([0, *lengths], dtype=np.int32), 1 + _power_of_two(len(lengths) + 1), tokens)
    return tokens, {"bounds": bounds, "longest": np.zeros(_power_of_two(longest), bool)}


def static_grid(lengths: np.ndarray, most_slots: float) -> tuple[int, dict[str, np.ndarray]] | None:
    """The tokens of a static batch, and the arrays of its `Grid`. None if the lengths are too uneven for one bucket."""
    longest = int(lengths.max())
    if len(lengths) * longest > most_slots:
        return None
    real = np.arange(longest + -longest % _WIDTH_STEP) < lengths[:, None, None, None]
    slots = np.argsort(~real.ravel(), kind="stable")[: round_tokens(int(lengths.sum()))]
    return len(slots), {"slots": slots, "real_keys": real}


def on_grid(lengths: np.ndarray, by_token: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    """A static batch of short examples, with zeros for the filler tokens. `real` tells the others from them."""
    if not (found := static_grid(lengths, max(_FEW_SLOTS, 4 * int(lengths.sum())))):
        return None
    tokens, layout = found
    real = {"real": np.arange(tokens) < lengths.sum()}
    return layout | real | {name: filled(values, tokens) for name, values in by_token.items()}
