"""Made-up songs in DadaGP's layout, and a small base model, trained on one genre, for an adapter to learn another."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

# Each genre's guitar, the frets of its scale, the wait between its notes, and its drums.
GENRES = {
    "metal": ("distorted0", (0, 1, 3, 5, 6), 240, (36, 36, 38, 36)),
    "blues": ("clean0", (5, 8, 10, 11, 12), 480, (36, 42, 38, 42)),
}


def song(genre: str, measures: int, random: np.random.Generator) -> list[str]:
    """A riff walks up and down a scale, and the bass doubles it."""
    guitar, scale, wait, drums = GENRES[genre]
    events, place = [f"artist:{genre}_band", "downtune:0", f"tempo:{random.integers(9, 15)}0", "start"], 0
    for _ in range(measures):
        events.append("new_measure")
        for drum in drums:
            place = int(np.clip(place + random.choice([-1, 1]), 0, len(scale) - 1))
            notes = [f"{guitar}:note:s6:f{scale[place]}", f"bass:note:s4:f{scale[place]}", f"drums:note:{drum}"]
            events += [*notes, f"wait:{wait}"]
    return [*events, "end"]


def write_songs(folder: Path, count: int, measures: int = 8) -> Path:
    random, metadata, seen = np.random.default_rng(0), {}, set()
    for number in range(count):
        genre = list(GENRES)[number % len(GENRES)]
        path, events = f"{genre}/{number}.gp5.tokens.txt", song(genre, measures + number % 5, random)
        (folder / genre).mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("\n".join(events) + "\n")
        metadata[path] = {"genre_tokens": [f"genre:{genre}"], "validation_set": number % 10 > 7}
        seen.update(events[1:])
    (folder / "_DadaGP_all_metadata.json").write_text(json.dumps(metadata, indent=1))
    (folder / "_DadaGP_all_tokens.json").write_text(json.dumps(sorted(seen)))
    return folder


def write(folder: Path) -> dict[str, Any]:
    data = {"path": str(write_songs(folder / "songs", 200)), "max_length": 96, "extend_tokenizer": True}
    base = {
        "recipe": "lora",
        "output": str(folder / "base"),
        "data": data | {"genres": ["metal"]},
        "model": {"name": "arch:gpt2", "overrides": {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 96}},
        "train": {"epochs": 6, "batch_size": 8, "lr": 5e-3},
        "generate": {"length": 8},
        "scale": {"engine": "local", "device": "cpu"},
    }
    (folder / "base.json").write_text(json.dumps(base, indent=2))
    print("First a base model learns metal. Then an adapter on it learns the blues.", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "raymill", "train", folder / "base.json"], check=True)
    return {
        "data": data | {"genres": ["blues"]},
        "model": {"name": str(folder / "base" / "model"), "lora": {"targets": ["all-linear"]}},
        "train": {"epochs": 6, "batch_size": 8, "lr": 5e-3},
        "generate": {"prompt": "artist:blues_band", "length": 24},
        "scale": {"workers": 2, "device": "cpu"},
    }
