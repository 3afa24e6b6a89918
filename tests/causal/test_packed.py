"""A pack gives the loss and gradients that transformers gives for each example alone."""

from contextlib import nullcontext

import cuda_on_cpu
import pytest
import torch
from architectures import (
    FIELDS,
    SLOW,
    assert_equals_each_alone,
    examples,
    new_model,
)
from tiny import QWEN

from raymill.engine.recipe import Batch
from raymill.models.causal import fast_path
from raymill.models.causal.model import CausalLM
from raymill.sources import tokens


def test_every_architecture_on_the_fast_path_is_tested():
    assert set(FIELDS) == set(fast_path.ARCHITECTURES)


@pytest.mark.parametrize("prompt_share", [0, 0.7])
@pytest.mark.parametrize("model_type", FIELDS)
def test_fast_path(model_type, prompt_share, tmp_path):
    assert assert_equals_each_alone(new_model(model_type, FIELDS[model_type]), examples(prompt_share), tmp_path).packed


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe"])
def test_a_sliding_window_holds_only_where_transformers_heeds_it(model_type, tmp_path):
    window = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}
    assert_equals_each_alone(new_model(model_type, FIELDS[model_type] | window), examples(0.5), tmp_path)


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
