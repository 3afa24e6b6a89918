"""Tiny models and corpora."""

import json

import numpy as np
import torch
import transformers

from raymill.config.loading import read_values
from raymill.demos import multipack as demo
from raymill.models.causal.spec import ModelSpec

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
QWEN = SHAPE | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def pretrained(folder, model_type="qwen3", fields=QWEN, spare_rows=5):
    """A model folder as the hub has them, with more embedding rows than tokens, as Qwen3 has."""
    source = ModelSpec.open("model.name", f"arch:{model_type}", fields)
    source.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    source.tokenizer.chat_template = CHATML
    source.architecture.vocab_size = len(source.tokenizer) + spare_rows
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(source.architecture).save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    return folder


def speech_corpus(folder, train=60, dev=11):
    demo.write_split(folder, "train", train, seed=1)
    if dev:
        demo.write_split(folder, "dev", dev, seed=2)
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def text_corpus(path, count=40):
    """Of very uneven lengths, in prompt and in completion."""
    random = np.random.default_rng(0)
    words = [" ".join(random.choice(demo.WORDS, int(size))) for size in 1 + random.pareto(1, 2 * count).clip(0, 12)]
    return write_lines(path, [{"prompt": a, "completion": b} for a, b in zip(words[::2], words[1::2], strict=True)])


def config(data, output, *overrides):
    values = {
        "recipe": "multipack",
        "output": str(output),
        "data": {"path": str(data), "speech_vocab": demo.VOCAB, "max_length": 96},
        "model": {"name": "arch:qwen3", "overrides": QWEN},
        "train": {"batch_size": 4, "lr": 3e-3, "epochs": 2, "clip": 1.0, "eval_every": 4},
        "scale": {"device": "cpu"},
        "generate": {"max_examples": 4},
    }
    return read_values(values, overrides)
