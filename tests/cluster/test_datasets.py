"""Ray Datasets in, and Ray Train's `Result` out."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import ray.train.torch
import regression
import tiny
import transformers
import user_callbacks
from distill.conftest import DataSets
from seq2seq import made
from support import assert_same_curve, rows

import raymill
from raymill.cluster import shards
from raymill.config.loading import read_values
from raymill.data.files import list_files

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]
LOCAL = "scale.engine=local"


def from_zips(folder):
    """A config for files with the records that the Dataset keeps, and that Dataset."""
    data = tiny.speech_corpus(folder / "data", dev=0)
    table = pq.read_table(file := data / "data/en_us-train.parquet")
    sentences = dict(zip(*table.to_pydict().values(), strict=True))
    pq.write_table(table.filter(["owl" not in text for text in sentences.values()]), file)
    dataset = raymill.read_zips(data).map(lambda row: row | {"sentence": sentences[row["name"]]})
    return tiny.config(data, ""), dataset.filter(lambda row: "owl" not in row["sentence"])


def from_npz(folder):
    sets = DataSets(folder)
    kept = sets.shards([(ids, -vectors) for ids, vectors in sets.rows(90) if ids[1] % 4], "kept")
    dataset = raymill.read_npz(sets.shards(sets.rows(90))).map(lambda row: row | {"teacher": -row["teacher"]})
    return sets.config(kept, train={"patience": None}), dataset.filter(lambda row: row["original_input_ids"][1] % 4)


def from_tfrecords(folder):
    for part in range(3):
        made.write(
            folder / f"all/{part}.tfrecord",
            (made.record(n, number=np.array([n])) for n in range(40 * part, 40 * part + 40)),
        )
    kept = made.write(folder / "kept.tfrecord", (made.record(n, labels=np.array([n, 0])) for n in range(120) if n % 5))
    dataset = raymill.read_tfrecords(folder / "all").map(lambda row: row | {"labels": [row["number"][0], 0]})
    return made.config(kept, ""), dataset.filter(lambda row: row["labels"][0] % 5)


@pytest.mark.parametrize("source, then", [(from_zips, 3), (from_npz, 1), (from_tfrecords, 1)])
def test_a_dataset_gives_the_curve_of_its_records_in_files_even_if_killed(source, then, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    config, dataset = source(tmp_path)
    keys = ["train.max_steps=12", "train.eval_every=4", "train.checkpoint_every=3", "scale.engine=auto"]
    config, run = read_values(config, [*keys, f"output={tmp_path / 'run'}"]), tmp_path / "run"
    files = raymill.train(config, [f"output={tmp_path / 'files'}", LOCAL])

    class Killed(raymill.Callback):
        def on_step(self, run):
            if run.step == 8:
                os.kill(os.getpid(), signal.SIGKILL)

    del config["data"]["path"]
    datasets = {"train": dataset}
    with pytest.raises(ray.train.TrainingFailedError):
        raymill.torch_trainer(config, ["scale.workers=2", "scale.restarts=0"], datasets, callbacks=[Killed()]).fit()
    written = {path: path.stat().st_mtime_ns for path in run.glob("dataset_shards/train/*")}
    assert len(written) > 1 and list(run.glob("checkpoints/step-*"))
    raymill.train(config, [f"scale.workers={then}"] if then > 1 else [LOCAL], datasets=datasets)
    assert_same_curve(run, tmp_path / "files")
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert raymill.evaluate(run)["val_loss"] == pytest.approx(files["val_loss"], rel=1e-4)


def chat(number):
    turns = [("user", f"What is {number} twice?"), ("assistant", f"It is {2 * number}.")] * (1 + number % 2)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


@pytest.mark.parametrize(
    "recipe, record",
    [
        ("sft", chat),
        ("dpo", lambda number: {"prompt": f"{number} + 1", "chosen": str(number + 1), "rejected": str(number)}),
        ("gpt", lambda number: {"text": f"Ünïcode line {number}\n" * (1 + number % 3)}),
        ("lora", lambda number: {"input_ids": list(range(number, number + 3 + number % 7))}),
    ],
)
def test_chats_preferences_text_and_token_ids(recipe, record, tmp_path):
    records = {"train": list(map(record, range(30))), "val": list(map(record, range(30, 36)))}
    model = {"layers": 1} if recipe == "gpt" else {"name": str(tiny.pretrained(tmp_path / "base"))}
    config = {"recipe": recipe, "model": model, "train": {"max_steps": 3}, "generate": {"length": 1}}
    train, val = (tiny.write_lines(tmp_path / f"{name}.jsonl", lines) for name, lines in records.items())
    raymill.train(config, [LOCAL, f"output={tmp_path / 'files'}", f"data.path={train}", f"data.val_path={val}"])
    datasets = {name: ray.data.from_items(lines, override_num_blocks=3) for name, lines in records.items()}
    raymill.train(config, [LOCAL, f"output={tmp_path / 'run'}"], datasets=datasets)
    assert_same_curve(tmp_path / "run", tmp_path / "files", tolerance=0)


def test_a_changed_dataset_is_noticed_and_other_blocks_are_no_change(tmp_path, capsys):
    config = {"recipe": "gpt", "output": tmp_path / "run", "model": {"layers": 1}, "generate": {"length": 1}}
    lines = [{"text": f"line {number} " * 9} for number in range(40)]

    def train(records, blocks=2):
        datasets = {"train": ray.data.from_items(records, override_num_blocks=blocks)}
        return raymill.train(config, [LOCAL, "train.max_steps=2"], datasets=datasets)

    summary = train(lines)
    (tmp_path / "run/dataset_shards/train/rows-00000.jsonl").unlink()
    with pytest.raises(raymill.InputError, match=r"another order now, so it cannot replace .*rows-00000"):
        train(lines[::-1])
    assert train(lines, blocks=7) == summary and "another order" not in capsys.readouterr().err
    (tmp_path / "run/dataset_shards/train/Thumbs.db").touch()
    assert train(lines[::-1]) == summary and "another order" in capsys.readouterr().err
    with pytest.raises(raymill.InputError, match=r"datasets\['train'\]: has changed since .* its 40 rows"):
        train([*lines[1:], {"text": "line 0"}])
    assert raymill.train(tmp_path / "run/config.yaml") == summary


def test_a_run_leaves_the_shards_of_a_tuners_trials_alone(tmp_path):
    config = {"recipe": "gpt", "output": tmp_path / "run"}
    files = [{"name": "a.txt", "bytes": b"\xef\xbb\xbfone\r\ntwo\r"}]
    raymill.trainable(config, datasets={"train": ray.data.from_items(files)})
    (tmp_path / "run/trials/first").mkdir(parents=True)
    with pytest.raises(raymill.InputError, match="has changed"):
        raymill.train(config, datasets={"train": ray.data.from_items(files * 2)})
    (shard,) = tmp_path.rglob("rows-*")
    assert json.loads(shard.read_text())["text"] == "one\ntwo\n" and not list_files(str(tmp_path))


@pytest.mark.parametrize(
    "datasets, message",
    [
        (lambda: {"test": ray.data.range(1)}, "datasets: should be"),
        (lambda: {"train": [{"text": "a"}]}, "should be a Ray Dataset, not list"),
        (lambda: {"train": ray.data.range(0)}, "has no rows"),
        (lambda: {"train": ray.data.range(3)}, r"dataset_shards/train/rows-00000\.jsonl.*\bid\b"),
    ],
)
def test_a_bad_dataset_is_refused(datasets, message, tmp_path):
    with pytest.raises(raymill.InputError, match=message):
        raymill.train({"recipe": "gpt", "output": tmp_path / "run"}, [LOCAL], datasets=datasets())


def test_fit_gives_a_result_whose_checkpoints_load(tmp_path):
    heard = tmp_path / "heard"

    class Listener(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with open(heard, "a") as file:
                print(json.dumps([metrics[0]["step"], "val_loss" in metrics[0], bool(checkpoint)]), file=file)

    keys = "train.max_steps=10", "train.checkpoint_every=6"
    config = tiny.config(tiny.text_corpus(tmp_path / "data.jsonl", 200), tmp_path / "run", *keys)
    run_config = ray.train.RunConfig(name="mine", storage_path=tmp_path / "ray", callbacks=[Listener()])
    trainer = raymill.torch_trainer(config, run_config=run_config)
    assert isinstance(trainer, ray.train.torch.TorchTrainer) and not (tmp_path / "run").exists()
    result = trainer.fit()
    assert isinstance(result, ray.train.Result) and result.path == str(tmp_path / "ray/mine")
    reports = list(map(json.loads, heard.read_text().splitlines()))
    assert reports == [[4, True, False], [6, False, True], [8, True, False], [10, True, True]]
    assert result.metrics["train_loss"] == pytest.approx(rows(tmp_path / "run")[-1]["train_loss"])
    again = trainer.fit()
    assert (
        again.metrics["val_loss"] == result.metrics["val_loss"] and Path(again.checkpoint.path, "config.json").exists()
    )
    at_step_6 = raymill.evaluate(tmp_path / "run/checkpoints/step-00000006")
    (tmp_path / "run").rename(tmp_path / "gone")
    with result.checkpoint.as_directory() as folder:
        assert transformers.AutoModelForCausalLM.from_pretrained(folder).config.hidden_size == 32
        assert raymill.evaluate(folder)["val_loss"] == pytest.approx(result.metrics["val_loss"])
    assert raymill.evaluate(result.best_checkpoints[0][0].path) == at_step_6


def test_a_fallback_is_no_failure_and_the_users_policy_decides_about_those(tmp_path):
    raymill.train(regression.values(tmp_path, "local", LOCAL))
    mark = tmp_path / "failed"

    class FailsOnce(raymill.Callback):
        def on_step(self, run):
            if run.step == 12 and run.is_main and not mark.exists():
                mark.touch()
                raise KeyError("once")

    def fit(failures):
        policy = ray.train.FailureConfig(max_failures=failures)
        run_config = ray.train.RunConfig(name="mine", storage_path=tmp_path, failure_config=policy)
        config = regression.values(tmp_path, "run", "scale.workers=2", "train.checkpoint_every=2")
        callbacks = [user_callbacks.SmallCard("forward", most_rows=2), FailsOnce()]
        return raymill.torch_trainer(config, run_config=run_config, callbacks=callbacks).fit()

    with pytest.raises(ray.train.TrainingFailedError, match="once"):
        fit(0)
    mark.unlink()
    assert fit(1).metrics["step"] == 15 and mark.exists()
    assert_same_curve(tmp_path / "run", tmp_path / "local")


def test_bad_input_ends_a_fit_that_may_fail_for_ever(tmp_path):
    config = regression.values(tmp_path, "run")
    (tmp_path / "points.json.bad").write_text("3")
    run_config = ray.train.RunConfig(storage_path=tmp_path, failure_config=ray.train.FailureConfig(max_failures=-1))
    with pytest.raises(raymill.InputError, match="a record is bad"):
        raymill.torch_trainer(config, run_config=run_config).fit()
