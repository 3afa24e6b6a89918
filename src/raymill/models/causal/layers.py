"""Quicker layers for a transformers model, with the same weights, names and results."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raymill.models.causal.fast_path import ARCHITECTURES, packed_attention
from raymill.ops.cpu import Dropout, Linear, RMSNorm, linear, matmul_dtype
from raymill.ops.rotary import rotate
from raymill.ops.segments import Segments

_NARROW_ROTARY = set(ARCHITECTURES) - {"olmo2", "olmo3"}  # these keep theirs in fp32 on purpose
_PLAIN_NORMS = {
    f"{name}RMSNorm" for name in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")
}
_PLAIN_ATTENTION = {f"{name}Attention" for name in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")}


def _rotary_attention(layer: Any, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
    """Llama's attention layer with `rotate`. The compiler fuses the original as well as that."""
    if "segments" not in kwargs or torch.compiler.is_compiling():
        return type(layer).forward(layer, hidden_states, **kwargs)
    projections, angles = (layer.q_proj, layer.k_proj, layer.v_proj), kwargs["position_embeddings"]
    query, key, value = (project(hidden_states).unflatten(-1, (-1, layer.head_dim)) for project in projections)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key, value = (part.transpose(1, 2) for part in (rotate(query, *angles), rotate(key, *angles), value))
    mistral = layer.config.model_type in ("mistral", "mixtral")  # their window is the same in all layers
    window = getattr(layer.config if mistral else layer, "sliding_window", None)
    options = {"scaling": layer.scaling, "dropout": layer.attention_dropout * layer.training, "sliding_window": window}
    result, _ = packed_attention(layer, query, key, value, None, segments=kwargs["segments"], **options)
    return layer.o_proj(result.flatten(2)), None


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """peft's LoRA layer without its casts to fp32, and with the sum inside the adapter's matrix multiplication."""
    if layer.merged or layer.disable_adapters:
        return type(layer).forward(layer, x)
    rows = x.flatten(0, -2)
    result = layer.base_layer(rows)
    narrow = layer.lora_A["default"](layer.lora_dropout["default"](rows))
    result = result.addmm_(narrow, layer.lora_B["default"].weight.T.to(result.dtype), alpha=layer.scaling["default"])
    return result.unflatten(0, x.shape[:-1])


def _recurrent(layer: Any, hidden_states: Tensor, segments: Segments | None = None, **kwargs: Any) -> Tensor:
    """Each example starts from an empty state, as a row of a padded batch."""
    if segments is None:
        return type(layer).forward(layer, hidden_states, **kwargs)
    return segments.unpad([type(layer).forward(layer, part) for part in segments.pad(hidden_states[0])])[None]


def _experts(layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Autocast passes over grouped matrix multiplications, so trained experts would run in fp32."""
    kind, weights = hidden.device.type, dict(layer.named_parameters(recurse=False))
    # The 16-bit kernels need rows of a multiple of 16 bytes.
    fits = torch.is_autocast_enabled(kind) and not any(size % 8 for w in weights.values() for size in w.shape[1:])
    cast = {name: weight.to(torch.get_autocast_dtype(kind)) for name, weight in weights.items() if fits}
    vars(layer).update(cast)  # found there before the parameters of the same names
    try:
        return type(layer).forward(layer, hidden, *args, **kwargs)
    finally:
        for name in cast:
            del vars(layer)[name]


def _narrowed(layer: nn.Module, inputs: Any, angles: Any) -> Any:
    """Rotary embeddings in the type of the queries, as a 16-bit model has them. In fp32 they would widen both."""
    return tuple(part.to(matmul_dtype(part)) for part in angles) if isinstance(angles, tuple) else None


def _is_plain_lora(layer: Any) -> bool:
    is_linear = type(layer).__module__.startswith("peft.tuners.lora") and type(layer).__name__.startswith("Linear")
    return is_linear and not layer.lora_variant and layer.lora_B["default"].bias is None


def swap_layers(lm: Any) -> None:
    quicker: dict[type, type] = {nn.Linear: Linear, nn.Dropout: Dropout, Conv1D: _Conv1D}
    for parent in list(lm.modules()):
        for name, layer in parent.named_children():
            if type(layer) in quicker:
                layer.__class__ = quicker[type(layer)]
            elif _is_plain_lora(layer):
                layer.forward = MethodType(_adapted, layer)
            elif name == "rotary_emb" and lm.config.model_type in _NARROW_ROTARY:
                layer.register_forward_hook(_narrowed)
            elif type(layer).__name__ in _PLAIN_ATTENTION:
                layer.forward = MethodType(_rotary_attention, layer)
            elif name == "linear_attn":
                layer.forward = MethodType(_recurrent, layer)
            elif type(layer).__name__.endswith("Experts"):
                layer.forward = MethodType(_experts, layer)
            elif type(layer).__name__ == "NewGELUActivation":  # importing its module is slow
                setattr(parent, name, nn.GELU("tanh"))
            elif type(layer).__name__ in _PLAIN_NORMS:
                setattr(parent, name, RMSNorm(layer.weight, layer.variance_epsilon))


class LastBlockRows:
    """Only labelled positions need the last block's queries and feed-forward. The others are left at zero."""

    def __init__(self, block: nn.Module) -> None:
        self.rows: Tensor | None = None
        self._tokens = 0
        # From the start, since a hook that came later would have a block compiled again, perhaps inside a CUDA graph.
        for name, layer in block.named_modules():
            if name in ("mlp", "self_attn.q_proj", "self_attn.o_proj", "attn.c_proj"):
                layer.register_forward_pre_hook(self._select)
                layer.register_forward_hook(self._scatter)

    def _select(self, layer: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
        if self.rows is None:
            return None
        self._tokens = inputs[0].shape[1]
        return (inputs[0].index_select(1, self.rows),)

    def _scatter(self, layer: nn.Module, inputs: tuple[Tensor], output: Any) -> Any:
        if self.rows is None:
            return None
        if isinstance(output, tuple):  # with a router's scores
            return self._scatter(layer, inputs, output[0]), *output[1:]
        return torch.index_copy(output.new_zeros(1, self._tokens, output.shape[2]), 1, self.rows, output)
