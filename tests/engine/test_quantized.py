"""4-bit frozen weights, and 8-bit optimizer state."""

import json

import pytest
import tiny
import torch
import transformers
from support import assert_same_curve, rows
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import raymill
from raymill.models.causal.quantization import NF4Linear
from raymill.ops import bnb

WIDE = tiny.QWEN | {"hidden_size": 128, "intermediate_size": 320, "head_dim": 32}
ON_GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), id="on_cuda"
)
DEVICES = pytest.mark.parametrize("device", ["cpu", ON_GPU])


class Halt(raymill.Callback):
    def on_step(self, run):
        if run.step == 11:
            raise KeyboardInterrupt


def config(folder, name, *keys, model_type="qwen3", fields=WIDE):
    if not (folder / "base").exists():
        tiny.pretrained(folder / "base", model_type, fields)
        tiny.text_corpus(folder / "pairs.jsonl", 300)
    values = tiny.config(folder / "pairs.jsonl", folder / name, "train.max_steps=24", "train.eval_every=12", *keys)
    return values | {"model": values["model"] | {"name": str(folder / "base"), "overrides": {}}}


def assert_resumes_exactly(folder, *keys):
    with pytest.raises(KeyboardInterrupt):
        raymill.train(config(folder, "halted", *keys, "train.checkpoint_every=5"), callbacks=[Halt()])
    raymill.train(config(folder, "halted", *keys))
    assert [row["train_loss"] for row in rows(folder / "halted")] == [row["train_loss"] for row in rows(folder / "run")]


@DEVICES
@pytest.mark.parametrize("shape", [(96, 128), (7, 50)])
def test_a_4_bit_layer_equals_bitsandbytes_own(shape, device):
    bnb.functional()
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(0)
    plain = torch.nn.Linear(*shape[::-1]).bfloat16().float().requires_grad_(False)
    theirs = Linear4bit(*shape[::-1], compute_dtype=torch.float32, compress_statistics=False, quant_type="nf4")
    theirs.load_state_dict(plain.state_dict())
    inputs, grad = (
        torch.randn(2, 5, shape[1], device=device, requires_grad=True),
        torch.randn(2, 5, shape[0], device=device),
    )
    ours, wanted = NF4Linear(plain).to(device)(inputs), theirs.to(device)(inputs)
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, grad) for each in (ours, wanted)), atol=1e-4, rtol=1e-4
    )


def test_a_4_bit_layer_compiles_once_for_all_sizes():
    counter = CompileCounterWithBackend("aot_eager")
    layer = torch.compile(NF4Linear(torch.nn.Linear(64, 32)), dynamic=True, fullgraph=True, backend=counter)
    for tokens in (5, 7, 9):
        layer(torch.ones(1, tokens, 64, requires_grad=True)).sum().backward()
    assert counter.frame_count == 1


def test_a_4_bit_layer_counts_towards_mfu():
    with FlopCounterMode(display=False) as counter:
        NF4Linear(torch.nn.Linear(64, 32))(torch.ones(5, 64))
    assert counter.get_total_flops() == 2 * 5 * 64 * 32


@DEVICES
def test_a_4_bit_adapter_learns_resumes_and_exports(device, tmp_path):
    keys = "model.quantize=nf4", "model.lora.targets=all-linear", f"scale.device={device}", "train.deterministic=true"
    summary = raymill.train(config(tmp_path, "run", *keys))
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert summary["parameters"] - summary["trained_parameters"] == base.num_parameters()
    assert summary["val_loss"] < rows(tmp_path / "run")[0]["train_loss"] - 0.5
    assert_resumes_exactly(tmp_path, *keys)
    assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"], rel=5e-3)
    (answer,) = raymill.generate(
        tmp_path / "run", ["one two"], ["generate.temperature=0", "generate.length=6", "scale.device=cpu"]
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained(export := raymill.export(tmp_path / "run"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    ids = merged.generate(**tokenizer("one two", return_tensors="pt"), max_new_tokens=6, do_sample=False)[0]
    assert tokenizer.decode(ids, skip_special_tokens=True).endswith(answer)
    # The export is the model that was trained, and not the adapter on the original weights.
    again = config(tmp_path, "again", "train.max_steps=1", "train.lr=1e-12")
    again["model"]["name"] = export
    assert raymill.train(again)["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-4 if device == "cpu" else 1e-2)


def test_gpt2_s_transposed_layers_are_quantized_too(tmp_path):
    gpt2 = {"model_type": "gpt2", "fields": {"n_embd": 64, "n_layer": 2, "n_head": 4}}
    summary = raymill.train(
        config(tmp_path, "run", "model.quantize=nf4", "model.lora.r=4", "train.max_steps=3", **gpt2)
    )
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).transformer.h[0].mlp.c_fc.weight
        for folder in (tmp_path / "base", raymill.export(tmp_path / "run"))
    )
    assert summary["steps"] == 3 and 0.01 < (merged - base).norm() / base.norm() < 0.15


def test_4_bits_need_an_adapter(tmp_path):
    with pytest.raises(raymill.InputError, match=r"quantize is for .* model\.lora"):
        raymill.train(config(tmp_path, "run", "model.quantize=nf4"))


@DEVICES
def test_8_bit_adamw_ends_where_adamw_does_and_resumes(device, tmp_path):
    keys = "train.lr=1e-3", f"scale.device={device}", "train.deterministic=true"
    wanted = raymill.train(config(tmp_path, "adamw", *keys))["val_loss"]
    assert raymill.train(config(tmp_path, "run", *keys, "train.optimizer=adamw8bit"))["val_loss"] == pytest.approx(
        wanted, rel=0.02
    )
    assert wanted < rows(tmp_path / "run")[0]["train_loss"] / 2
    assert_resumes_exactly(tmp_path, *keys, "train.optimizer=adamw8bit")
    sizes = [
        sum(f.stat().st_size for f in (tmp_path / run).glob("checkpoints/*24/*.safetensors"))
        for run in ("run", "adamw")
    ]
    assert sizes[0] < 0.7 * sizes[1]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "keys",
    [
        ("model.quantize=nf4", "model.lora.targets=all-linear", "model.lora.dropout=0"),
        ("train.optimizer=adamw8bit", "train.lr=3e-4"),
    ],
    ids=["nf4", "adamw8bit"],
)
def test_two_workers_give_the_local_curve_and_one_goes_on(keys, strategy, ray_session, tmp_path):
    raymill.train(config(tmp_path, "local", *keys, "scale.engine=local"))
    raymill.train(config(tmp_path, "run", *keys, "scale.workers=2", f"scale.strategy={strategy}", "train.max_steps=12"))
    assert json.loads((tmp_path / "run/execution.json").read_text())["sharded"] == (strategy == "fsdp")
    raymill.train(config(tmp_path, "run", *keys, "scale.engine=local"))
    assert_same_curve(tmp_path / "run", tmp_path / "local", 1e-3)
