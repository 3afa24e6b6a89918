"""Attention within each example of a flat run of tokens, with no mask across examples."""

from typing import Any

import torch
from torch import Tensor, nn

from raymill.ops.cpu import dropout as drop
from raymill.ops.segments import AttentionLayout, Bounds, Segments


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
        # Not `enable_gqa=groups > 1`, which under FSDP is a symbol to the compiler, and would break the graph.
        shared: dict[str, Any] = {"enable_gqa": True} if groups > 1 else {}
        return nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scale, **shared
        )
    scores = (query * scale) @ key.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores.add_(torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
    return drop(scores.softmax(-1, torch.float32), dropout).to(value.dtype) @ value


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def suits_flash(device: torch.device, dtype: torch.dtype, size: int, softcap: float | None, dropout: float) -> bool:
    return size % 8 == 0 and size <= 256 and not (softcap or dropout) and has_flash(device, dtype)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments | Bounds, scale: float, reach: tuple[int, int]
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # which takes a second

    # Before torch had this argument, heads shared keys without being asked.
    shared = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    bounds, longest = segments.bounds, segments.longest
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=reach, **shared)  # type: ignore[arg-type,return-value]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionLayout,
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
    if isinstance(segments, Bounds) or (
        isinstance(segments, Segments) and suits_flash(query.device, value.dtype, size, softcap, dropout)
    ):
        assert not (softcap or dropout)
        return _flash(query, key, value, segments, scale, (window - 1 if window else -1, 0 if causal else -1))
    results = []
    for number, parts in enumerate(zip(*map(segments.pad, (query, key, value)), strict=True)):
        width = parts[0].shape[1]
        # Padding comes last, where no causal query sees it.
        mask = None if causal else segments.real_keys[number]
        if window and (torch.compiler.is_compiling() or window < width):
            mask = torch.ones(width, width, dtype=torch.bool, device=query.device).triu_(1 - window)
        heads = [part.transpose(1, 2) for part in parts]
        result = attend_padded(*heads, scale=scale, causal=causal, mask=mask, softcap=softcap, dropout=dropout)
        results.append(result.transpose(1, 2))
    return segments.unpad(results)
