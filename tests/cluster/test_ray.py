"""The Ray engine on the embedded Ray."""

import json
import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import five
import numpy as np
import psutil
import pytest
import ray
import safetensors.numpy
import tiny
from regression import values
from support import assert_same_curve, assert_same_weights, logged_steps, wait_for

import raymill
from raymill.data.plan import Plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]
LOCAL = "scale.engine=local"


def train_until_bad_record(config, step, *overrides):
    data = config["data"]["path"]
    with open(data) as file:
        lengths = np.array([len(run) for run in json.load(file)[11:]])
    with open(f"{data}.bad", "w") as file:
        file.write(str(Plan(lengths, 8, 0).rows(step)[0][0]))
    with pytest.raises(raymill.InputError, match=rf"a record is bad \(the run is saved at step {step}\)"):
        raymill.train(config, overrides)
    os.unlink(f"{data}.bad")


def test_multipack_gives_one_curve_on_any_layout(tmp_path):
    base, data = tiny.pretrained(tmp_path / "base"), tiny.speech_corpus(tmp_path / "data", train=63)
    layouts = {"local": [LOCAL], "ddp": ["scale.workers=2"], "fsdp": ["scale.workers=2", "scale.strategy=fsdp"]}
    for name, layout in layouts.items():
        summary = raymill.train(tiny.config(data, tmp_path / name, f"model.name={base}", *layout))
        assert (summary["examples"], summary["engine"]) == (2 * 63, "local" if name == "local" else "ray")
        assert_same_curve(tmp_path / name, tmp_path / "local")
        ours, theirs = (
            safetensors.numpy.load_file(tmp_path / run / "model/model.safetensors") for run in (name, "local")
        )
        assert all(np.allclose(ours[key], theirs[key], atol=1e-3) for key in theirs)


@pytest.mark.parametrize(
    "recipe, keys", [("gpt", ["model.experts=4", "model.balance=0.1"]), ("lora", ["train.gradient_checkpointing=true"])]
)
def test_two_workers_give_the_local_curve(recipe, keys, tmp_path):
    raymill.train(config := five.config(recipe, tmp_path, *keys, "scale.workers=2"))
    raymill.train(
        config, [f"output={tmp_path / 'local'}", "scale.workers=1", LOCAL, "train.gradient_checkpointing=false"]
    )
    assert_same_curve(tmp_path / "run", tmp_path / "local")


def test_an_adapter_under_fsdp(tmp_path):
    base, data = tiny.pretrained(tmp_path / "base"), tiny.speech_corpus(tmp_path / "data")
    for name, layout in {"local": [LOCAL], "fsdp": ["scale.workers=2", "scale.strategy=fsdp"]}.items():
        raymill.train(tiny.config(data, tmp_path / name, f"model.name={base}", "model.lora={dropout: 0}", *layout))
    assert_same_curve(tmp_path / "fsdp", tmp_path / "local")


def test_a_run_moves_between_layouts_and_saves_at_a_bad_record(tmp_path):
    raymill.train(values(tmp_path, "unbroken", LOCAL))
    config = values(tmp_path, "run")
    train_until_bad_record(config, 1, "scale.workers=2", "scale.strategy=fsdp")
    assert (tmp_path / "run/checkpoints/step-00000001/tensors-1-0.safetensors").exists()
    train_until_bad_record(config, 2, "scale.workers=3", "scale.strategy=fsdp")
    train_until_bad_record(config, 3, "scale.workers=2")
    one, other = (file.stat().st_size for file in tmp_path.glob("run/checkpoints/step-00000003/tensors-?-0.*"))
    assert one == pytest.approx(other, rel=0.3)
    train_until_bad_record(config, 4, "scale.workers=3")
    raymill.train(config, [LOCAL])
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken")


def test_three_workers_with_uneven_shares_and_a_slow_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local = raymill.train(values(tmp_path, "local", LOCAL))
    keys = "data.slow=[20]", "output=run", "data.path=points.json", "train.micro_batch_size=1", "train.profile=true"
    summary = raymill.train(values(tmp_path, "", "scale.workers=3", *keys))
    assert summary["val_examples"] == local["val_examples"] == 11
    assert_same_curve(tmp_path / "run", tmp_path / "local")
    # Three steps of three passes are traced. Their gradients fill one bucket, sent from inside the last backward pass.
    events = [
        event for event in json.loads((tmp_path / "run/profile.json").read_text())["traceEvents"] if "dur" in event
    ]
    passes, hooks, sums = (
        [event for event in events if event["name"].endswith(name)]
        for name in ("DistributedDataParallel.forward", "function: torch::autograd::AccumulateGrad", "c10d::allreduce_")
    )
    sent = [one for one in sums if any(0 <= one["ts"] - hook["ts"] <= hook["dur"] for hook in hooks)]
    assert (len(passes), len(sent)) == (9, 3 * 2)  # and with it, the list of the weights that were used


def test_a_killed_worker_is_replaced_and_the_weights_are_the_same(tmp_path, capsys):
    overrides = "scale.workers=2", "model.dropout=0.2", "model.pause=0.15", "train.checkpoint_every=2"
    raymill.train(values(tmp_path, "unbroken", *overrides))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(raymill.train, values(tmp_path, "run", *overrides))
        wait_for(lambda: logged_steps(tmp_path / "run") > 4 or run.done())
        ours = psutil.Process().children(recursive=True)
        os.kill(max(process.pid for process in ours if "RayTrainWorker" in str(process.cmdline())), signal.SIGKILL)
        run.result()
    assert "a worker was lost; starting the workers again" in capsys.readouterr().err
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_bug_is_reported_and_not_retried(tmp_path, capsys):
    with pytest.raises(raymill.RaymillError, match=r"(?s)regression\.py.*a bug in the recipe"):
        raymill.train(values(tmp_path, "run", "model.fault=bug"))
    assert "starting the workers again" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "override, message", [("scale.workers=8", "scale.workers is 8"), ("scale.device=cuda", "has a GPU")]
)
def test_what_cannot_be_placed_is_refused_at_once(override, message, tmp_path):
    if ray.cluster_resources().get("GPU") or ray.cluster_resources()["CPU"] >= 8:
        pytest.skip("this machine has room for it")
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(values(tmp_path, "run", override))
    assert not (tmp_path / "run").exists()


def test_read_zips(tmp_path):
    for name in ("a", "b"):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(f"{name}/1.txt", name * 100)
    found = sorted((row["path"], row["name"], row["bytes"]) for row in raymill.read_zips(tmp_path).take_all())
    assert found == [(f"{tmp_path}/{name}.zip", f"{name}/1.txt", name.encode() * 100) for name in ("a", "b")]
