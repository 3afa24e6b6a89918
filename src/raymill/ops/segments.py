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


def _joined(buckets: list[Tensor]) -> Tensor:
    flat = [bucket.flatten(0, 1) for bucket in buckets]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


class Segments:
    """Where the examples lie among the tokens. It is built on the host, so using it never waits for the device."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths, self.device = lengths.astype(np.int64), device
        self.longest = int(lengths.max())

    def to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    @cached_property
    def bounds(self) -> Tensor:
        return self.to_device(np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32))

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
        return self.to_device(np.arange(self.lengths.sum()) + np.repeat(np.cumsum(padding) - padding, self.lengths))

    @cached_property
    def real_keys(self) -> list[Tensor | None]:
        """For each bucket with padding, `[examples, 1, 1, width]`: true where there is a token."""
        masks = [np.arange(bucket[0]) < bucket[:, None, None, None] for bucket in self.buckets]
        return [None if mask.all() else self.to_device(mask) for mask in masks]

    def pad(self, tokens: Tensor) -> list[Tensor]:
        """`[tokens, ...]` as one `[examples, width, ...]` for each bucket, padded with zeros."""
        sizes = [len(bucket) * int(bucket[0]) for bucket in self.buckets]
        if self._slots is not None:
            tokens = tokens.new_zeros(sum(sizes), *tokens.shape[1:]).index_copy_(0, self._slots, tokens)
        parts = tokens.split(sizes) if len(sizes) > 1 else [tokens]
        return [part.unflatten(0, (len(bucket), -1)) for part, bucket in zip(parts, self.buckets, strict=True)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        return _joined(buckets) if self._slots is None else _joined(buckets).index_select(0, self._slots)


@dataclass(frozen=True)
class Bounds:
    """For flash attention. The filler tokens are one more example, and empty examples follow it."""

    bounds: Tensor
    longest: int  # or more


@dataclass(frozen=True)
class Grid:
    """A fixed number of buckets. The filler tokens lie in their padding."""

    slots: Tensor  # each token's place among those of all buckets
    real_keys: list[Tensor]  # for each bucket, `[examples, 1, 1, width]`

    @property
    def longest(self) -> int:
        return self.real_keys[0].shape[-1]

    def pad(self, tokens: Tensor) -> list[Tensor]:
        sizes, rest = [real.numel() for real in self.real_keys], tokens.shape[1:]
        parts = tokens.new_zeros(sum(sizes), *rest).index_copy_(0, self.slots, tokens).split(sizes)
        return [part.view(len(real), real.shape[-1], *rest) for part, real in zip(parts, self.real_keys, strict=True)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        return _joined(buckets).index_select(0, self.slots)


@dataclass(frozen=True)
class Branches:
    """Causal examples whose first tokens may be computed in another: each one's queries are the last of its keys."""

    queries: Segments | Bounds
    keys: Segments | Bounds
    key_tokens: Tensor  # where each key is among the queries

    @cached_property
    def buckets(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For SDPA: the tokens of the padded queries and keys, which queries are real, and how far back each key is."""
        assert isinstance(self.queries, Segments) and isinstance(self.keys, Segments)
        asking, seen, move = self.queries.lengths, self.keys.lengths, self.queries.to_device
        starts, shape, needed = [0], (0, 0), 0
        for number, (rows, columns) in enumerate(zip(asking.tolist(), seen.tolist(), strict=True)):
            shape, needed = (max(shape[0], rows), max(shape[1], columns)), needed + rows * columns
            if (number + 1 - starts[-1]) * shape[0] * shape[1] - needed > _CALL_COST.get(self.queries.device.type, 0):
                starts.append(number)
                shape, needed = (rows, columns), rows * columns
        first_query, first_key, buckets = np.cumsum(asking) - asking, np.cumsum(seen) - seen, []
        for members in np.split(np.arange(len(asking))[:, None], starts[1:]):
            rows, columns = np.arange(asking[members].max()), np.arange(seen[members].max())
            own = np.minimum(rows, asking[members] - 1)  # padding repeats the last token
            keys = self.key_tokens[move(first_key[members] + np.minimum(columns, seen[members] - 1))]
            behind = (
                move((seen[members] - asking[members] + own).astype(np.int32))[:, None, :, None] - move(columns).int()
            )
            buckets.append((move(first_query[members] + own), keys, move(np.flatnonzero(rows == own)), behind))
        return buckets


type AttentionLayout = Segments | Bounds | Grid


def round_tokens(count: int, among: int = 0) -> int:
    """Up to a multiple of 128 or, for fewer shapes among large batches, of a 32nd to a 64th of their tokens."""
    return count + -count % _step(among or count)


def _step(tokens: int) -> int:
    return max(_TOKEN_STEP, _power_of_two(tokens) // 64)


def filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), filler, values.dtype)])


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def static_bounds(lengths: np.ndarray, least_fillers: int = 0) -> tuple[int, dict[str, np.ndarray]]:
    """The tokens of a static batch, and the arrays of its `Bounds`."""
    tokens = round_tokens(int(lengths.sum()) + least_fillers)
    longest = max(_step(tokens) + least_fillers, int(lengths.max()))  # the fillers may be the longest example
    bounds = filled(np.cumsum([0, *lengths], dtype=np.int32), 1 + _power_of_two(len(lengths) + 1), tokens)
    return tokens, {"bounds": bounds, "longest": np.zeros(_power_of_two(longest), bool)}


def static_branches(arrays: dict[str, np.ndarray]) -> tuple[int, dict[str, np.ndarray]]:
    """The same for `Branches`. The filler example has a query, and no fewer keys than queries."""
    tokens, queries = static_bounds(arrays["lengths"], 1)
    count, keys = static_bounds(arrays["key_lengths"], tokens - int(arrays["lengths"].sum()))
    places = {"keys": filled(arrays["keys"], count, tokens - 1), "key_bounds": keys["bounds"]}
    return tokens, places | {"bounds": queries["bounds"], "longest": keys["longest"]}


def static_grid(lengths: np.ndarray, buckets: int = 1) -> tuple[int, dict[str, np.ndarray]]:
    """The tokens of a static batch, and the arrays of its `Grid`."""
    # Each bucket spans the same ratio of lengths. Even ones stay in the first, so that their shapes come again.
    ratio = max(2.0, (lengths.max() / lengths.min()) ** (1 / buckets))
    bucket_of = (lengths[:, None] < lengths.max() / ratio ** np.arange(1, buckets)).sum(1)
    starts, masks = np.zeros(len(lengths), np.int64), list[np.ndarray]()
    for members in (np.flatnonzero(bucket_of == bucket) for bucket in range(buckets)):
        longest = int(lengths[members].max(initial=1))
        width = longest + -longest % _WIDTH_STEP
        starts[members] = sum(mask.size for mask in masks) + width * np.arange(len(members))
        # The compiler would make other kernels for a bucket of no or one example.
        sizes = filled(lengths[members], max(len(members), min(2, buckets)))
        masks.append(np.arange(width) < sizes[:, None, None, None])
    real = np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    padding = np.flatnonzero(~np.concatenate([mask.ravel() for mask in masks]))
    slots = np.concatenate([real, padding])[: round_tokens(len(real))]
    return len(slots), {"slots": slots} | {f"real_keys_{number}": mask for number, mask in enumerate(masks)}


def on_grid(lengths: np.ndarray, by_token: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    """A static batch of short examples in one bucket, unless they are too uneven. `real` is false for fillers."""
    if len(lengths) * int(lengths.max()) > max(_FEW_SLOTS, 4 * int(lengths.sum())):
        return None
    tokens, layout = static_grid(lengths)
    real = {"real": np.arange(tokens) < lengths.sum()}
    return layout | real | {name: filled(values, tokens) for name, values in by_token.items()}
