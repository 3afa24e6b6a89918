"""What earlier releases stored. Nothing under tests/stored is ever made again: a new format adds a folder."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import assert_same_curve, rows

import raymill
from raymill.cli import main

STORED = Path(__file__).parents[1] / "stored"


def enter_a_copy(name, tmp_path, monkeypatch):
    """Of a run at step 3 whose files name its base model's place."""
    monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))
    state, manifest = (Path("run/checkpoints/step-00000003", name) for name in ("state.json", "manifest-0.json"))
    for file in (state, Path("run/config.yaml"), *Path("run").glob("model/adapter_config.json")):
        file.write_text(file.read_text().replace(f"/tmp/{name}", str(Path.cwd())))
    listed = json.loads(manifest.read_text())
    listed["files"]["state.json"] = {"bytes": state.stat().st_size, "crc32": zlib.crc32(state.read_bytes())}
    manifest.write_text(json.dumps(listed))


def test_a_run_on_version_2_of_the_index_keeps_its_files_and_labels(tmp_path, monkeypatch):
    """Today its CSV file and its ShareGPT records would be read, and `weight`, `label` and `system` heeded."""
    enter_a_copy("chats-2", tmp_path, monkeypatch)
    shutil.copytree(STORED / "adapter-1/base", "base")
    for steps in (5, 8):  # the second resumes from what this release stored
        summary = raymill.train("run/config.yaml", [f"train.max_steps={steps}"])
    for name in ("train_loss", "tokens"):
        assert [row[name] for row in rows("run")] == pytest.approx([row[name] for row in rows("unbroken")], rel=1e-5)
    assert raymill.evaluate("run")["val_loss"] == pytest.approx(rows("unbroken")[-1]["val_loss"], rel=1e-5)
    assert (summary["skipped_records"], raymill.train("run/config.yaml", ["output=new"])["skipped_records"]) == (5, 0)


def test_a_run_of_format_1_resumes_to_the_curve_that_it_would_have_had(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / "run-1", tmp_path / "copy"))
    assert raymill.evaluate("run")["val_loss"] == pytest.approx(5.46912, rel=1e-4)
    raymill.train("run/config.yaml", ["train.max_steps=8"])
    assert "resuming from step 3" in capsys.readouterr().err
    assert_same_curve("run", "unbroken")


def test_a_checkpoint_of_format_2_with_two_writers_and_its_log_in_parts_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / "run-2", tmp_path / "copy"))
    raymill.train("run/config.yaml", ["train.max_steps=15", "scale.workers=1", "output=run", "data.path=points.json"])
    assert "resuming from step 10" in capsys.readouterr().err
    assert_same_curve("run", "unbroken")


def test_an_adapter_of_release_0_1_keeps_its_split_and_notices_another_base(tmp_path, monkeypatch):
    """That release pooled the files under `training_set/`."""
    enter_a_copy("adapter-1", tmp_path, monkeypatch)
    loss = json.loads(Path("run/summary.json").read_text())["val_loss"]
    assert raymill.evaluate("run")["val_loss"] == pytest.approx(loss, rel=1e-5)
    raymill.train("run/config.yaml", ["train.max_steps=8"])
    assert [row["train_loss"] for row in rows("run")] == pytest.approx(
        [row["train_loss"] for row in rows("unbroken")], rel=1e-5
    )
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(raymill.InputError, match="from another model"):
        raymill.generate("run", ["a"])


# Finished runs of six steps, with the checkpoint of step 3: the recipes of 0.1.0, and those that 0.2.0 added.
each_recipe = pytest.mark.parametrize(
    "name", sorted(str(run.relative_to(STORED)) for run in STORED.glob("recipes-*/*"))
)


@each_recipe
def test_each_recipes_stored_model_gives_the_same_metrics_and_answers(name, tmp_path, monkeypatch):
    enter_a_copy(name, tmp_path, monkeypatch)
    summary = json.loads(Path("run/summary.json").read_text())
    wanted = {key: value for key, value in summary.items() if key.startswith("val_")}
    found = raymill.evaluate("run")
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    assert raymill.evaluate("run/checkpoints/step-00000003")["val_loss"] == pytest.approx(
        rows("run")[2]["val_loss"], rel=1e-4
    )
    if (file := Path("generated.json")).exists():  # songs get a header and an end now, and a student writes nothing
        generated = json.loads(file.read_text())
        assert raymill.generate("run", generated["inputs"]) == generated["outputs"]
    assert {file.suffix for file in Path(raymill.export("run")).iterdir()} & {".safetensors", ".onnx"}
    assert raymill.train("run/config.yaml") == summary and Path("run/report.html").exists()


@each_recipe
def test_each_recipes_stored_run_resumes_to_the_same_curve_and_weights(name, tmp_path, monkeypatch, capsys):
    """The run is taken back to where a kill after step 3 would have left it."""
    enter_a_copy(name, tmp_path, monkeypatch)
    shutil.copytree("run", "unbroken")
    shutil.rmtree("run/model")
    (summary := Path("run/summary.json")).write_text(summary.read_text().replace('"finished"', '"running"'))
    raymill.train("run/config.yaml")
    assert "resuming from step 3" in capsys.readouterr().err
    for row, wanted in zip(rows("run"), rows("unbroken"), strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted | {"seconds": row["seconds"]}, rel=1e-4)
    for file in Path("unbroken/model").glob("*.safetensors"):
        ours, theirs = map(safetensors.torch.load_file, (Path("run/model", file.name), file))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)  # Adam magnifies a key bias's rounding noise


@pytest.mark.parametrize(
    "line",
    [
        "distill --teacher teacher --corpus corpus.txt --output data --shard-size 12 --max-tokens 32",
        "seq2seq --audio recordings --output data --frames 3 --bins 4",
    ],
)
def test_prepared_data_of_release_0_1_is_completed_in_its_own_format_and_serves_a_new_run(line, tmp_path, monkeypatch):
    enter_a_copy(f"recipes-1/{line.split()[0]}", tmp_path, monkeypatch)
    kept, lost = sorted([*Path("data").glob("*.npz"), *Path("data").glob("*.tfrecord")])
    before = kept.read_bytes()
    lost.unlink()
    with pytest.raises(SystemExit) as ended:
        main(["prepare", *line.split()])
    assert not ended.value.code and kept.read_bytes() == before
    summary = raymill.train(
        "run/config.yaml", ["output=new", "model.init_from=run", "train.max_steps=1", "train.lr=1e-9"]
    )
    assert summary["val_loss"] == pytest.approx(rows("run")[-1]["val_loss"], rel=1e-4)
