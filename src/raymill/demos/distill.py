"""A made-up teacher, laid out as Vosk's is, and sentences for it: a random encoder whose vectors depend on context."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from raymill.models.student import export
from raymill.models.student.model import Shape, Student
from raymill.prepare.distill.command import prepare_distill
from raymill.sources.teacher_vectors.token_map import TokenMap

_SLOTS = (
    ("the", "a", "one", "that", "every"),
    ("red", "green", "old", "quiet", "small", "quick", "grey", "young"),
    ("fox", "owl", "hare", "crow", "otter", "mole", "wren", "stoat"),
    ("jump", "sleep", "wait", "sing", "hunt", "turn", "call", "rest"),
    ("near", "under", "behind", "over", "beside"),
    ("rivers", "hills", "walls", "trees", "stones", "fields"),
)
_ENDINGS = ("s", "ed")
# As in BERT, the special tokens are not the first ids.
TOKENS = (
    *("[PAD]", "[unused0]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "-", "and"),
    *(word for slot in _SLOTS for word in slot),
    *(f"##{ending}" for ending in _ENDINGS),
)


def sentences(count: int, seed: int) -> list[str]:
    random = np.random.default_rng(seed)

    def clause() -> str:
        words = [str(random.choice(slot)) for slot in _SLOTS]
        words[3] += random.choice(_ENDINGS)
        return " ".join(words[: random.choice([4, 6])])

    return [" and ".join(clause() for _ in range(random.integers(1, 4))).capitalize() + "." for _ in range(count)]


def write_teacher(folder: Path, width: int = 96, batched: bool = True) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        teacher = Student(Shape(len(TOKENS), 512, 96, 4, 192, 3, width), TokenMap(np.arange(len(TOKENS)), None))
        torch.nn.init.normal_(teacher.token_embedding.weight, std=0.5)
        torch.nn.init.normal_(teacher.position_embedding.weight, std=0.2)
    export.write_graphs(teacher, folder, batched)
    (folder / export.INT8).rename(folder / "bert.int8.onnx")
    (folder / export.FP32).rename(folder / "bert.fp32.onnx")
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in TOKENS), encoding="utf-8")


def write(folder: Path) -> dict[str, Any]:
    write_teacher(folder / "teacher")
    (folder / "corpus.txt").write_text("".join(f"{line}\n" for line in sentences(3000, seed=1)), encoding="utf-8")
    prepare_distill(folder / "teacher", folder / "corpus.txt", folder / "shards", engine="local", device="cpu")
    return {
        "data": {"path": str(folder / "shards")},
        "model": {"hidden": 64, "heads": 4, "feed_forward": 128, "layers": 2},
        "train": {"epochs": 4, "batch_size": 32, "lr": 3e-3},
        "scale": {"workers": 2, "device": "cpu"},
    }
