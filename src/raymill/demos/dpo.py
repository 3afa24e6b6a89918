"""Made-up preferences for a shouted word over a quiet one, and a small new model that learns them."""

import json
from pathlib import Path
from typing import Any

from raymill.demos import sft


def write(folder: Path) -> dict[str, Any]:
    config, words = sft.write(folder), [(first, second) for first in sft.WORDS for second in sft.WORDS]
    pairs = [{"prompt": f"Say {a} {b}.", "chosen": f"{a} {b}!".upper(), "rejected": f"{a} {b}."} for a, b in words]
    (file := (folder / "chats.jsonl").rename(folder / "pairs.jsonl")).write_text("\n".join(map(json.dumps, pairs)))
    return config | {
        "data": {"path": str(file), "val_fraction": 0.1},
        "train": {"epochs": 2, "lr": 1e-3},
        "generate": {},
    }
