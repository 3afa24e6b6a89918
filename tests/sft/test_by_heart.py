"""Tiny models learn a chat by heart, and then give its answer and stop: in raymill, and in plain transformers."""

import gzip
import json

import peft
import pytest
import real_templates
import tiny
import torch
import transformers
from chatting import assistant, config, indexed, user
from support import assert_same_curve

import raymill

ASK, ANSWER = user("Any rye?"), "Two loaves."
BY_HEART = "train.max_steps=70", "train.lr=1e-2", "train.checkpoint_every=1000", "train.schedule=constant"


def learn(model, folder, *overrides, record=None):
    data = tiny.write_lines(folder / "a.jsonl", [record or {"messages": [ASK, assistant(ANSWER)]}])
    raymill.train(config(data, model, folder / "run", *BY_HEART, *overrides))
    return folder / "run"


def plain_answer(folder):
    """With the stop token, if one came."""
    tokenizer, lm = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    prompt = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(
        lm.generate(**prompt, do_sample=False, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :]
    )


@pytest.mark.parametrize(
    "name, turn",
    {
        "glm4moe": "\n<think></think>\n{}<|user|>",
        "cohere2": "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
        "qwen2_5_base": "{}<|im_end|>",
        "qwen3_5_think": "\n</think>\n\n{}<|im_end|>",
        "gptoss": "<|channel|>final<|message|>{}<|return|>",
        "gemma4_v5": "{}<turn|>",
        "mistral_nemo": "{}</s>",
        "llama3_1_v2": "{}<|eot_id|>",
    }.items(),
)
def test_it_answers_and_stops(name, turn, model, tmp_path):
    run = learn(model(name), tmp_path)
    assert plain_answer(run / "model") == turn.format(ANSWER)
    assert raymill.generate(run, [ASK["content"]]) == [ANSWER]


def base_model(folder, twins):
    """With `twins`, its control tokens have the embeddings of twenty others, as tokens that were never trained do."""

    def edit(lm, tokenizer):
        lm.lm_head.weight.mul_(20)
        for weight in (lm.lm_head.weight, lm.model.embed_tokens.weight) if twins else ():
            weight[[*range(100, 120), *tokenizer.added_tokens_decoder]] = weight[100].clone()

    return real_templates.model(folder / "base", "gemma3", edit)


@pytest.mark.slow
def test_an_adapter_with_control_tokens_has_the_same_curve_under_fsdp(tmp_path):
    data = tiny.text_corpus(tmp_path / "a.jsonl")
    values = config(data, base_model(tmp_path, True), tmp_path / "one", "model.lora={}", "train.epochs=1")
    raymill.train(values)
    raymill.train(values, [f"output={tmp_path / 'two'}", "scale.workers=2", "scale.strategy=fsdp"])
    assert_same_curve(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("twins", [True, False])
def test_an_adapter_learns_a_stop_token_that_its_base_never_saw(twins, tmp_path):
    run = learn(base_model(tmp_path, twins), tmp_path, "model.lora={}", "train.max_steps=120")
    tokenizer, lm = (
        transformers.AutoTokenizer.from_pretrained(run / "model"),
        peft.AutoPeftModelForCausalLM.from_pretrained(run / "model"),
    )
    assert bool(lm.peft_config["default"].trainable_token_indices) == twins  # else the adapter stays plain LoRA
    prompt = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, tokenize=False)
    logits = lm(torch.tensor([tokenizer.encode(prompt + ANSWER, add_special_tokens=False)])).logits[0, -1]
    assert logits.softmax(0)[tokenizer.convert_tokens_to_ids("<end_of_turn>")] > 0.9
    assert raymill.generate(run, [ASK["content"]]) == [ANSWER]
    assert plain_answer(raymill.export(run)) == f"{ANSWER}<end_of_turn>"


@pytest.mark.parametrize("source", ["file", "model"])
def test_a_template_from_elsewhere_is_saved_with_its_tokens(source, model, tmp_path):
    (file := tmp_path / "own.jinja").write_text("\ufeff" + tiny.CHATML)
    run = learn(model("gemma3"), tmp_path, f"model.chat_template={file if source == 'file' else model('smollm2')}")
    file.unlink()
    assert plain_answer(run / "model") == f"{ANSWER}<|im_end|>"
    assert raymill.evaluate(run, data=tmp_path / "a.jsonl")["val_accuracy"] == 1


@pytest.mark.parametrize(
    "content, cause",
    [(None, "cannot be read"), ("{% for m in messages %}", "end of template"), ("{}", "should be a Jinja")],
)
def test_a_bad_template_is_named(content, cause, model, tmp_path):
    if content:
        (tmp_path / "own.jinja").write_text(content)
    with pytest.raises(raymill.InputError, match=f"^model.chat_template: .*own.jinja.*{cause}"):
        learn(model("gemma3"), tmp_path, f"model.chat_template={tmp_path}/own.jinja")


def test_generate_takes_every_shape_and_a_system_prompt(model, tmp_path):
    records = [{"messages": [ASK, assistant("Two.")]}, {"system": "Lie", "messages": [ASK, assistant("Ten!")]}]
    data = tiny.write_lines(tmp_path / "a.jsonl", records)
    raymill.train(config(data, model("qwen2_5"), run := tmp_path / "run", *BY_HEART, "train.max_steps=100"))
    others = [
        {"conversations": [{"from": "human", "value": "Any rye?"}]},
        {"instruction": "Any rye?"},
        {"text": "Any rye?"},
    ]
    (packed := tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(others).encode()))
    (table := tmp_path / "c.csv").write_text("System;Prompt\nLie;Any rye?\n")
    assert raymill.generate(run, list(map(str, (data, packed, table)))) == ["Two.", "Ten!", *["Two."] * 3, "Ten!"]
    assert raymill.generate(run, ["Any rye?"], ["generate.system=Lie"]) == ["Ten!"]


@pytest.mark.parametrize("recipe, printed", [("multipack", "Rye: some"), ("sft", "some")])
def test_a_prompts_last_space_is_not_written_twice(recipe, printed, model, tmp_path):
    """A space and an `s` are one token."""
    run = learn(
        model("gemma3"),
        tmp_path,
        f"recipe={recipe}",
        "data.chat=false",
        record={"prompt": "Rye: ", "completion": "some"},
    )
    assert raymill.generate(run, ["Rye: "], ["generate.temperature=0"]) == [printed]


@pytest.mark.parametrize("chats, steps", [(60, range(8, 9)), (2000, range(32, 40))])
def test_a_small_data_set_still_has_steps(chats, steps, model, tmp_path):
    data = tiny.write_lines(
        tmp_path / "a.jsonl", [{"prompt": "a" * (1 + n % 50), "completion": "b"} for n in range(1, chats + 1)]
    )
    assert indexed(data, model("gemma3"), tmp_path)[0].plan.steps_per_epoch in steps
