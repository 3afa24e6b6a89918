"""Made-up inputs of every kind for `benchmarks.waits`, with tiny models, at a given scale."""

import json
import random
import re
import zipfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import raymill
from raymill.demos import distill, lora, multipack, seq2seq, sft
from raymill.sources.frames import midi

# At scale 1.
COUNTS = {
    "chats": 2000,
    "pairs": 300,
    "questions": 100,
    "prompts": 4,
    "steps": 10,
    "utterances": 2000,
    "songs": 100,
    "paragraphs": 4000,
    "clips": 20,
    "texts": 500,
    "tunes": 2,
    "layers": 2,
}
_SENTENCES = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
_BLOCK = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_TINY = _BLOCK | {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
_WIDE = _BLOCK | {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 128}


def write_models(folder: Path) -> None:
    """Those that all scales share: a teacher, a codec and a chat template."""
    distill.write_teacher(folder / "teacher")
    sft.write(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_filters": 4, "upsample_groups": 16}
    books = {"codebook_size": 16, "codebook_dim": 16, "num_quantizers": 3, "vector_quantization_hidden_dimension": 16}
    torch.manual_seed(0)
    codec = transformers.MimiModel(transformers.MimiConfig(**_BLOCK, **sizes, **books))
    for name, values in codec.state_dict().items():
        if name.endswith("codebook.embed_sum"):  # as they start, all sounds would have the same codes
            values.normal_(std=0.3)
    codec.save_pretrained(folder / "codec")
    transformers.EncodecFeatureExtractor(sampling_rate=24000).save_pretrained(folder / "codec")


def _write_texts(folder: Path, counts: dict[str, int]) -> None:
    draw = random.Random(0)

    def text() -> str:
        """Of a skewed length, and like no other."""
        return f"{draw.choice(_SENTENCES)[: min(400, int(20 * draw.paretovariate(1.5)))]} {draw.randrange(10**5)}"

    def chat() -> dict[str, Any]:
        roles = ("user", "assistant") * draw.randint(1, 3)
        return {"messages": [{"role": role, "content": text()} for role in roles]}

    records = {
        "chats": chat,
        "pairs": lambda: {"prompt": text(), "chosen": text(), "rejected": text()},
        "questions": lambda: {"prompt": text()},
    }
    for name, record in records.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record())}\n" for _ in range(counts[name])))
    paragraphs = (" ".join(text() for _ in range(4)) for _ in range(counts["paragraphs"]))
    (folder / "text.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")
    (folder / "texts.txt").write_text("\n".join(distill.sentences(counts["texts"], seed=1)))
    with zipfile.ZipFile(folder / "stories.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(counts["paragraphs"]):
            archive.writestr(f"{number}.txt", text())


def _write_sounds(folder: Path, counts: dict[str, int]) -> None:
    for name in ("clips", "tunes", "arrays"):
        (folder / name).mkdir()
    for number in range(counts["clips"]):
        seq2seq.write_sound(folder / f"clips/{number}.wav", seq2seq.play(number, 1)[0])
        np.savez(folder / f"arrays/{number}.npz", vectors=np.full((256, 96), number, np.float16))
    rows = "".join(f"{number}.wav,take {number}\n" for number in range(counts["clips"]))
    (folder / "clips/metadata.csv").write_text(f"file_name,text\n{rows}")
    for number in range(counts["tunes"]):
        samples, notes = seq2seq.play(number, 20)
        seq2seq.write_sound(folder / f"tunes/{number}.wav", samples)
        (folder / f"tunes/{number}.mid").write_bytes(midi.to_midi(notes))


def _configs(folder: Path, steps: int) -> dict[str, dict[str, Any]]:
    causal = {"name": "arch:qwen3", "overrides": _TINY}
    chatting = causal | {"chat_template": str(folder.parent / "chatml.jinja")}
    small, short = {"hidden": 32, "heads": 2, "feed_forward": 64, "layers": 1}, {"length": 8}
    sections = {
        "sft": ({"path": "chats.jsonl", "max_length": 1024}, chatting, short),
        "dpo": ({"path": "pairs.jsonl", "max_length": 1024}, chatting, short),
        "multipack": ({"path": "speech", "speech_vocab": multipack.VOCAB}, causal, {"max_examples": 16}),
        "lora": ({"path": "songs", "max_length": 96}, causal, short),
        "gpt": ({"path": "text.txt"}, {"layers": 1}, short),
        "distill": ({"path": "vectors"}, small, {}),
        "seq2seq": ({"path": "segments"}, small | {"head_size": 16}, {"max_examples": 2, "beams": 1}),
    }
    train = {"max_steps": steps, "batch_size": 1}
    return {
        name: {"recipe": name, "output": f"runs/{name}", "data": data, "model": model, "train": train}
        | ({"generate": keys} if keys else {})
        for name, (data, model, keys) in sections.items()
    }


def write(folder: Path, scale: int) -> dict[str, int]:
    """Into the working folder, which lies in that of `write_models`. Returns how many there are of each thing."""
    counts = {name: count * scale for name, count in COUNTS.items()}
    _write_texts(folder, counts)
    _write_sounds(folder, counts)
    multipack.write_split(folder / "speech", "train", counts["utterances"], seed=1)
    multipack.write_split(folder / "speech", "dev", counts["utterances"] // 20, seed=2)
    lora.write_songs(folder / "songs", counts["songs"])
    for name, config in _configs(folder, counts["steps"]).items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    # What `export` works on is a model, so that grows: a base of a million weights a layer, and an adapter on it.
    quick = ["data.path=../chats.jsonl", "data.val_fraction=0", "train.max_steps=1", "train.batch_size=1"]
    shape = json.dumps(_WIDE | {"num_hidden_layers": counts["layers"]})
    raymill.train("sft.json", [*quick, "output=runs/base", f"model.overrides={shape}"])
    adapter = {"recipe": "sft", "output": "runs/adapter", "model": {"name": "runs/base/model", "lora": {}}}
    raymill.train(adapter, quick)
    return counts
