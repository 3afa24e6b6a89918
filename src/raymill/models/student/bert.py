"""Between a student and transformers' encoders: a teacher's layers as a student, and a student as a transformers model.

A student of a teacher's layers is a BERT. The small one, whose norms come first, is a Megatron-BERT and a projection.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raymill.errors import InputError
from raymill.models.student.model import TOKEN_TYPES, Shape, Student

# The parts of a layer by their names in the student, and in BERT.
_LAYER = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}
_MEGATRON_NORMS = {"norm1": "attention.ln", "norm2": "ln"}
_QKV = [f"attention.self.{part}" for part in ("query", "key", "value")]
_TABLES = {"token": "word", "position": "position", "type": "token_type"}
# What DistilBERT and MPNet call BERT's parts. MPNet's bias for distances is left behind, and training makes up for it.
_ALIASES = {
    r"^transformer\.": "encoder.",
    r"q_lin|attn\.q": "self.query",
    r"k_lin|attn\.k": "self.key",
    r"v_lin|attn\.v": "self.value",
    r"out_lin|attn\.o": "output.dense",
    r"sa_layer_norm|attention\.LayerNorm": "attention.output.LayerNorm",
    r"ffn\.lin1": "intermediate.dense",
    r"ffn\.lin2": "output.dense",
    r"output_layer_norm": "output.LayerNorm",
}
_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet")


def _as_in_bert(name: str) -> str:
    for alias, own in _ALIASES.items():
        name = re.sub(alias, own, name)
    return name


def _chosen(layers: Sequence[int], count: int) -> list[int]:
    if wrong := [layer for layer in layers if not -count <= layer < count]:
        raise InputError(f"the data's vectors come from {count} layers, numbered from 0; there is no layer {wrong[0]}")
    return [layer % count for layer in layers]


def from_teacher(
    teacher: Any, depth: int, layers: Sequence[int], tokens: np.ndarray
) -> tuple[Shape, Mapping[str, Tensor]]:
    """A student of some of the first `depth` layers. `tokens` has the teacher's id for each of the student's."""
    config = teacher.config
    if config.model_type not in _FAMILY:
        raise InputError(f"the teacher is a {config.model_type}, and layers can be taken from {', '.join(_FAMILY)}")
    own = {_as_in_bert(name): weight for name, weight in teacher.state_dict().items()}
    # RoBERTa and its kin count positions from after the id of their padding.
    padding, hidden = teacher.embeddings.position_embeddings.padding_idx, config.hidden_size
    positions = own["embeddings.position_embeddings.weight"][0 if padding is None else padding + 1 :]
    types = own.get("embeddings.token_type_embeddings.weight", torch.zeros(1, hidden))
    state = {
        "token_embedding.weight": own["embeddings.word_embeddings.weight"][tokens],
        "position_embedding.weight": positions,
        "type_embedding.weight": types[:1].repeat(TOKEN_TYPES, 1),
    }
    for kind in ("weight", "bias"):
        state[f"norm.{kind}"] = own[f"embeddings.LayerNorm.{kind}"]
        for number, layer in enumerate(_chosen(layers, depth)):
            ours, theirs = f"encoder.layers.{number}", f"encoder.layer.{layer}"
            state[f"{ours}.self_attn.in_proj_{kind}"] = torch.cat([own[f"{theirs}.{part}.{kind}"] for part in _QKV])
            state |= {f"{ours}.{part}.{kind}": own[f"{theirs}.{name}.{kind}"].clone() for part, name in _LAYER.items()}
    sizes = len(tokens), len(positions), hidden, config.num_attention_heads, len(state["encoder.layers.0.linear1.bias"])
    return Shape(*sizes, len(layers), hidden, post_norm=True, eps=teacher.embeddings.LayerNorm.eps), state


def to_transformers(model: Student) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A config and its weights. The model takes the teacher's ids, and lacks the small student's projection."""
    shape, own = model.shape, model.weights()
    own["token_embedding.weight"] = own["token_embedding.weight"][model.token_map.ids]
    own["position_embedding.weight"] = own["position_embedding.weight"][: shape.accepted]
    state = {f"embeddings.{name}_embeddings.weight": own[f"{part}_embedding.weight"] for part, name in _TABLES.items()}
    parts = _LAYER if shape.post_norm else _LAYER | _MEGATRON_NORMS
    for kind in ("weight", "bias"):
        state[f"{'embeddings.LayerNorm' if shape.post_norm else 'encoder.ln'}.{kind}"] = own[f"norm.{kind}"]
        # Nothing reads the pooler, but transformers warns of a model without one.
        state[f"pooler.dense.{kind}"] = torch.zeros([shape.hidden] * (2 if kind == "weight" else 1))
        for number in range(shape.layers):
            ours, theirs = f"encoder.layers.{number}", f"encoder.layer.{number}"
            fused = own[f"{ours}.self_attn.in_proj_{kind}"].chunk(3)
            state |= {f"{theirs}.{name}.{kind}": part.clone() for name, part in zip(_QKV, fused, strict=True)}
            state |= {f"{theirs}.{name}.{kind}": own[f"{ours}.{part}.{kind}"] for part, name in parts.items()}
    config = {
        "architectures": ["BertModel" if shape.post_norm else "MegatronBertModel"],
        "model_type": "bert" if shape.post_norm else "megatron-bert",
        "vocab_size": len(model.token_map.ids),
        "max_position_embeddings": shape.accepted,
        "type_vocab_size": TOKEN_TYPES,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.feed_forward,
        "num_hidden_layers": shape.layers,
        "layer_norm_eps": shape.eps,
        "hidden_act": "gelu",
    }
    return config, state
