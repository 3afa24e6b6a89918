"""Small records, configs and models for the tests."""

import numpy as np
import safetensors.torch
import torch
import transformers

from raymill.formats import tfexample, tfrecord

FRAMES, BINS = 6, 10
TINY = {"hidden": 32, "heads": 2, "head_size": 8, "feed_forward": 48, "layers": 2, "dropout": 0.0}


def record(seed, frames=FRAMES, bins=BINS, **changes):
    """As the research script wrote them: raw power and sorted onsets. A change of None removes a feature."""
    random = np.random.default_rng(seed)
    onsets = np.sort(random.permutation(frames * 88)[: random.integers(0, 9)]) + 1
    power = np.exp(random.normal(-3, 4, (frames, bins))).astype("<f4")
    features = {"inputs_embeds": power.tobytes(), "labels": np.append(onsets, 0)} | changes
    return tfexample.encode({name: value for name, value in features.items() if value is not None})


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        tfrecord.write_records(file, contents)
    return path


def config(path, output, **sections):
    values = {
        "data": {"path": str(path), "frames": FRAMES},
        "model": TINY,
        "train": {"epochs": 1, "batch_size": 8, "lr": 1e-3},
        "generate": {"beams": 2},
        "scale": {"engine": "local"},
    }
    merged = {name: values[name] | sections.get(name, {}) for name in values}
    return {"recipe": "seq2seq", "output": str(output), **merged}


def in_transformers(folder):
    """A saved model without raymill, as docs/seq2seq.md loads it: the T5, and what makes its `inputs_embeds`."""
    front = safetensors.torch.load_file(folder / "frontend.safetensors")

    def embed(frames):
        x = (frames - front["mean"]) / front["std"]
        if "projection.weight" in front:
            x = x @ front["projection.weight"].T + front["projection.bias"]
        return torch.cat([x, front["end_frame"].expand(len(x), 1, -1)], 1) + front.get("positions", 0)

    t5, found = transformers.T5ForConditionalGeneration.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return t5.eval(), embed
