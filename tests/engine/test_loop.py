import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import regression
import safetensors.torch
import tiny
import torch
import transformers
from regression import values
from support import assert_same_curve, assert_same_weights, command, rows, write_config

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.callbacks.mfu import flops_per_token
from raymill.config import Train
from raymill.data.plan import Plan
from raymill.engine.distributed import World
from raymill.engine.eval_step import seed_torch
from raymill.engine.optimizer import lr_factor
from raymill.engine.train_step import TrainStep
from raymill.errors import Diverged


@pytest.mark.parametrize("micro", [1, 3, 8])
def test_the_loop_equals_a_plain_torch_script(micro, tmp_path):
    config = values(
        tmp_path, "run", f"train.micro_batch_size={micro}", "train.weight_decay=0.1", "train.warmup_from=0.1"
    )
    summary = raymill.train(config)
    runs = json.loads((tmp_path / "points.json").read_text())
    seed_torch(0, 0)
    model, plan = (
        regression.Network(load_recipe(config).config.model),
        Plan(np.array([len(r) for r in runs[11:]]), 8, 0),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    schedulers = torch.optim.lr_scheduler
    phases = [schedulers.LinearLR(optimizer, 0.1, total_iters=2), schedulers.CosineAnnealingLR(optimizer, 13)]
    scheduler = schedulers.SequentialLR(optimizer, phases, [2])

    def mean_loss(chosen):
        sums = model({"x": torch.tensor([[x] for run in chosen for x in run])})
        return sums["loss"] / sums["count"]

    for step, row in enumerate(rows(tmp_path / "run")):
        optimizer.zero_grad()
        (loss := mean_loss(runs[11 + number] for (number,) in plan.rows(step))).backward()
        wanted = loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item(), scheduler.get_last_lr()[0]
        assert (row["train_loss"], row["grad_norm"], row["lr"]) == pytest.approx(wanted, rel=1e-4)
        optimizer.step()
        scheduler.step()
    assert summary["val_loss"] == pytest.approx(mean_loss(runs[:11]).item(), rel=1e-4)
    assert (summary["steps"], summary["examples"], summary["val_examples"]) == (15, 99, 11)
    assert summary["tokens"] == 3 * sum(map(len, runs[11:]))


@pytest.mark.parametrize("change", ["train.micro_batch_size=1", "train.gradient_checkpointing=true"])
def test_memory_settings_do_not_change_a_packed_run(change, tmp_path):
    data = tiny.text_corpus(tmp_path / "data.jsonl")
    dropout = ["model.overrides.attention_dropout=0.1"] * ("checkpointing" in change)
    raymill.train(tiny.config(data, tmp_path / "a", *dropout))
    raymill.train(tiny.config(data, tmp_path / "b", *dropout, change))
    assert_same_curve(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_keeps_fp32_weights_and_a_close_curve(precision, tmp_path):
    data = tiny.speech_corpus(tmp_path / "data")
    exact = raymill.train(tiny.config(data, tmp_path / "a"))
    mixed = raymill.train(tiny.config(data, tmp_path / "b", f"train.precision={precision}"))
    assert mixed["val_loss"] != exact["val_loss"] == pytest.approx(mixed["val_loss"], rel=0.02)
    weights = safetensors.torch.load_file(tmp_path / "b/model/model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


def test_a_linear_schedule_is_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (theirs,) = transformers.get_linear_schedule_with_warmup(optimizer, 10, 50).lr_lambdas
    ours = [lr_factor(Train(schedule="linear", warmup=0.2), step, 50) for step in range(50)]
    assert ours[10:] == pytest.approx([theirs(step) for step in range(10, 50)])
    assert 0 < ours[0] < ours[9] < 1


def test_the_arithmetic_behind_mfu(tmp_path):
    job, _ = index(load_recipe(tiny.config(tiny.text_corpus(tmp_path / "a.jsonl"), "unused")), str(tmp_path / "cache"))
    trainer = TrainStep(job.recipe, Path(job.corpus.assets), World(torch.device("cpu")))
    weights = sum(weight.numel() for weight in trainer.model.parameters())
    assert 3 * weights < flops_per_token(job, trainer) < 7 * weights  # 6, less what has no label
    job, _ = index(load_recipe(values(tmp_path, "run")), str(tmp_path / "cache"))
    trainer = TrainStep(job.recipe, tmp_path, World(torch.device("cpu")))
    assert flops_per_token(job, trainer) == 6 * (2 * 15 + 2 * 15 * 15)


def test_the_run_folder(tmp_path):
    summary = raymill.train(values(tmp_path, "run", "train.eval_every=4"))
    header = (tmp_path / "run/metrics.csv").read_text().splitlines()[0]
    assert header.startswith("step,train_loss,val_loss,epoch,lr,grad_norm,examples,tokens,seconds")
    logged = rows(tmp_path / "run")
    assert [row["step"] for row in logged if "val_loss" in row] == [4, 8, 12, 15]
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary
    assert (summary["status"], summary["weights"]) == ("finished", "last")
    assert (logged[-1]["seconds"], logged[-1]["val_loss"]) == pytest.approx(
        (summary["train_seconds"], summary["val_loss"])
    )
    raymill.train(tmp_path / "run/config.yaml", [f"output={tmp_path / 'again'}"])
    assert_same_weights(tmp_path / "again", tmp_path / "run")


def test_early_stopping_delivers_the_best_weights(tmp_path):
    overrides = "train.lr=0.3", "train.epochs=30", "train.schedule=constant", "train.patience=2", "train.eval_every=2"
    summary = raymill.train(values(tmp_path, "run", *overrides, "train.keep_checkpoints=1"))
    best = min((row for row in rows(tmp_path / "run") if "val_loss" in row), key=lambda row: row["val_loss"])
    assert (summary["status"], summary["weights"], summary["steps"]) == ("stopped_early", "best", best["step"] + 4)
    assert summary["val_loss"] == pytest.approx(best["val_loss"]) == raymill.evaluate(tmp_path / "run")["val_loss"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_that_is_not_finite_changes_nothing(optimizer, tmp_path):
    config = values(
        tmp_path, "run", f"train.optimizer={optimizer}", "train.checkpoint_every=1", "train.keep_checkpoints=99"
    )
    runs = json.loads((tmp_path / "points.json").read_text())
    (tmp_path / "points.json").write_text(json.dumps([*runs[:-1], [math.inf]]))
    summary = raymill.train(config)
    assert summary["skipped_steps"] == 3 and math.isfinite(summary["val_loss"])
    step = max(int(row["step"]) for row in rows(tmp_path / "run") if math.isnan(row["train_loss"]))
    before, after = (tmp_path / f"run/checkpoints/step-{at:08d}/tensors-0-0.safetensors" for at in (step - 1, step))
    assert before.read_bytes() == after.read_bytes()


def test_ten_such_steps_in_a_row_end_the_run(tmp_path):
    (tmp_path / "points.json").write_text(json.dumps([[math.nan]] * 200))
    with pytest.raises(Diverged, match="10 steps in a row"):
        raymill.train(values(tmp_path, "run"))
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "diverged"


def test_out_of_memory_names_a_setting(tmp_path):
    with pytest.raises(raymill.RaymillError, match=r"out of memory: .*train\.optimizer=adamw8bit"):
        raymill.train(values(tmp_path, "run", "model.fault=memory"))


def test_the_local_engine_does_not_import_ray(tmp_path):
    config = write_config(
        tmp_path / "config.yaml", tiny.config(tiny.speech_corpus(tmp_path / "data"), tmp_path / "run")
    )
    script = f"import sys, raymill; raymill.train({str(config)!r}); assert 'ray' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "step 10/10  loss" in result.stderr and "\x1b" not in result.stderr


def test_bad_input_exits_2_with_one_line(tmp_path):
    result = command("train", write_config(tmp_path / "config.yaml", values(tmp_path, "run")), "train.rl=1")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "train.rl: unknown key" in result.stderr


def test_help_imports_nothing_heavy():
    script = "import sys, raymill.cli; assert not {'torch', 'ray', 'numpy', 'pydantic', 'pyarrow'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
