"""What a run has made is not lost, and what it rests on cannot change unnoticed."""

import json
import math
import os
import shutil
import stat
import subprocess
from pathlib import Path
from unittest import mock

import peft
import pytest
import regression
import safetensors.torch
import tiny
import torch
import transformers
from regression import values
from support import OWN_MOUNTS, RAYMILL, assert_same_curve, needs_mounts, rows, run_command, write_config

import raymill
from raymill import InputError
from raymill.data.plan import Plan

CONSTANT = "train.schedule=constant", "train.warmup=0"


def stop_at(step, config, *overrides, **options):
    """Ends the run as Ctrl-C would, after this step."""
    rows_of = Plan.rows

    def failing(plan, number):
        if number == step and plan.batch_size == 8 and len(plan.lengths) == 33:
            raise InputError("stop")
        return rows_of(plan, number)

    with mock.patch.object(Plan, "rows", failing), pytest.raises(InputError, match=f"saved at step {step}"):
        raymill.train(config, overrides, **options)


def test_a_users_files_outlive_an_export_and_a_longer_run(tmp_path):
    raymill.train(config := values(tmp_path, "run", *CONSTANT))
    mine = [tmp_path / "run" / name for name in ("export/customers.csv", "model/notes/todo.md")]
    for path in mine:
        path.parent.mkdir()
        path.write_text("mine")
    raymill.export(tmp_path / "run")
    raymill.train(config, ["train.epochs=4"])
    raymill.export(tmp_path / "run")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    exported, saved = ((tmp_path / "run" / name / "model.safetensors").read_bytes() for name in ("export", "model"))
    assert raymill.export(tmp_path / "run/model-15") == f"{tmp_path}/run/export-15"
    assert exported == saved != (tmp_path / "run/model-15/model.safetensors").read_bytes()


def test_an_export_does_not_replace_a_file_that_raymill_did_not_write(tmp_path):
    raymill.train(values(tmp_path, "run"))
    (tmp_path / "run/export").mkdir()
    (mine := tmp_path / "run/export/model.safetensors").write_text("mine")
    with pytest.raises(InputError, match=r"model\.safetensors is in the way"):
        raymill.export(tmp_path / "run")
    assert mine.read_text() == "mine" and list(mine.parent.iterdir()) == [mine]


def test_repeating_a_command_that_went_back_loses_no_step(tmp_path, capsys):
    config = values(tmp_path, "run", "train.checkpoint_every=2")
    stop_at(6, config)
    stop_at(12, config, from_checkpoint=4)
    raymill.train(config, from_checkpoint=4)
    assert [line for line in capsys.readouterr().err.splitlines() if "resuming" in line] == [
        "resuming from step 4",
        "resuming from step 12",
    ]
    assert raymill.train(config, from_checkpoint=4)["steps"] == 15


@pytest.mark.parametrize("lost", ["model", "model/model.safetensors"])
def test_a_lost_model_is_written_again_with_the_best_weights(lost, tmp_path):
    config = values(tmp_path, "run", *CONSTANT, "train.lr=0.3", "train.epochs=30", "train.patience=2")
    summary, file = raymill.train(config), tmp_path / "run/model/model.safetensors"
    before = file.read_bytes()
    shutil.rmtree(file.parent) if lost == "model" else file.unlink()
    assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"])
    assert raymill.train(config) == summary and summary["weights_step"] < summary["steps"]
    assert file.read_bytes() == before
    shutil.rmtree(file.parent)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="cannot be written again"):
        raymill.train(config)


@needs_mounts
@pytest.mark.slow
def test_a_full_disk_under_an_export_is_one_line(tmp_path):
    raymill.train(values(tmp_path, "run", "model.width=400"))
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=500k none disk; "$0" export run --output disk/out; echo $?; ls -A disk'
    result = subprocess.run([*OWN_MOUNTS, "sh", "-c", script, RAYMILL], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "1\n" and "No space left" in result.stderr and result.stderr.count("\n") == 1


def test_a_model_that_cannot_be_saved_fails_before_the_first_step(tmp_path):
    with mock.patch.object(regression.Regression, "save", side_effect=KeyError("bug")), pytest.raises(KeyError):
        raymill.train(values(tmp_path, "run"))
    assert not (tmp_path / "run/metrics.csv").exists()


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"pad_token_id": -1}])
def test_a_generation_config_that_transformers_would_not_save_is_kept(settings, tmp_path):
    (tiny.pretrained(tmp_path / "base") / "generation_config.json").write_text(json.dumps(settings))
    raymill.train(tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), tmp_path / "run", f"model.name={tmp_path}/base"))
    for folder in (tmp_path / "run/model", raymill.export(tmp_path / "run")):
        assert transformers.GenerationConfig.from_pretrained(folder).to_dict().items() >= settings.items()


def test_weights_have_the_bases_type_and_the_usual_mode(tmp_path):
    base = tiny.pretrained(tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    config = tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), tmp_path / "run", f"model.name={base}")
    assert raymill.train(config)["val_loss"] == pytest.approx(raymill.evaluate(tmp_path / "run")["val_loss"], rel=1e-6)
    raymill.train(config, [f"output={tmp_path}/adapter", "model.lora.r=2", "model.overrides={}"])
    exact = raymill.export(tmp_path / "adapter", tmp_path / "exact", ["export.dtype=fp32"])
    for folder in map(Path, (tmp_path / "run/model", raymill.export(tmp_path / "adapter"), exact)):
        dtype = torch.float32 if folder.name == "exact" else torch.bfloat16
        assert {weight.dtype for weight in safetensors.torch.load_file(folder / "model.safetensors").values()} == {
            dtype
        }
        assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == dtype
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (*folder.iterdir(), tmp_path / "a.jsonl")}
        assert len(modes) == 1


@pytest.mark.parametrize("key", ["model.name={}/model", "model.init_from={}"])
def test_an_adapter_keeps_the_base_that_it_was_trained_on(key, tmp_path):
    base = tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), tmp_path / "base")
    raymill.train(base)
    keys = [f"output={tmp_path}/adapter", key.format(tmp_path / "base"), "model.lora.r=2", "model.overrides={}"]
    loss = raymill.train(base, keys)["val_loss"]
    raymill.train(base, [f"output={tmp_path}/unbroken", *keys[1:], "train.epochs=3"])
    answer = raymill.generate(tmp_path / "adapter", ["red"], ["generate.length=12"])
    ids, load = torch.arange(9)[None], peft.AutoPeftModelForCausalLM.from_pretrained
    logits = load(tmp_path / "adapter/model")(ids).logits
    raymill.train(base, ["train.epochs=6"])
    assert load(tmp_path / "adapter/model")(ids).logits.equal(logits)
    assert raymill.evaluate(tmp_path / "adapter")["val_loss"] == pytest.approx(loss, rel=1e-6)
    assert raymill.generate(tmp_path / "adapter", ["red"], ["generate.length=12"]) == answer
    raymill.train(base, [*keys, "train.epochs=3"])
    assert rows(tmp_path / "adapter")[-1]["val_loss"] == rows(tmp_path / "unbroken")[-1]["val_loss"]
    (kept,) = (tmp_path / "base").glob("model-*")
    shutil.rmtree(kept)
    for use in (raymill.evaluate, raymill.generate, raymill.export):
        with pytest.raises(InputError, match=r"(has changed|was removed) since it was trained from"):
            use(tmp_path / "adapter")


def test_a_run_resumes_after_the_run_that_it_started_from_has_gone_on(tmp_path):
    raymill.train(parent := values(tmp_path, "parent", *CONSTANT))
    raymill.train(values(tmp_path, "unbroken", f"model.init_from={tmp_path}/parent"))
    stop_at(7, child := values(tmp_path, "child", f"model.init_from={tmp_path}/parent"))
    raymill.train(parent, ["train.epochs=5"])
    raymill.train(child)
    assert_same_curve(tmp_path / "child", tmp_path / "unbroken", tolerance=0)


def test_eval_refuses_validation_data_that_is_not_the_runs(tmp_path):
    val = tiny.text_corpus(tmp_path / "other.jsonl", 9)
    config = tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), tmp_path / "run")
    raymill.train(config, [f"data.val_path={val}"])
    assert raymill.evaluate(tmp_path / "run")["val_examples"] == 9
    tiny.text_corpus(val, 8)
    with pytest.raises(InputError, match="has changed since the run; name it with --data"):
        raymill.evaluate(tmp_path / "run")
    assert raymill.evaluate(tmp_path / "run", data=val)["val_examples"] == 8
    raymill.train(config, [f"output={tmp_path}/second"])
    with pytest.raises(InputError, match="examples that were trained on"):
        raymill.evaluate(tmp_path / "second", ["data.val_fraction=0.5"])


@pytest.mark.parametrize("damage", ["damaged", "missing"])
def test_damaged_assets_are_found(damage, tmp_path, capsys):
    config = tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), tmp_path / "run")
    raymill.train(config, ["train.max_steps=4"])
    raymill.train(config, [f"output={tmp_path}/unbroken"])
    file = tmp_path / "run/checkpoints/assets/config.json"
    file.write_text(file.read_text().replace("1e-06", "1e-02")) if damage == "damaged" else file.unlink()
    with pytest.raises(InputError, match=rf"assets/config\.json is {damage}"):
        raymill.evaluate(tmp_path / "run/checkpoints/step-00000004")
    raymill.train(config)
    assert f"config.json is {damage}; it is made again" in capsys.readouterr().err
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)


def test_damaged_notes_on_the_base_are_made_again(tmp_path):
    base = tiny.pretrained(tmp_path / "base")
    config = tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), tmp_path / "run", f"model.name={base}")
    raymill.train(config, ["train.max_steps=2"])
    (tmp_path / "run/checkpoints/assets/raymill.json").write_text("[1]")
    assert raymill.train(config, ["train.max_steps=3"])["steps"] == 3


@pytest.mark.parametrize("bad, code", [(1, 0), (25, 1)])
def test_skipped_steps_are_said_and_a_run_of_mostly_such_fails(bad, code, tmp_path, capsys):
    runs = [[0.5]] * 11 + [[math.inf]] * bad + [[1.0]] * (30 - bad)
    (tmp_path / "points.json").write_text(json.dumps(runs))
    config = write_config(tmp_path / "c.yaml", values(tmp_path, "run", "train.batch_size=1", "train.epochs=1"))
    ended, printed, said = run_command(capsys, "train", config, f"train.max_steps={9 if code else 30}")
    assert ended == code and "WARNING: step" in said
    assert "of 9 steps were skipped" in said if code else "1 were SKIPPED" in printed
    assert (tmp_path / "run/model").exists() != code


def test_a_curve_is_over_one_set_of_examples(tmp_path):
    regression.write_points(tmp_path / "points.json", 153)
    config = values(tmp_path, "run", *CONSTANT, "data.val_examples=120", "train.eval_every=2")
    raymill.train(config, ["train.epochs=1"])
    summary = raymill.train(config, ["train.eval_every=100"])
    logged = [row for row in rows(tmp_path / "run") if "val_loss" in row]
    assert [(row["step"], row["val_examples"]) for row in logged] == [(2, 16), (4, 16), (5, 16), (15, 16)]
    assert (logged[-1]["final_val_examples"], summary["val_examples"]) == (120, 120)
    assert logged[-1]["final_val_loss"] == pytest.approx(summary["val_loss"])


def test_the_automatic_micro_batch_size_is_kept_with_the_run(tmp_path):
    config = values(tmp_path, "run", "model.dropout=0.3")
    raymill.train(config, [f"output={tmp_path}/unbroken"])
    stop_at(7, config)
    with mock.patch("raymill.engine.memory._CPU_BUDGET", 1):  # as if there were less free memory now
        assert raymill.train(config)["hardware"]["micro_batch_size"] == 8
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)


@pytest.mark.slow
def test_mlflow_has_each_step_once_after_a_kill_and_from_another_folder(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    stop_at(8, config := values(tmp_path, "run", "log.trackers=mlflow"))
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000008")  # as after a kill
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert raymill.train(config)["status"] == "finished" and not os.listdir()
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("raymill").experiment_id])
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "train_loss")) == [*range(1, 16)]


def test_a_tracker_that_cannot_start_does_not_stop_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nosuchscheme://x")
    assert raymill.train(values(tmp_path, "run", "log.trackers=mlflow"))["status"] == "finished"
    assert "mlflow has failed" in capsys.readouterr().err
