"""Any architecture trains as transformers would train it, or is refused; and what is saved gives the same logits."""

from unittest import mock

import numpy as np
import onnxruntime
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from distill.conftest import DataSets
from support import rows, run_command
from tiny import QWEN, SHAPE

import raymill
from raymill import InputError
from raymill.demos import distill as distill_demo
from raymill.demos import lora as lora_demo

TEXTS = ["the owl waits under the north fox", "red hare"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
GEMMA4 = {"pad_token_id": 0, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
MULTIMODAL = {
    "gemma3": ({}, VISION | {"image_size": 28, "patch_size": 14}),
    "gemma4": (GEMMA4, VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "qwen3_5": (
        LINEAR_ATTENTION,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 48},
        VISION
        | {
            "image_size": 28,
            "patch_size": 14,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
    ),
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
TEXT_ONLY = {
    "smollm3": QWEN,
    "gpt_oss": QWEN | EXPERTS,
    "olmo3": QWEN,
    "lfm2": QWEN | {"layer_types": ["conv", "full_attention"]},
    "phimoe": QWEN | EXPERTS,
    "falcon_h1": QWEN | MAMBA | {"mamba_d_ssm": 64},
    "bamba": QWEN | MAMBA | {"attn_layer_indices": [1]},
    "jamba": QWEN
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
}


def base_model(folder, model_type, fields=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.pretrained(folder / "plain", spare_rows=0))
    shared = {"vocab_size": len(tokenizer), "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    kind, auto = transformers.CONFIG_MAPPING[model_type], transformers.AutoModelForCausalLM
    if model_type in MULTIMODAL:
        text, vision = MULTIMODAL[model_type]
        text = QWEN | shared | text
        if model_type == "gemma4":
            text["vocab_size_per_layer_input"] = len(tokenizer)
        architecture, auto = kind(text_config=text, vision_config=vision), transformers.AutoModelForImageTextToText
    else:
        architecture = kind(**shared | (fields or TEXT_ONLY[model_type]))
    torch.manual_seed(0)
    auto.from_config(architecture).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    return folder / "base"


def config(folder, *overrides):
    data = tiny.write_lines(folder / "a.jsonl", [{"text": text} for text in TEXTS])
    val = tiny.write_lines(folder / "b.jsonl", [{"text": text} for text in reversed(TEXTS)])
    keys = (
        f"model.name={folder}/base",
        "model.overrides={}",
        f"data.val_path={val}",
        "train.max_steps=3",
        "train.lr=1e-2",
    )
    return tiny.config(data, folder / "run", *keys, *overrides)


def token_ids(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in TEXTS]


def plain_loss(model, folder):
    pairs = [(model(input_ids=ids, use_cache=False).logits[0, :-1], ids[0, 1:]) for ids in token_ids(folder)]
    return torch.nn.functional.cross_entropy(*map(torch.cat, zip(*pairs, strict=True))).item()


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_model_trains_and_stays_whole(model_type, tmp_path):
    base = base_model(tmp_path, model_type)
    (base / "preprocessor_config.json").write_text('{"do_resize": true}')
    summary, saved = raymill.train(config(tmp_path)), tmp_path / "run/model"
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert rows(tmp_path / "run")[0]["train_loss"] == pytest.approx(plain_loss(load(base), base), rel=1e-4)
    assert (
        rows(tmp_path / "run")[0]["train_loss"]
        > summary["val_loss"]
        == pytest.approx(plain_loss(load(saved), base), rel=1e-4)
    )
    assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-5)
    assert raymill.generate(tmp_path / "run", ["red"], ["generate.length=2"])[0].startswith("red")
    before, after = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (base, saved))
    assert before.keys() == after.keys() and (saved / "preprocessor_config.json").read_text() == '{"do_resize": true}'
    assert {before[name].equal(after[name]) for name in before if "vis" in name} == {True}


@pytest.mark.parametrize("targets", ["null", "all-linear"])
@pytest.mark.parametrize("model_type", [*MULTIMODAL, *TEXT_ONLY])
def test_an_adapter_trains_and_loads_in_plain_peft(model_type, targets, tmp_path):
    base = base_model(tmp_path, model_type)
    loss = raymill.train(config(tmp_path, f"model.lora.targets={targets}"))["val_loss"]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert (
        plain_loss(adapted.eval(), base) == pytest.approx(loss, rel=1e-4)
        and loss < rows(tmp_path / "run")[0]["train_loss"]
    )
    auto = transformers.AutoModelForImageTextToText if model_type in MULTIMODAL else transformers.AutoModelForCausalLM
    merged, found = auto.from_pretrained(raymill.export(tmp_path / "run"), output_loading_info=True)
    assert plain_loss(merged, base) == pytest.approx(loss, rel=1e-4) and not found["missing_keys"]


def test_speech_tokens_are_added_to_gemma_3_and_refused_for_gemma_4(tmp_path):
    corpus = tiny.speech_corpus(tmp_path / "data", train=8, dev=2)
    values = tiny.config(corpus, tmp_path / "run", "model.overrides={}", "train.max_steps=2")
    with pytest.raises(InputError, match="tokens cannot be added"):
        raymill.train(values, [f"model.name={base_model(tmp_path / 'four', 'gemma4')}"])
    loss = raymill.train(values, [f"model.name={base_model(tmp_path / 'three', 'gemma3')}"])["val_loss"]
    assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(loss, rel=1e-5)


def test_an_adapter_takes_only_overrides_that_plain_peft_can_do_without(tmp_path):
    base_model(tmp_path, "qwen3", QWEN)
    with pytest.raises(InputError, match=r"model\.overrides\.rope_theta: peft would load"):
        raymill.train(config(tmp_path, "model.lora.r=2", "model.overrides.rope_theta=10"))
    keys = "model.overrides.attention_dropout=0.1", "model.overrides.rms_norm_eps=1e-6"  # the second is the base's own
    assert raymill.train(config(tmp_path, "model.lora.r=2", *keys))["steps"] == 3


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize(
    "model_type, fields",
    [
        ("mixtral", EXPERTS),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("gpt_oss", EXPERTS),
    ],
)
def test_a_mixture_of_experts_gets_its_balancing_loss(model_type, fields, recomputed, tmp_path):
    base = base_model(tmp_path, model_type, QWEN | fields | {"router_aux_loss_coef": 30.0})
    raymill.train(config(tmp_path, f"train.gradient_checkpointing={recomputed}"))
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(base), 0, 0
    for ids in token_ids(base):
        out = model(input_ids=ids[:, :-1], output_router_logits=True)
        total += torch.nn.functional.cross_entropy(out.logits[0], ids[0, 1:], reduction="sum")
        total, count = total + 30.0 * out.aux_loss * (ids.numel() - 1), count + ids.numel() - 1
    (total / count).backward()
    first = rows(tmp_path / "run")[0]
    assert first["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-3)
    assert first["train_loss"] == pytest.approx(plain_loss(model, base), rel=1e-4)


@pytest.mark.parametrize("stray", [{"logit_scale": 9.0}, {"final_logit_softcapping": 0.1}, {"logits_scaling": 0.1}])
def test_a_field_that_the_architecture_ignores_is_ignored(stray, tmp_path):
    base = base_model(tmp_path, "llama", QWEN | stray)
    raymill.train(config(tmp_path))
    wanted = plain_loss(transformers.AutoModelForCausalLM.from_pretrained(base), base)
    assert rows(tmp_path / "run")[0]["train_loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_packed_loss_that_differs_from_transformers_is_not_used(tmp_path, capsys):
    base = base_model(tmp_path, "llama", QWEN)
    with mock.patch("raymill.models.causal.fast_path.logit_scale", return_value=9.0):
        raymill.train(config(tmp_path))
    wanted = plain_loss(transformers.AutoModelForCausalLM.from_pretrained(base), base)
    assert rows(tmp_path / "run")[0]["train_loss"] == pytest.approx(wanted, rel=1e-5)
    assert "where transformers has" in capsys.readouterr().err


def test_a_model_that_sees_its_labels_is_refused(tmp_path):
    base_model(tmp_path, "bert-generation", SHAPE)
    with pytest.raises(InputError, match="is not causal"):
        raymill.train(config(tmp_path))


def test_a_transcript_does_not_depend_on_the_other_files(tmp_path, capsys):
    keys = "train.max_steps=1", "model.overrides.tie_word_embeddings=false"  # it babbles, and does not stop
    raymill.train(tiny.config(tiny.speech_corpus(tmp_path / "data"), tmp_path / "run", *keys))
    (tmp_path / "codes").mkdir()
    for name, count in (("a", 9), ("b", 505), ("c", 60)):
        torch.save(torch.arange(count) % 64, tmp_path / f"codes/{name}.pt")
    alone = [raymill.generate(tmp_path / "run", [f"{tmp_path}/codes/{name}.pt"])[0] for name in "abc"]
    together = raymill.generate(tmp_path / "run", [f"{tmp_path}/codes"])
    assert together == [f"{name}.pt\t{' '.join(text.split())}" for name, text in zip("abc", alone, strict=True)]
    assert len(alone[0]) > len(alone[1]) and "b.pt: the transcript is cut off" in capsys.readouterr().err


def test_generate_answers_the_prompts_in_a_file(tmp_path, monkeypatch):
    base_model(tmp_path, "qwen3", QWEN)
    raymill.train(config(tmp_path, "generate.length=5"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfred fox\r\n\r\nblue owl\r\n")
    tiny.write_lines(tmp_path / "prompts.jsonl", [{"prompt": "red fox"}, {"text": "blue owl"}])
    wanted = raymill.generate("run", ["red fox", "blue owl"])
    assert raymill.generate("run", ["prompts.txt"]) == raymill.generate("run", ["prompts.jsonl"]) == wanted
    (tmp_path / "prompts.csv").write_text("red fox")
    for name in ("typo.txt", "prompts.csv"):
        with pytest.raises(InputError, match=rf"{name}.*generate\.prompt"):
            raymill.generate("run", [name])


def test_a_song_is_not_written_under_another_formats_name(tmp_path):
    data = {"path": str(lora_demo.write_songs(tmp_path / "data", 4, measures=1)), "max_length": 64}
    values = {
        "recipe": "lora",
        "output": str(tmp_path / "run"),
        "data": data,
        "model": {"name": "arch:qwen3", "overrides": QWEN},
    }
    raymill.train(values, ["train.max_steps=1", "generate.length=2"])
    with pytest.raises(InputError, match=r"name a \.txt file"):
        raymill.generate(tmp_path / "run", output=tmp_path / "song.gp5")
    assert not (tmp_path / "song.gp5").exists()


def test_the_exported_student_takes_only_what_it_was_trained_on(tmp_path):
    sets = DataSets(tmp_path)
    assert (
        raymill.train(sets.config(sets.shards(), data={"val_fraction": 0}, train={"patience": None}))["onnx_max_tokens"]
        == 14
    )
    for kind in ("fp32", "int8"):
        session = onnxruntime.InferenceSession(tmp_path / f"run/model/bert.student.{kind}.onnx")

        def run(length, token_type, session=session):
            ones = np.ones((1, length), np.int64)
            return session.run(
                None, {"input_ids": ones * 20, "attention_mask": ones, "token_type_ids": ones * token_type}
            )[0]

        assert len(run(14, 0)) == 14
        for length, token_type in ((15, 0), (14, 1)):
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                run(length, token_type)


def test_a_quantised_teachers_vectors_do_not_depend_on_the_batch(tmp_path, capsys):
    distill_demo.write_teacher(tmp_path / "teacher", width=24)
    (tmp_path / "corpus.txt").write_text("\n".join(distill_demo.sentences(40, seed=0)))
    for size in (1, 16):
        line = "--teacher", tmp_path / "teacher", "--corpus", tmp_path / "corpus.txt", "--batch-size", size
        assert run_command(capsys, "prepare", "distill", *line, "--output", tmp_path / str(size))[0] == 0
    assert np.array_equal(*(np.load(tmp_path / f"{size}/shard-00000.npz")["teacher"] for size in (1, 16)))
