"""Published models' shapes, as folders that `model.name` takes."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from raymill.models.causal.spec import ModelSpec

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16),
    "Qwen3-8B": ("qwen3", 151_936, 4096, 12_288, 36, 32),
    "Mistral-7B": ("mistral", 32_768, 4096, 14_336, 32, 32),
    "Llama-70B": ("llama", 128_256, 8192, 28_672, 80, 64),
}


def write_model(name: str, folder: Path, weights_from: str | None = None) -> Path:
    """With a tokenizer of bytes. Given a device on which to draw them, it has random weights in bf16."""
    model_type, *sizes = SHAPES[name]
    fields = dict(zip(_FIELDS, sizes, strict=True)) | {"num_key_value_heads": 8, "head_dim": 128}
    fields |= {"tie_word_embeddings": name == "Qwen3-0.6B", "max_position_embeddings": 32_768, "dtype": "bfloat16"}
    source = ModelSpec.open(
        "", f"arch:{model_type}", fields | ({"sliding_window": None} if model_type == "mistral" else {})
    )
    source.tokenizer.save_pretrained(folder)
    source.architecture.save_pretrained(folder)
    if weights_from:
        transformers.logging.disable_progress_bar()
        with torch.device(weights_from):
            transformers.AutoModelForCausalLM.from_config(source.architecture).save_pretrained(
                folder, max_shard_size="5GB"
            )
    return folder


def write_texts(path: Path, tokens: int, longest: int) -> Path:
    """Documents of skewed lengths, with a median of 400 tokens. The first is as long as allowed."""
    random, lengths = np.random.default_rng(0), [longest]
    while sum(lengths) < tokens:
        lengths.append(int(np.clip(random.lognormal(6, 0.7), 30, longest)))
    texts = (random.integers(97, 123, length - 1, np.uint8).tobytes().decode() for length in lengths)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
