import json
from pathlib import Path

import numpy as np
import pytest
import regression
import tiny
import torch
from regression import values
from support import assert_same_curve, assert_same_weights, rows
from user_callbacks import Count

import raymill
from raymill.api.loading import load_recipe
from raymill.data.plan import Plan
from raymill.engine.eval_step import seed_torch

CONSTANT = "train.schedule=constant", "train.warmup=0"


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_callback_in_the_config_stops_the_run_and_the_model_is_written(workers, tmp_path):
    config = values(tmp_path, "run", "train.callbacks=user_callbacks:StopAtFive", f"scale.workers={workers}")
    summary = raymill.train(config, ["train.batch_size=4"])
    assert (summary["status"], summary["steps"], len(rows(tmp_path / "run"))) == ("stopped_early", 5, 5)
    assert raymill.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-5)
    assert raymill.train(config, ["train.batch_size=4"]) == summary


def test_a_callback_logs_hears_and_keeps_its_state_over_a_resume(tmp_path):
    config = values(tmp_path, "run", *CONSTANT)
    raymill.train(config, ["train.max_steps=7"], callbacks=[Count()])
    raymill.train(config, callbacks=[second := Count()])
    assert [row["calls"] for row in rows(tmp_path / "run")] == [*range(1, 16)]
    assert second.hooks == [("start", 7), ("evaluate", 10, 11), ("end", 15)] and second.heard == [*range(8, 16)]


@pytest.mark.parametrize(
    "name, arguments", [("RMSprop", {"momentum": 0.5}), ("SGD", {"momentum": 0.9}), ("NAdam", {}), ("Adafactor", {})]
)
def test_any_optimizer_equals_a_plain_script_and_resumes_to_the_bit(name, arguments, tmp_path):
    keys = *CONSTANT, f"train.optimizer=torch.optim:{name}", f"train.optimizer_args={json.dumps(arguments)}"
    raymill.train(config := values(tmp_path, "unbroken", *keys))
    for more in (["train.max_steps=5"], []):
        raymill.train(values(tmp_path, "run", *keys, *more))
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    runs = json.loads(Path(config["data"]["path"]).read_text())[11:]
    seed_torch(0, 0)
    model, plan = regression.Network(load_recipe(config).config.model), Plan(np.array([len(r) for r in runs]), 8, 0)
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=1e-2, weight_decay=0.01, **arguments)
    for step, row in enumerate(rows(tmp_path / "run")):
        sums = model({"x": torch.tensor([[x] for (number,) in plan.rows(step) for x in runs[number]])})
        (loss := sums["loss"] / sums["count"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert row["train_loss"] == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize(
    "keys, message",
    [
        (["train.optimizer=adam"], "should be adamw, adamw8bit, muon or a class"),
        (["train.optimizer=torch.optim:Nope"], "train.optimizer: torch.optim has no subclass"),
        (["train.optimizer=torch.optim:LBFGS"], "train.optimizer: .*closure"),
        (["train.optimizer=torch.optim:SGD", "train.optimizer_args.momentun=1"], "train.optimizer: .*momentun"),
        (["train.optimizer=torch.optim:Adafactor", "scale.strategy=fsdp"], "fsdp cannot split"),
        (["train.callbacks=json:JSONDecoder"], "train.callbacks: json has no subclass of Callback"),
        (["train.best_metric=val_bleu"], "train.best_metric: choose from val_loss"),
    ],
)
def test_what_cannot_work_is_refused(keys, message, tmp_path):
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(values(tmp_path, "run", *keys))


@pytest.mark.parametrize("metric, best", [("val_accuracy", max), ("val_cer", min)])
def test_early_stopping_goes_by_the_best_metric(metric, best, tmp_path):
    keys = f"train.best_metric={metric}", "train.patience=2", "train.epochs=30", "train.lr=0.03", "train.eval_every=2"
    summary = raymill.train(tiny.config(tiny.speech_corpus(tmp_path / "data"), tmp_path / "run", *keys))
    row = best((row for row in rows(tmp_path / "run") if metric in row), key=lambda row: row[metric])
    assert (summary["weights_step"], summary["steps"]) == (row["step"], row["step"] + 4)
    assert summary[metric] == pytest.approx(row[metric])


def test_a_careless_callback_costs_neither_dropout_nor_steps(tmp_path):
    class Careless(raymill.Callback):
        def on_step(self, run):
            run.model.eval()
            run.log({"flag": True, "tensor": torch.ones(1)})

        def on_end(self, run):
            raise ConnectionError

    raymill.train(values(tmp_path, "unbroken", "model.dropout=0.3"))
    config = values(tmp_path, "run", "model.dropout=0.3", "train.checkpoint_every=100")
    with pytest.raises(ConnectionError):
        raymill.train(config, callbacks=[Careless()])
    raymill.train(config, callbacks=[count := Count()])
    assert count.calls == 0 and rows(tmp_path / "run")[0]["flag"] == 1
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_callback_starts_before_it_hears_of_an_evaluation(tmp_path):
    raymill.train(config := values(tmp_path, "run", *CONSTANT), ["train.epochs=1"])
    raymill.train(config, ["train.epochs=2"], callbacks=[count := Count()])
    assert count.hooks == [("start", 5), ("evaluate", 5, 11), ("end", 10)]
