"""A pack gives the loss and gradients that transformers gives for each example alone."""

import copy
from contextlib import nullcontext

import cuda_on_cpu
import numpy as np
import pytest
import torch
import transformers
from tiny import QWEN, SHAPE

from raymill.engine.recipe import Batch
from raymill.models.causal import fast_path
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


def assert_equals_each_alone(lm, pack, folder, device="cpu", dtype=None, tolerance=1e-4, layout=None):
    model = CausalLM(copy.deepcopy(lm), folder).to(device)
    model.training = True  # its own flag only: dropout stays off
    arrays = tokens.collate(pack)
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
    for name, weight in lm.named_parameters():
        assert (ours[name].grad - weight.grad).norm() <= tolerance * weight.grad.norm() + 1e-4, name
    return model


def test_every_architecture_on_the_fast_path_is_tested():
    assert set(FIELDS) == set(fast_path.ARCHITECTURES)


@pytest.mark.parametrize("prompt_share", [0, 0.7])
@pytest.mark.parametrize("model_type", FIELDS)
def test_fast_path(model_type, prompt_share, tmp_path):
    assert assert_equals_each_alone(new_model(model_type, FIELDS[model_type]), examples(prompt_share), tmp_path).packed


@pytest.mark.parametrize("prompt_share, flash", [(0, False), (0.7, False), (0.05, True), (0.7, True)])
@pytest.mark.parametrize(
    "model_type", sorted(FIELDS.keys() - {"mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_text", "qwen3_5_moe_text"})
)
def test_a_steady_batch_changes_nothing_and_needs_no_host(model_type, prompt_share, flash, tmp_path, monkeypatch):
    lm, pack = new_model(model_type, FIELDS[model_type]), examples(prompt_share, (90, 81, 70, 35))
    layout = "bounds" if flash and model_type not in ("gpt2", "gemma2") else "slots"  # dropout, and capped scores
    with cuda_on_cpu.flash_attention(monkeypatch) if flash else nullcontext():
        assert_equals_each_alone(lm, pack, tmp_path, layout=layout)


@pytest.mark.parametrize("lengths", [(300, 90, 23, 22, 9, 2, 2), (40, 40, 40, 3), (3, 200, 17), (2,)])
def test_any_pack_has_a_static_shape_without_flash_attention(lengths, tmp_path):
    assert_equals_each_alone(new_model("qwen3", QWEN), examples(0.4, lengths), tmp_path, layout="slots")


def test_trained_experts_multiply_in_16_bits(tmp_path):
    model = CausalLM(new_model("mixtral", FIELDS["mixtral"]), tmp_path).train()
    with torch.autocast("cpu", torch.bfloat16), cuda_on_cpu.Listener() as heard:
        loss = model(Batch(tokens.collate(examples(0)), torch.device("cpu")))["loss"]
    assert {args[1].dtype for op, args, *_ in heard.calls if "grouped_mm" in str(op)} == {torch.bfloat16}
    loss.backward()
    assert all(weight.grad.dtype == torch.float32 and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("model_type", SLOW)
def test_models_that_a_shortcut_would_wrong_take_each_example_alone(model_type, tmp_path):
    assert not assert_equals_each_alone(new_model(model_type, SLOW[model_type]), examples(0.5), tmp_path).packed


def test_qwen3_at_its_real_width(tmp_path):
    """Products of this size take another route on CPU."""
    fields = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    lm = new_model("qwen3", fields | {"head_dim": 128, "num_hidden_layers": 2, "tie_word_embeddings": True})
    with torch.no_grad():
        for weight in lm.parameters():
            weight *= 0.1 if weight.ndim > 1 else 1
    assert_equals_each_alone(lm, examples(0.5), tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["qwen3", "gpt2", "mistral", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_on_cuda(model_type, dtype, tmp_path):
    lm = new_model(model_type, FIELDS[model_type])
    assert_equals_each_alone(lm, examples(0.5), tmp_path, "cuda", dtype, 0.15 if dtype else 1e-3)
