"""Which of transformers' architectures can take a flat run of examples, and the attention that they then use."""

from typing import Any

import torch
from torch import Tensor, nn

from raymill.ops.attention import attend, suits_flash
from raymill.ops.kv_cache import KeyValueCache
from raymill.ops.segments import AttentionLayout, Branches

PACKED = "raymill_packed"
# Tokens meet only in attention in these, or in a `linear_attn` layer, and the tests compare each with transformers.
# All others get each example in a forward pass of its own.
ARCHITECTURES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama"),
    *("mistral", "mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"),
    *("qwen3_5_moe_text", "smollm3"),
)


def allowed(architecture: Any) -> bool:
    # These rotary embeddings depend on the longest example in the pass.
    rope = str(getattr(architecture, "rope_parameters", ""))
    return architecture.model_type in ARCHITECTURES and "dynamic" not in rope and "longrope" not in rope


def head_sizes(decoder: nn.Module) -> set[int]:
    layers = decoder.modules()
    return {getattr(layer, name) for layer in layers for name in ("head_dim", "head_size") if hasattr(layer, name)}


def takes_flash(architecture: Any, sizes: set[int], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether all of its layers do."""
    features = ("attn_pdrop", "attention_dropout", "attn_logit_softcapping")
    plain = not any(getattr(architecture, name, None) for name in features)
    return all(suits_flash(device, dtype, size, plain) for size in sizes)


def has_static_shapes(decoder: nn.Module) -> bool:
    """Experts run other kernels as the tokens are routed, and recurrent layers loop over an example's length."""
    return not any(name.endswith((".experts", ".linear_attn")) for name, _ in decoder.named_modules())


def logit_scale(architecture: Any) -> float:
    """By the model's type, as other models ignore these fields if their config has them."""
    if architecture.model_type == "granite":
        return float(1 / architecture.logits_scaling)
    return float(architecture.logit_scale if architecture.model_type == "cohere" else 1)


def softcap(architecture: Any, name: str) -> float | None:
    return getattr(architecture, name) if architecture.model_type in ("gemma2", "gemma3_text", "gemma4_text") else None


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: AttentionLayout | Branches | KeyValueCache,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    options: dict[str, Any] = {"scale": scaling, "window": sliding_window, "softcap": softcap, "dropout": dropout}
    if isinstance(segments, KeyValueCache):
        return segments.attend(module, query, key, value, sinks=s_aux, **options).unsqueeze(0), None
    return attend(query, key, value, segments, causal=True, sinks=s_aux, **options).unsqueeze(0), None


def register() -> str:
    """Makes `packed_attention` known to transformers, and gives its name there."""
    from transformers import AttentionInterface  # it takes seconds, and a driver that only indexes builds no model

    AttentionInterface.register(PACKED, packed_attention)
    return PACKED
