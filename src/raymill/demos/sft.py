"""Made-up chats in which a word is to be shouted, and a small new model that learns to."""

import json
from pathlib import Path
from typing import Any

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ("red", "green", "blue", "fox", "owl", "hare", "jumps", "sleeps", "waits", "north", "east", "under")


def write(folder: Path) -> dict[str, Any]:
    turns = [(f"Shout {word}.", f"{word.upper()}!") for word in WORDS] * 40
    chats = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in turns]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (folder / "chatml.jinja").write_text(_CHATML)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return {
        "data": {"path": str(folder / "chats.jsonl")},
        "model": {"name": "arch:qwen3", "overrides": shape | heads, "chat_template": str(folder / "chatml.jinja")},
        "train": {"epochs": 6, "lr": 5e-3},
        "generate": {"prompt": "Shout owl."},
        "scale": {"workers": 2, "device": "cpu"},
    }
