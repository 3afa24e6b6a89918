"""Sweeps on a real Ray."""

import csv
import json
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import by_source
import psutil
import pytest
import ray
import regression
from support import RAYMILL, assert_same_curve, assert_same_weights, command, logged_steps, rows, wait_for, write_config

import raymill
from raymill.errors import Interrupted

pytestmark = pytest.mark.slow

RATES = [1e-2, 3e-2, 1e-6, 1e-7, 2e-2, 1e-8, 1e-9, 1e-10]


def values(folder, *overrides, **sweep):
    config = regression.values(folder, "sweep", "train.epochs=4", "model.dropout=0.1", *overrides)
    return config | {"sweep": {"search": "grid", "space": {"train.lr": RATES}} | sweep}


def table(folder):
    with open(folder / "sweep/trials.csv", newline="") as file:
        return list(csv.DictReader(file))


def kill_at(entry, config, folder):
    write_config(folder / "c.yaml", config | {"output": "sweep", "data": {"path": "points.json"}})
    process = subprocess.Popen([RAYMILL, "sweep", "c.yaml"], cwd=folder, stderr=subprocess.DEVNULL)
    try:
        wait_for((folder / entry).exists, process)
    finally:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        process.wait()


def test_a_killed_sweep_resumes_without_repeating_a_trial(tmp_path):
    config = values(tmp_path, "model.pause=0.05", "train.checkpoint_every=2", rungs=[], trials=5, concurrency=2)
    kill_at("sweep/trials/0003/checkpoints/step-00000004", config, tmp_path)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("sweep/trials/*/model/*")}
    result = command("sweep", "c.yaml", cwd=tmp_path)
    assert result.stdout.startswith("finished: 5 finished\nbest: trial "), result.stderr
    # Ray ends an idle trial's process with a signal, and prints a traceback if that arrives inside a finalizer.
    said = re.sub(r".*Exception ignored(.*\n)+?.*sigterm_handler(.*\n)+?.*SystemExit.*\n", "", result.stderr)
    assert all(line.startswith(("files for ", "33 training", "5 trials", "trial ")) for line in said.splitlines()), (
        result.stderr
    )
    assert done and all(path.stat().st_mtime_ns == stamp for path, stamp in done.items())
    raymill.train(tmp_path / "sweep/trials/0003/config.yaml", [f"output={tmp_path / 'alone'}", "model.pause=0"])
    assert_same_weights(tmp_path / "sweep/trials/0003", tmp_path / "alone")


@pytest.mark.usefixtures("ray_session")
class TestOnOneRay:
    def test_eight_trials_with_early_stopping(self, tmp_path):
        summary = raymill.sweep(values(tmp_path, concurrency=2))
        trials, root = table(tmp_path), tmp_path / "sweep"
        assert [float(trial["train.lr"]) for trial in trials] == RATES
        assert {(trial["status"], int(trial["steps"]) <= 10) for trial in trials[5:]} == {("pruned", True)}
        best = min((trial for trial in trials if trial["status"] == "finished"), key=lambda t: float(t["val_loss"]))
        assert (int(summary["best_trial"]), summary["val_loss"]) == (int(best["trial"]), float(best["val_loss"]))
        assert [path.parent.name for path in root.glob("trials/*/checkpoints")] == [summary["best_trial"]]
        assert not list(root.glob("trials/*/cache"))
        processes = {json.loads(path.read_text())["process"] for path in root.glob("trials/*/summary.json")}
        assert len(processes) <= 3
        assert raymill.evaluate(root / "trials/0008")["val_loss"] == pytest.approx(float(trials[7]["val_loss"]))
        assert raymill.evaluate(root)["val_loss"] == pytest.approx(summary["val_loss"])
        assert raymill.train(root / "best.yaml", ["scale.engine=local"])["val_loss"] == summary["val_loss"]
        assert_same_weights(root, root / "best")
        wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], seconds=60)
        assert raymill.sweep(values(tmp_path)) == summary
        with pytest.raises(raymill.InputError, match=r"train\.epochs was 4 and is now 5"):
            raymill.sweep(values(tmp_path, "train.epochs=5"))
        with pytest.raises(raymill.InputError, match=r"another sweep\.space"):
            raymill.sweep(values(tmp_path, space={"train.lr": [1, 2]}))
        shutil.rmtree(root / "trials" / summary["best_trial"] / "model")
        assert raymill.sweep(values(tmp_path)) == summary
        shutil.rmtree(root / "trials/0001")
        with pytest.raises(raymill.InputError, match="0001 was removed"):
            raymill.sweep(values(tmp_path))
        assert len(list(root.glob("trials/*"))) == 7
        assert raymill.evaluate(root)["val_loss"] == pytest.approx(summary["val_loss"])

    def test_each_sources_loss_is_listed_and_can_rank_the_trials(self, tmp_path):
        metric, space = f"val_loss/{by_source.NAMES[0]}", {"train.lr": RATES[:3]}
        summary = raymill.sweep(values(tmp_path, "recipe=by_source:BySource", metric=metric, space=space))
        trials = table(tmp_path)
        assert summary[metric] == min(float(trial[metric]) for trial in trials if trial["status"] == "finished")
        for name, factor in by_source.FACTORS.items():
            assert summary[name] == pytest.approx(factor * summary["val_loss"])
            assert [float(t[name]) for t in trials] == pytest.approx([factor * float(t["val_loss"]) for t in trials])
            assert any(f"rung_{name}" in row or name in row for row in rows(tmp_path / "sweep/trials/0003"))

    def test_a_killed_pbt_sweep_ends_as_an_unbroken_one_and_its_winner_replays(self, tmp_path):
        space = {"train.lr": {"loguniform": [1e-5, 1e-2]}, "train.clip": [0.1, 1, None], "model.width": [8, 9]}
        settings = {"space": space, "search": "random", "trials": 4, "scheduler": "pbt", "rungs": [0.2, 0.4, 0.6, 0.8]}
        config, root = values(tmp_path, "model.pause=0.02", **settings, concurrency=1), tmp_path / "sweep"
        kill_at("sweep/trials/0003/checkpoints/step-00000012", config, tmp_path)
        summary = raymill.sweep(config)
        unbroken = raymill.sweep(config, [f"output={tmp_path / 'unbroken'}", "sweep.concurrency=2"])
        assert summary == unbroken and summary["trials"] == {"finished": 4}
        history, wanted = ((folder / "rungs/generations.json").read_text() for folder in (root, tmp_path / "unbroken"))
        generations = json.loads(history)["generations"]
        assert history == wanted and len(generations) == 4
        for generation in generations:
            ranked = list(map(int, sorted(generation["val_loss"], key=generation["val_loss"].get)))
            assert {copy["trial"] for copy in generation["copies"]} == set(ranked[2:])
            assert {copy["parent"] for copy in generation["copies"]} <= set(ranked[:2])
        assert "- step: " in (root / "best.yaml").read_text()
        assert raymill.train(root / "best.yaml", ["scale.engine=local"])["val_loss"] == summary["val_loss"]
        assert_same_curve(root / "best", root / "trials" / summary["best_trial"], tolerance=0)

    def test_pbt_replaces_trials_that_fail(self, tmp_path):
        space = {"model.fault": ["death", "nan", "", "none"], "train.lr": [1e-2]}
        config = values(tmp_path, "scale.restarts=0", space=space, scheduler="pbt", rungs=[0.6], concurrency=2)
        assert raymill.sweep(config)["trials"] == {"finished": 4}
        assert {trial["model.fault"] for trial in table(tmp_path)} == {"", "none"}

    def test_a_sweep_of_release_0_1_resumes_to_the_table_that_it_would_have_had(self, tmp_path, monkeypatch):
        """Trial 2 was pruned, and trial 3 interrupted. Only the stored rungs can get trial 3 pruned."""
        monkeypatch.chdir(shutil.copytree(Path(regression.__file__).with_name("stored") / "sweep-1", tmp_path / "copy"))
        raymill.sweep("sweep.yaml")
        for ours, theirs in zip(table(Path()), table(Path("unbroken")), strict=True):
            assert (ours["status"], ours["steps"]) == (theirs["status"], theirs["steps"])
            assert float(ours["val_loss"]) == pytest.approx(float(theirs["val_loss"]), rel=1e-5)

    def test_trials_share_a_datasets_shards(self, tmp_path):
        lines = ray.data.from_items([{"text": f"line {number} " * 9} for number in range(40)])
        config = {"recipe": "gpt", "output": tmp_path / "sweep", "model": {"layers": 1}, "train": {"max_steps": 2}}
        config |= {"generate": {"length": 1}, "sweep": {"space": {"train.lr": [1e-2, 1e-3]}, "concurrency": 1}}
        raymill.sweep(config, datasets={"train": lines})
        assert list(tmp_path.rglob("rows-*")) == [tmp_path / "sweep/dataset_shards/train/rows-00000.jsonl"]
        with pytest.raises(raymill.InputError, match="has changed"):
            raymill.sweep(config, datasets={"train": lines.limit(39)})

    def test_a_metric_that_no_trial_gives_ends_the_sweep_and_may_be_corrected(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///relative.db")
        with pytest.raises(raymill.InputError, match="give no val_los, only val_loss"):
            raymill.sweep(values(tmp_path, metric="val_los", mode="min", concurrency=1))
        assert len(table(tmp_path)) == 1
        assert raymill.sweep(values(tmp_path, "log.trackers=mlflow", trials=1))["trials"] == {"finished": 1}
        assert (tmp_path / "relative.db").exists()

    def test_failures_are_recorded_and_the_sweep_goes_on(self, tmp_path):
        space = {"model.fault": ["bug", "memory", "death", "nan", "=1+1"]}
        summary = raymill.sweep(values(tmp_path, "scale.restarts=0", space=space, rungs=[], concurrency=2))
        trials = table(tmp_path)
        assert [trial["status"] for trial in trials] == ["failed", "failed", "failed", "diverged", "finished"]
        causes = "a bug in the recipe", "out of memory", "its process died", "not finite", ""
        assert all(cause in trial["error"] for cause, trial in zip(causes, trials, strict=True))
        assert (summary["best"], trials[4]["model.fault"]) == ({"model.fault": "=1+1"}, "'=1+1")

    def test_two_worker_trials_give_their_resources_back(self, tmp_path):
        config = values(tmp_path, "scale.workers=2", "model.dropout=0", space={"train.lr": [2e-2, 1e-9]}, concurrency=1)
        assert raymill.sweep(config)["trials"] == {"finished": 1, "pruned": 1}
        wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], seconds=60)
        config["output"], config["scale"]["workers"] = str(tmp_path / "one"), 1
        raymill.sweep(config)
        for trial in ("trials/0001", "trials/0002"):
            assert_same_curve(tmp_path / "sweep" / trial, tmp_path / "one" / trial)

    def test_a_time_budget_saves_the_running_trials(self, tmp_path):
        config = values(tmp_path, "model.pause=0.1", "train.epochs=10000", concurrency=1)
        for budget in (12, 40, 150):  # a busy machine may need longer to reach the first step
            with pytest.raises(Interrupted, match="time_budget ran out"):
                raymill.sweep(config, [f"sweep.time_budget={budget}"])
            if logged_steps(tmp_path / "sweep/trials/0001"):
                break
        (trial,) = table(tmp_path)
        step = len(rows(tmp_path / "sweep/trials/0001"))
        assert trial["status"] == "interrupted" and f"stopped at step {step};" in trial["error"]
