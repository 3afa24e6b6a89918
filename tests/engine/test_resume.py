import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import regression
from support import (
    OWN_MOUNTS,
    RAYMILL,
    assert_same_curve,
    assert_same_weights,
    logged_steps,
    needs_mounts,
    rows,
    wait_for,
    write_config,
)

import raymill
from raymill import InputError
from raymill.data.plan import Plan

KILLED_RUN = Path(regression.__file__).with_name("killed_run.py")


def values(folder, name, *overrides):
    return regression.values(folder, name, "model.dropout=0.2", *overrides)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    raymill.train(values(folder, "run"))
    return folder / "run"


def assert_ends_as(unbroken, config, *overrides, **options):
    raymill.train(config, overrides, **options)
    assert_same_curve(config["output"], unbroken, tolerance=0)
    assert_same_weights(config["output"], unbroken)


def stop_at_bad_record(config):
    """Leaves a run with a checkpoint at steps 1, 2 and 3."""
    bad = Path(config["data"]["path"] + ".bad")
    lengths = [len(run) for run in json.loads(Path(config["data"]["path"]).read_text())[11:]]
    bad.write_text(str(Plan(np.array(lengths), 8, 0).rows(3)[0][0]))
    with pytest.raises(InputError, match=r"a record is bad \(the run is saved at step 3\)"):
        raymill.train(config, ["train.checkpoint_every=1", "train.keep_checkpoints=9"])
    bad.unlink()
    return Path(config["output"], "checkpoints")


@pytest.mark.parametrize("moment, resumed", [("step:6", 5), ("write:10", 5), ("write:5", None), ("write:15", 10)])
def test_sigkill_at_an_epochs_boundary_and_in_a_write(moment, resumed, unbroken, tmp_path, capsys):
    config = values(tmp_path, "run")
    killed = subprocess.run([sys.executable, KILLED_RUN, moment, write_config(tmp_path / "c.yaml", config)])
    assert killed.returncode == -signal.SIGKILL
    assert_ends_as(unbroken, config)
    said = capsys.readouterr().err
    assert f"resuming from step {resumed}" in said if resumed else "resuming" not in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_a_second_writer_is_refused(number, tmp_path):
    config = values(tmp_path, "run", "model.pause=0.2", "train.epochs=100", "train.checkpoint_every=1000")
    process = subprocess.Popen([RAYMILL, "train", write_config(tmp_path / "c.yaml", config)], stderr=subprocess.PIPE)
    try:
        wait_for(lambda: logged_steps(tmp_path / "run"), process)
        with pytest.raises(InputError, match="another process is writing"):
            raymill.train(config)
    finally:
        process.send_signal(number)
    said, step = process.communicate(timeout=60)[1].decode(), len(rows(tmp_path / "run"))
    assert process.returncode == 1 and f"stopped at step {step};" in said and "Traceback" not in said
    assert (tmp_path / f"run/checkpoints/step-{step:08d}/manifest-0.json").exists()


@needs_mounts
def test_a_full_disk(tmp_path):
    config = values(tmp_path, "disk/run", "model.width=200")  # a checkpoint has 1 MB
    write_config(tmp_path / "c.yaml", config)
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1500k none disk; "$0" train c.yaml; echo $?; cp -r disk/run .'
    result = subprocess.run([*OWN_MOUNTS, "sh", "-c", script, RAYMILL], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "1\n" and "No space left" in result.stderr and "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == ["step-00000005"]
    raymill.train(config, [f"output={tmp_path / 'unbroken'}"])
    assert_ends_as(tmp_path / "unbroken", config | {"output": str(tmp_path / "run")})


@pytest.mark.parametrize("name", ["tensors-0-0.safetensors", "state.json", "manifest-0.json", "metrics.csv"])
def test_a_damaged_checkpoint_falls_back_and_says_so(name, unbroken, tmp_path, capsys):
    file = stop_at_bad_record(config := values(tmp_path, "run")) / "step-00000003" / name
    file.write_bytes(file.read_bytes()[:-3] + b"???")
    assert_ends_as(unbroken, config)
    assert (
        f"{name} is damaged; falling back to the checkpoint before it\nresuming from step 2" in capsys.readouterr().err
    )


def test_resuming_from_a_chosen_checkpoint_with_moved_data(unbroken, tmp_path, capsys):
    stop_at_bad_record(config := values(tmp_path, "run"))
    (tmp_path / "moved").mkdir()
    moved = shutil.move(tmp_path / "points.json", tmp_path / "moved")
    assert_ends_as(unbroken, config, f"data.path={moved}", from_checkpoint=1)
    assert "resuming from step 1" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["train.lr=0.02", "seed=1", "train.epochs=4", "train.batch_size=4"])
def test_another_config_is_refused_with_the_difference(change, tmp_path):
    stop_at_bad_record(config := values(tmp_path, "run"))
    key, value = change.split("=")
    with pytest.raises(InputError, match=rf"{key} was \S+ and is now {value}\..*model.init_from"):
        raymill.train(config, [change])
    assert len(rows(tmp_path / "run")) == 3


def test_other_data_is_refused(tmp_path):
    stop_at_bad_record(config := values(tmp_path, "run"))
    regression.write_points(tmp_path / "points.json", 45)
    with pytest.raises(InputError, match=r"other data.*model\.init_from"):
        raymill.train(config)


def test_a_finished_run_is_kept_and_a_constant_rate_may_go_on(tmp_path):
    config = values(tmp_path, "run", "train.schedule=constant")
    summary = raymill.train(config, ["train.epochs=2"])
    assert raymill.train(config, ["train.epochs=2"]) == summary
    with pytest.raises(InputError, match="has reached step 10"):
        raymill.train(config, ["train.epochs=1"])
    raymill.train(config, [f"output={tmp_path / 'long'}"])
    assert_ends_as(tmp_path / "long", config)


def test_other_peoples_files_are_not_overwritten(tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    with pytest.raises(InputError, match="is no raymill run"):
        raymill.train(values(tmp_path, "run"))


def test_pruning_keeps_the_latest_and_the_best(tmp_path):
    overrides = "train.lr=0.5", "train.schedule=constant", "train.checkpoint_every=1", "train.eval_every=1"
    raymill.train(values(tmp_path, "run", *overrides))
    best = min(rows(tmp_path / "run")[:-1], key=lambda row: row["val_loss"])["step"]
    assert best < 14
    assert {int(path.name[5:]) for path in (tmp_path / "run/checkpoints").glob("step-*")} == {best, 14, 15}


def test_a_checkpoint_starts_a_new_run_and_is_evaluated(tmp_path):
    checkpoint = stop_at_bad_record(values(tmp_path, "run")) / "step-00000002"
    started = raymill.train(values(tmp_path, "next", f"model.init_from={checkpoint}", "train.lr=1e-12"))
    assert started["val_loss"] == pytest.approx(raymill.evaluate(checkpoint)["val_loss"], rel=1e-6)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    manifest = stop_at_bad_record(config := values(tmp_path, "run")) / "step-00000003/manifest-0.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="needs a newer raymill"):
        raymill.train(config)
    assert manifest.exists()


def test_an_old_damaged_checkpoint_and_a_users_folder_are_no_obstacle(unbroken, tmp_path):
    (mine := tmp_path / "run/start").mkdir(parents=True)
    (stop_at_bad_record(config := values(tmp_path, "run")) / "step-00000001/manifest-0.json").write_text("")
    assert_ends_as(unbroken, config, "train.keep_checkpoints=10")
    assert mine.exists()


def test_a_checkpoints_export_outlives_it_and_eval_notices_other_data(tmp_path):
    exported = raymill.export(stop_at_bad_record(config := values(tmp_path, "run")) / "step-00000001")
    raymill.train(config)
    assert exported == str(tmp_path / "run/export-1") and Path(exported, "model.safetensors").exists()
    regression.write_points(tmp_path / "points.json", 45)
    with pytest.raises(InputError, match="has changed since the run"):
        raymill.evaluate(tmp_path / "run")
