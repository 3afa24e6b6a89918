"""Real text that needs no download: the chapters of the language reference that Python's `help` shows."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any


def write(folder: Path) -> dict[str, Any]:
    # Chapters quote each other whole, which would put validation text among the training text.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    (folder / "reference.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")
    return {
        "data": {"path": str(folder / "reference.txt"), "merges": 1000},
        "model": {"hidden": 96, "layers": 2},
        "train": {"epochs": 4, "batch_size": 24},
        "generate": {"prompt": 'The "for" statement', "length": 60, "top_p": 0.9},
        "scale": {"workers": 2, "device": "cpu"},
    }
