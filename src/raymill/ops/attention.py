"""Attention within each example of a flat run of tokens, with no mask across examples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raymill.ops import simulation
from raymill.ops.cpu import dropout as drop
from raymill.ops.segments import AttentionLayout, Bounds, Branches, Segments


def attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention over `[examples, heads, width, size]`. `mask` is true for keys seen, or is added to the scores.

    `sinks` holds one more score for each head, which takes its share of the softmax and has no value.
    """
    groups, on_cpu = query.shape[1] // key.shape[1], not simulation.is_gpu(query.device)
    fused = not softcap and sinks is None and not (dropout and on_cpu)
    if causal and (mask is not None or not fused):
        seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril_()
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
        causal = False
    # CUDA's kernels for masks and for fp32 do not share keys between heads.
    if groups > 1 and not (fused and on_cpu):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if fused:
        # Not `enable_gqa=groups > 1`, which under FSDP is a symbol to the compiler, and would break the graph.
        shared: dict[str, Any] = {"enable_gqa": True} if groups > 1 else {}
        rate = 0.0 if simulation.active else dropout  # for which a GPU's kernel keeps no mask, and the CPU's would
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, rate, causal, scale=scale, **shared)
    scores = (query * scale) @ key.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores.add_(torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    shares = scores.softmax(-1, torch.float32)
    return drop(shares if sinks is None else shares[..., :-1], dropout).to(value.dtype) @ value


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    if not simulation.is_gpu(device) or dtype == torch.float32:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0)


def suits_flash(device: torch.device, dtype: torch.dtype, size: int, plain: bool = True) -> bool:
    """`plain` says that there is no dropout, soft-capping or sink."""
    fits = plain and size % 8 == 0 and size <= 256
    return fits and has_flash(device, dtype) and torch.backends.cuda.flash_sdp_enabled()


def _flash(heads: Sequence[Tensor], queries: Segments | Bounds, keys: Segments | Bounds, **options: Any) -> Tensor:
    """Where an example has more keys than queries, the kernel lines up their ends."""
    from torch.nn.attention.varlen import varlen_attn  # which takes a second

    # Before torch had this argument, heads shared keys without being asked.
    options |= {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    query, key, value = heads
    return varlen_attn(query, key, value, queries.bounds, keys.bounds, queries.longest, keys.longest, **options)  # type: ignore[return-value]


def causal_mask(behind: Tensor, window: int | None) -> Tensor:
    """Which keys are seen, by how far each lies behind its query."""
    return (behind >= 0) & (behind < window) if window else behind >= 0


def _attend_branches(heads: Sequence[Tensor], branches: Branches, window: int | None, **options: Any) -> Tensor:
    results = []
    for queries, keys, real, behind in branches.buckets:
        padded = (
            part.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
            for part, tokens in zip(heads, (queries, keys, keys), strict=True)
        )
        result = attend_padded(*padded, mask=causal_mask(behind, window), **options)
        results.append(result.transpose(1, 2).flatten(0, 1).index_select(0, real))
    return torch.cat(results)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionLayout | Branches,
    *,
    causal: bool,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Self-attention over `[tokens, heads, size]`. With `window`, a causal query sees that many keys, its own too."""
    size = query.shape[-1]
    scale = size**-0.5 if scale is None else scale
    # Norms and rotary embeddings leave queries and keys in fp32 under autocast.
    query, key = query.to(value.dtype), key.to(value.dtype)
    plain = not (softcap or dropout) and sinks is None
    queries = segments.queries if isinstance(segments, Branches) else segments
    if isinstance(queries, Bounds) or (
        isinstance(queries, Segments) and suits_flash(query.device, value.dtype, size, plain)
    ):
        assert plain
        keys, reach = queries, (window - 1 if window else -1, 0 if causal else -1)
        if isinstance(segments, Branches):
            keys, key, value = segments.keys, *(part.index_select(0, segments.key_tokens) for part in (key, value))
        return _flash((query, key, value), queries, keys, scale=scale, window_size=reach)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks, "dropout": dropout}
    if isinstance(segments, Branches):
        return _attend_branches((query, key, value), segments, window, **options)
    assert not isinstance(segments, Bounds)
    results = []
    for number, parts in enumerate(zip(*map(segments.pad, (query, key, value)), strict=True)):
        width = parts[0].shape[1]
        # Padding comes last, where no causal query sees it.
        mask = None if causal else segments.real_keys[number]
        if window and (torch.compiler.is_compiling() or window < width):
            mask = torch.ones(width, width, dtype=torch.bool, device=query.device).triu_(1 - window)
        heads = [part.transpose(1, 2) for part in parts]
        results.append(attend_padded(*heads, causal=causal, mask=mask, **options).transpose(1, 2))
    return segments.unpad(results)
