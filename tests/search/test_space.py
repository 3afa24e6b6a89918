import math
from types import SimpleNamespace

import numpy as np
import pytest
import regression
from hypothesis import given
from hypothesis import strategies as st

import raymill
from raymill.api.sweep_requests import read_sweep
from raymill.cluster.schedulers import Asha
from raymill.config.sweep import Sweep
from raymill.sweeps.folder import SweepFolder, Trial
from raymill.sweeps.space import Space


def run(space, objective=lambda point: 0.0, mode="min", seed=0, **settings):
    space, trials = Space(Sweep(space=space, **settings), seed, mode), []
    while len(trials) < space.trials:
        point = space.point(trials)
        trials.append(Trial(len(trials) + 1, None, point, "m", {"status": "finished", "m": objective(point)}))
    return [trial.point for trial in trials]


def test_a_grid_takes_every_combination_in_order():
    points = run({"a": [1, None], "b": {"randint": [2, 5]}}, search="grid")
    assert points == [{"a": a, "b": b} for a in (1, None) for b in (2, 3, 4)]


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_no_point_is_tried_twice(search):
    points = run({"a": [[1], {"r": 2}, "x"], "b": {"randint": [0, 3]}}, search=search, trials=99)
    assert len(points) == len(set(map(repr, points))) == 9


def test_random_points_follow_the_seed_and_the_scale():
    space = {"lr": {"loguniform": [1e-6, 1e-2]}, "beta": {"uniform": [0.9999, 0.99999]}}
    points = run(space, trials=200)
    assert points == run(space, trials=200) != run(space, trials=200, seed=1)
    assert 80 < sum(point["lr"] < 1e-4 for point in points) < 120
    assert len({point["beta"] for point in points if 0.9999 <= point["beta"] <= 0.99999}) > 190


@pytest.mark.parametrize("mode, sign", [("min", 1), ("max", -1)])
def test_optuna_closes_in(mode, sign):
    def distance(point):
        return abs(math.log10(point["lr"]) + 3)

    points = run({"lr": {"loguniform": [1e-9, 1]}}, lambda p: sign * distance(p), mode, search="optuna", trials=30)
    assert np.mean([distance(point) for point in points[15:]]) < 1.8  # 2.5 at random
    assert min(map(distance, points)) < 0.2


@given(st.lists(st.integers(0, 50), max_size=12), st.sampled_from([0.25, 0.5]), st.sampled_from(["min", "max"]))
def test_asha_keeps_the_better_share_and_remembers_a_rung_through_a_resume(tmp_path_factory, results, keep, mode):
    folder, pruned = SweepFolder(str(tmp_path_factory.mktemp("sweep")), "m", mode), []
    sweep, losses = Sweep(space={"a": [1]}, metric="m", keep=keep), np.array(results) * (1 if mode == "min" else -1)
    for number, value in enumerate(results):
        asha = Asha(sweep, mode, folder, pruned.append)
        asha.on_trial_result(None, SimpleNamespace(config={"number": number}), {"rung": 0.25, "m": value})
    assert pruned == [n for n in range(1, len(results)) if losses[n] > np.quantile(losses[:n], keep)]


@pytest.mark.parametrize(
    "sweep, message",
    [
        ({"space": {"train.rl": [1]}}, "train.rl: unknown key"),
        ({"space": {"train.lr": {"uniform": [0, 1]}}}, "train.lr: should be greater than 0"),
        ({"space": {"train.epochs": {"uniform": [1, 5]}}}, "train.epochs: should be a valid integer"),
        ({"space": {"train.lr": {"uniform": [2, 1]}}}, "second bound"),
        ({"space": {"train.lr": {"normal": [2, 1]}}}, "normal is none of"),
        ({"space": {"model.overrides": [{}], "model.overrides.a": [1]}}, "model.overrides holds"),
        ({"space": {"data.text_column": ["a", "b"]}}, "different data"),
        ({"space": {"train.lr": {"uniform": [1, 2]}}, "search": "grid"}, "a grid needs"),
        ({"space": {"seed": {"randint": [0, 10**9]}}, "search": "grid"}, "a sweep may have"),
        ({"space": {"seed": [1, 2]}, "scheduler": "pbt"}, "pbt needs one of train.lr"),
        ({"space": {"train.lr": [1, 2]}, "scheduler": "pbt", "rungs": []}, "some rungs"),
        ({"space": {"scale.workers": [1, 2]}}, "cannot be swept"),
        ({"space": {"data.val_fraction": [0.1, 0.2]}}, "different data"),
        ({"space": {"seed": [1]}, "metric": "val_los"}, "choose from val_loss"),
        ({"space": {"data.merges": [10, 20]}}, "val_loss does not compare.*data.merges; use val_bits_per_byte"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(sweep, message, tmp_path):
    with pytest.raises(raymill.InputError, match=message):
        raymill.sweep({"recipe": "gpt", "output": tmp_path / "out", "data": {"path": "none"}, "sweep": sweep})
    assert not (tmp_path / "out").exists()


def test_a_range_can_be_given_or_removed_on_the_command_line(tmp_path):
    config = regression.values(tmp_path, "out") | {"sweep": {"space": {"seed": [1, 2]}}}
    request, space = read_sweep(config, ["sweep.space.train.lr=[1e-3, 1e-2, 1]", "sweep.space.seed=null"])
    assert (list(request.sweep.space), space.trials) == (["train.lr"], 3)
    with pytest.raises(raymill.InputError, match="raymill sweep"):
        raymill.train(config)
