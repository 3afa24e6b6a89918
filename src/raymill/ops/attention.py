"""Attention within each example of a flat run of tokens, with no mask across examples."""

import inspect
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from raymill.ops.dropout import dropout as drop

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


def attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention over `[examples, heads, width, size]`. `mask` is true for keys seen, or is added to the scores."""
    groups = query.shape[1] // key.shape[1]
    fused = not softcap and not (dropout and query.is_cpu)
    if causal and (mask is not None or not fused):
        seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril_()
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
        causal = False
    # CUDA's kernels for masks and for fp32 do not share keys between heads.
    if groups > 1 and not (fused and query.is_cpu):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if fused:
        return nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=groups > 1
        )
    scores = (query * scale) @ key.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores.add_(torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
    return drop(scores.softmax(-1, torch.float32), dropout).to(value.dtype) @ value


@cache
def _has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _flash_shares_keys() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def _flash(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, reach: tuple[int, int]
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    groups = query.shape[1] // key.shape[1]
    shared = {"enable_gqa": True} if groups > 1 and _flash_shares_keys() else {}
    if groups > 1 and not shared:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    bounds, longest = segments.bounds, segments.longest
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=reach, **shared)  # type: ignore[arg-type,return-value]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    causal: bool,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Self-attention over `[tokens, heads, size]`. With `window`, a causal query sees that many keys, its own too."""
    size = query.shape[-1]
    scale = size**-0.5 if scale is None else scale
    # Norms and rotary embeddings leave queries and keys in fp32 under autocast.
    query, key = query.to(value.dtype), key.to(value.dtype)
    suits_flash = value.dtype != torch.float32 and size % 8 == 0 and size <= 256 and not (softcap or dropout)
    if suits_flash and _has_flash(query.device):
        return _flash(query, key, value, segments, scale, (window - 1 if window else -1, 0 if causal else -1))
    results = []
    for number, parts in enumerate(zip(*map(segments.pad, (query, key, value)), strict=True)):
        width = parts[0].shape[1]
        # Padding comes last, where no causal query sees it.
        mask = None if causal else segments.real_keys[number]
        if window and window < width:
            mask = torch.ones(width, width, dtype=torch.bool, device=query.device).triu_(1 - window)
        heads = [part.transpose(1, 2) for part in parts]
        result = attend_padded(*heads, scale=scale, causal=causal, mask=mask, softcap=softcap, dropout=dropout)
        results.append(result.transpose(1, 2))
    return segments.unpad(results)
