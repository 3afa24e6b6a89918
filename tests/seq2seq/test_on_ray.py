"""Two Ray workers against one process, and `read_tfrecords`."""

import gzip

import numpy as np
import pytest
from seq2seq.made import write
from support import assert_same_curve

import raymill
from raymill.formats import tfexample
from raymill.sources.frames.recordings import SCORES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_workers_give_the_local_curve_and_f1(ray_session, transcriber, tmp_path, strategy):
    keys = [f"model.init_from={transcriber[0]}", "train.max_steps=6", "train.eval_every=3", "train.optimizer=adamw"]
    keys += ["train.lr=1e-3", "train.batch_size=7", "data.max_val_examples=75", "generate.beams=32"]
    config = transcriber[0] / "config.yaml"
    local = raymill.train(config, [*keys, f"output={tmp_path / 'local'}"])
    scale = ["scale.engine=ray", "scale.workers=2", f"scale.strategy={strategy}"]
    spread = raymill.train(config, [*keys, f"output={tmp_path / 'ray'}", *scale])
    assert_same_curve(tmp_path / "ray", tmp_path / "local")
    assert spread["val_note_f1"] == local["val_note_f1"] > 0.5
    assert spread["val_decoded_examples"] == 75


def test_two_workers_give_the_local_scores_of_whole_recordings(ray_session, transcriber, tmp_path):
    keys = [f"model.init_from={transcriber[0]}", "train.max_steps=1", "train.lr=1e-9", f"output={tmp_path / 'ray'}"]
    spread = raymill.train(transcriber[0] / "config.yaml", [*keys, "scale.engine=ray", "scale.workers=2"])
    local = raymill.evaluate(tmp_path / "ray")
    assert spread["val_recordings"] == 2
    assert [spread[f"val_{name}"] for name in SCORES] == pytest.approx([local[f"val_{name}"] for name in SCORES])


def test_read_tfrecords_splits_a_large_file_and_loses_nothing(ray_session, tmp_path, monkeypatch):
    from raymill.cluster import datasets

    monkeypatch.setattr(datasets, "TASK_BYTES", 2000)
    contents = [tfexample.encode({"id": np.array([number]), "text": f"row {number}"}) for number in range(210)]
    large, packed = write(tmp_path / "a.tfrecord", contents[:200]), write(tmp_path / "b.tfrecord.gz", contents[200:])
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    found = raymill.read_tfrecords(tmp_path).materialize()
    assert found.num_blocks() > 5
    wanted = [{"id": [number], "text": [f"row {number}".encode()]} for number in range(210)]
    assert sorted(found.take_all(), key=lambda row: row["id"]) == wanted
    raw = raymill.read_tfrecords([large], raw=True).take_all()
    assert {row["record"]: row["bytes"] for row in raw} == dict(enumerate(contents[:200], 1))
    large.write_bytes(large.read_bytes()[:-1])
    with pytest.raises(raymill.InputError, match="record 200: truncated"):
        raymill.read_tfrecords(large)
