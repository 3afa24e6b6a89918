"""A tiny model of each architecture, and its comparison with transformers."""

import copy

import cuda_on_cpu
import numpy as np
import pytest
import torch
import transformers
from tiny import QWEN, SHAPE

from raymill.engine.recipe import Batch
from raymill.models.causal.model import CausalLM
from raymill.sources import tokens

VOCAB = 50
EXPERTS = {"num_experts_per_tok": 2}
WINDOW = {"sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = QWEN | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
FIELDS = {
    "gemma4_text": QWEN
    | WINDOW
    | {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {
        "global_head_dim": 16,
        "final_logit_softcapping": 2.0,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": QWEN | WINDOW | EXPERTS | {"num_local_experts": 4},
    "olmo3": QWEN | WINDOW | MIXED,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID
    | EXPERTS
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "cohere": QWEN,
    "gemma": QWEN,
    "gemma2": QWEN | WINDOW | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0},
    "gemma3_text": QWEN | WINDOW | MIXED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": SHAPE,
    "granite": QWEN | {"logits_scaling": 4.0, "attention_multiplier": 0.5, "embedding_multiplier": 3.0},
    "llama": QWEN,
    "mistral": QWEN | WINDOW,
    "mixtral": QWEN | WINDOW | EXPERTS | {"num_local_experts": 4},
    "olmo2": QWEN,
    "phi3": QWEN | WINDOW,
    "qwen2": QWEN | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": QWEN,
    "qwen3_moe": QWEN | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "smollm3": QWEN | {"no_rope_layer_interval": 2},
}
LONG_ROPE = {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
SLOW = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": QWEN | {"layer_types": ["conv", "full_attention"]},
    "phi": SHAPE,  # its head has a bias
    "llama": QWEN | {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 12}},
}


def new_model(model_type, fields):
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    architecture = transformers.CONFIG_MAPPING[model_type](vocab_size=VOCAB, initializer_range=0.2, **special, **fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(architecture, attn_implementation="eager").eval()


def examples(prompt_share, lengths=(90, 23, 22, 9, 2)):
    random = np.random.default_rng(0)
    made = [random.integers(VOCAB, size=length).astype(np.int32) for length in lengths]
    for example in made:
        prompt = int(len(example) * prompt_share)
        example[:prompt] = ~example[:prompt]
    return made


def loss_alone(lm, example, device="cpu"):
    ids = torch.tensor(tokens.token_ids(example), dtype=torch.int64, device=device)[None]
    labels = ids.masked_fill(torch.tensor(example < 0, device=device), -100)
    return lm(input_ids=ids, labels=labels, use_cache=False).loss * (example[1:] >= 0).sum()


def assert_equals_each_alone(lm, pack, folder, device="cpu", dtype=None, tolerance=1e-4, layout=None, lay_out=None):
    model = CausalLM(copy.deepcopy(lm), folder).to(device)
    model.training = True  # its own flag only: dropout stays off
    arrays = lay_out(tokens.collate(pack)) if lay_out else tokens.collate(pack)
    if layout:
        arrays = model.steady(arrays, torch.device(device), dtype or torch.float32)
        assert layout in arrays
    batch = Batch(arrays, torch.device(device), bool(layout)).stage()
    with torch.autocast(device, dtype, enabled=dtype is not None), cuda_on_cpu.Listener() as heard:
        sums = model(batch)
    assert not (layout and heard.count({*cuda_on_cpu.HOST_READS, "lift_fresh"}))
    wanted = sum(loss_alone(lm.to(device), example, device) for example in pack)
    assert sums["count"] == sum((example[1:] >= 0).sum() for example in pack)
    assert sums["loss"].item() == pytest.approx(wanted.item(), rel=tolerance / 10)
    sums["loss"].backward()
    wanted.backward()
    ours = dict(model.lm.named_parameters())
    for name, weight in filter(lambda named: named[1].requires_grad, lm.named_parameters()):
        assert (ours[name].grad - weight.grad).norm() <= tolerance * weight.grad.norm() + 1e-4, name
    return model
