"""A made-up speech corpus in the layout of FLEURS-R NeuCodec: each word is a few noisy runs of codes."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

WORDS = ("red", "green", "blue", "fox", "owl", "hare", "jumps", "sleeps", "waits", "north", "east", "under")
VOCAB = 64


def write_split(folder: Path, split: str, count: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    sounds = np.random.default_rng(0).permutation(VOCAB)[: 3 * len(WORDS)].reshape(-1, 3)
    paths, sentences = [f"neucodec/en_us/{split}/{number}.pt" for number in range(count)], []
    for name in ("data", "neucodec"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / "neucodec" / f"en_us-{split}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            words = random.permutation(len(WORDS))[: random.integers(1, 5)]
            codes = np.repeat(sounds[words].ravel(), random.integers(1, 4, 3 * len(words)))
            codes = np.where(random.random(len(codes)) < 0.03, random.integers(VOCAB, size=len(codes)), codes)
            content = io.BytesIO()
            torch.save({"codes": torch.tensor(codes, dtype=torch.int32).view(1, 1, -1)}, content)
            archive.writestr(path, content.getvalue())
            sentences.append(" ".join(WORDS[word] for word in words))
    pq.write_table(
        pa.table({"neucodec_path": paths, "sentence": sentences}), folder / "data" / f"en_us-{split}.parquet"
    )


def write(folder: Path) -> dict[str, Any]:
    write_split(folder, "train", 8000, seed=1)
    write_split(folder, "dev", 100, seed=2)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "head_dim": 16}
    return {
        "data": {"path": str(folder), "speech_vocab": VOCAB, "max_length": 384},
        "model": {"name": "arch:qwen3", "overrides": shape | {"num_attention_heads": 4, "num_key_value_heads": 4}},
        "train": {
            "epochs": 3,
            "batch_size": 2,
            "optimizer": "muon",
            "lr": 5e-3,
            "schedule": "linear",
            "eval_every": 200,
        },
        "scale": {"workers": 2, "device": "cpu"},
    }
