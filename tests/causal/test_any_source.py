"""Each source of tokens trains under each causal recipe."""

import json
import math

import pytest
import tiny
from support import rows

import raymill
from raymill.demos import lora as lora_demo


def write(kind, folder):
    if kind == "speech":
        return tiny.speech_corpus(folder, train=20, dev=3)
    if kind == "songs":
        return lora_demo.write_songs(folder, 10, measures=1)
    folder.mkdir()
    if kind == "pairs":
        return tiny.text_corpus(folder / "pairs.jsonl")
    (folder / "prose.txt").write_text("The owl waits under the north fox.\n" * 100)
    return folder


@pytest.mark.parametrize("kind", ["speech", "songs", "pairs", "prose"])
@pytest.mark.parametrize("recipe", ["multipack", "lora", "gpt"])
def test_it_trains_evaluates_and_generates(recipe, kind, tmp_path):
    model = {"hidden": 16, "layers": 1} if recipe == "gpt" else {"name": str(tiny.pretrained(tmp_path / "base"))}
    values = {
        "recipe": recipe,
        "output": str(tmp_path / "run"),
        "data": {"path": str(write(kind, tmp_path / "data")), "max_length": 192, "speech_vocab": 64},
        "model": model,
        "train": {"max_steps": 6, "batch_size": 4, "lr": 1e-2},
        "generate": {"length": 4},
    }
    summary = raymill.train(values)
    assert summary["val_loss"] < rows(tmp_path / "run")[0]["train_loss"]
    assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-5)
    assert math.isfinite(summary.get("val_wer", math.nan)) == (kind == "speech")
    if kind == "songs":
        assert raymill.generate(tmp_path / "run", ["artist:a downtune:-1"])[0].startswith("artist:a\ndowntune:-1")


def test_gpt_takes_neither_a_stray_zip_for_speech_nor_source_code_for_a_split(tmp_path):
    for name in ("wiki-train.txt", "wiki-train.zip", "code/a.py", "code/eval.py", "code/test/b.py"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(f"{name} and more words\n" * 200)
    for run, path, count in (("text", "data", 1), ("code", "data/**/*.py", 3)):
        values = {"recipe": "gpt", "output": str(tmp_path / run), "data": {"path": str(tmp_path / path)}}
        raymill.train(values, ["train.max_steps=1", "generate.length=1"])
        assert len(json.loads((tmp_path / run / "data_files.json").read_text())["training"]) == count
