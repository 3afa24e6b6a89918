"""raymill in a Tuner of the user's own."""

import json
from pathlib import Path

import pytest
import ray
import regression
from ray import tune
from support import assert_same_curve, assert_same_weights, rows, wait_for

import raymill

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


def fit(trainable, space, folder, **settings):
    results = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", **settings),
        run_config=tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
    ).fit()
    assert not results.errors
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], seconds=60)
    return results


def test_asha_stops_bad_trials_that_fill_the_cluster(tmp_path):
    config = regression.values(tmp_path, "trials", "train.epochs=8", "model.pause=0.02")
    rates = [2e-2, 1e-2, 3e-2, 1e-7, 1e-8, 1e-9]
    asha = tune.schedulers.ASHAScheduler(reduction_factor=2)
    space = {"train.lr": tune.grid_search(rates)}
    results = fit(raymill.trainable(config), space, tmp_path, scheduler=asha, reuse_actors=True)
    steps = {result.config["train.lr"]: result.metrics["step"] for result in results}
    assert max(steps[rate] for rate in rates[3:]) <= 20 and max(steps.values()) == 40
    for result in results:
        assert raymill.evaluate(result.checkpoint.path)["val_loss"] == pytest.approx(result.metrics["val_loss"])
    best = results.get_best_result()
    raymill.train(config, [f"train.lr={best.config['train.lr']}", f"output={tmp_path / 'alone'}", "scale.engine=local"])
    assert_same_weights(best.metrics["output"], tmp_path / "alone")


def test_trials_of_tunes_pbt_pause_inherit_and_replay(tmp_path):
    pbt = tune.schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, hyperparam_mutations={"train.lr": [1e-2, 2e-2]}, synch=True
    )
    trainable = raymill.trainable(regression.values(tmp_path, "trials", "model.dropout=0.1"))
    space = {"train.lr": tune.grid_search([3e-2, 1e-9])}
    copy = fit(trainable, space, tmp_path, scheduler=pbt, reuse_actors=True)[1]
    run = Path(copy.metrics["output"])
    assert rows(run)[2]["lr"] == 3e-2 and "- step: 5\n" in (run / "config.yaml").read_text()
    raymill.train(run / "config.yaml", [f"output={tmp_path / 'replay'}", "scale.engine=local"])
    assert_same_weights(run, tmp_path / "replay")


def test_a_trial_of_two_workers_is_stopped_and_gives_them_back(tmp_path):
    trainable = raymill.trainable(regression.values(tmp_path, "trials", "scale.workers=2", "recipe=by_source:BySource"))
    (result,) = fit(trainable, {"train": {"lr": 2e-2}}, tmp_path, scheduler=tune.schedulers.ASHAScheduler(max_t=2))
    assert result.metrics["step"] == 10 and result.metrics["lr"] > 0
    assert result.metrics["val_loss/examples"] == pytest.approx(3 * result.metrics["val_loss"])
    assert raymill.evaluate(result.checkpoint.path)["val_loss"] == pytest.approx(result.metrics["val_loss"], rel=1e-5)
    assert json.loads(Path(result.metrics["output"], "summary.json").read_text())["status"] == "interrupted"


def test_train_works_in_trials_that_hold_every_cpu(tmp_path):
    config = regression.values(tmp_path, "")

    def trial(point):
        keys = [f"scale.workers={point['workers']}", f"output={tmp_path / str(point['workers'])}"]
        tune.report({"val_loss": raymill.train(config, keys)["val_loss"]})

    greedy = tune.with_resources(trial, {"CPU": ray.cluster_resources()["CPU"]})
    fit(greedy, {"workers": tune.grid_search([1, 2])}, tmp_path, reuse_actors=True)
    assert_same_curve(tmp_path / "2", tmp_path / "1")
