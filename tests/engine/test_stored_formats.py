"""What earlier releases stored. Nothing under tests/stored is ever made again: a new format adds a folder."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
from support import assert_same_curve, rows

import raymill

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
