"""Training on the research script's records: what is read, held out, refused and saved."""

import gzip
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from seq2seq.made import BINS, FRAMES, config, record, write
from support import assert_same_curve, assert_survives_sigkill, command, rows, write_config

import raymill
from raymill import InputError
from raymill.api.checking import check
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.formats import tfexample


def job_of(path, folder, **sections):
    return index(load_recipe(config(path, folder / "run", **sections)), str(folder / "cache"))[0]


def numbered(numbers, **features):
    """Records whose first label tells them apart."""
    return [record(number, labels=np.array([number + 1, 0]), **features) for number in numbers]


def numbers_in(examples):
    return [segment.labels[0] - 1 for segment in examples.read(np.arange(len(examples)), 0)]


def test_the_demo_model_learns_and_eval_repeats_its_figures(transcriber):
    summary = json.loads((transcriber[0] / "summary.json").read_text())
    assert min(summary["val_note_f1"], summary["val_precision"], summary["val_recall"]) > 0.85
    again = raymill.evaluate(transcriber[0])
    assert again == pytest.approx({name: summary[name] for name in again})
    assert raymill.evaluate(transcriber[0], data=transcriber[1] / "tune-00.tfrecord")["val_examples"] == 188


def test_whole_recordings_are_held_out(tmp_path):
    records = [numbered([number], recording=f"take {number % 10}")[0] for number in range(100)]
    corpus = job_of(write(tmp_path / "all.tfrecord", records), tmp_path, data={"val_fraction": 0.2}).corpus
    train, val = ({number % 10 for number in numbers_in(side)} for side in (corpus.train, corpus.val))
    assert (len(train), len(val), len(corpus.val)) == (8, 2, 20)
    assert not train & val


def test_joined_shards_are_still_split_by_recording(transcriber, tmp_path):
    shards = sorted(transcriber[1].glob("*.tfrecord"))[:4]
    (tmp_path / "joined.tfrecord").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    corpus = job_of(tmp_path / "joined.tfrecord", tmp_path, data={"frames": None}).corpus
    assert (len(corpus.train), len(corpus.val)) == (3 * 188, 188)


def test_without_recordings_the_tail_is_held_out_and_records_are_counted(tmp_path):
    corpus = job_of(write(tmp_path / "any name", numbered(range(100))), tmp_path).corpus
    assert (numbers_in(corpus.train), numbers_in(corpus.val)) == ([*range(95)], [*range(95, 100)])


@pytest.mark.parametrize("named", [False, True])
def test_a_folders_own_splits_are_kept_apart(tmp_path, named):
    write(tmp_path / "data/train.tfrecord-00000-of-00001", numbered(range(10)))
    write(tmp_path / "data/test.TFRECORDS", numbered(range(10, 13)))
    val = write(tmp_path / "data/Validation.tfrec", numbered(range(20, 24)))
    (tmp_path / "data/train.tfrecord.index").write_text("0 16\n")
    corpus = job_of(tmp_path / "data", tmp_path, data={"val_path": str(val) if named else None}).corpus
    assert (numbers_in(corpus.train), numbers_in(corpus.val)) == ([*range(10)], [*range(20, 24)])


def test_one_file_is_shuffled_as_a_whole(tmp_path):
    job = job_of(write(tmp_path / "a.tfrecord", [record(0)] * 5000), tmp_path, train={"batch_size": 64})
    first = np.concatenate(job.plan.rows(0))
    assert np.ptp(first) > 4000


def test_power_is_logged_and_scaled_by_the_training_set_alone(tmp_path):
    records = [record(seed) for seed in range(19)] + [
        record(0, inputs_embeds=np.full(FRAMES * BINS, 1e30, "<f4").tobytes())
    ]
    raymill.train(config(write(tmp_path / "a.tfrecord", records), tmp_path / "run"))
    power = np.concatenate([np.frombuffer(tfexample.decode(item)["inputs_embeds"][0], "<f4") for item in records[:19]])
    logs, stored = (
        np.log(power.reshape(-1, BINS) + 1e-6),
        json.loads((tmp_path / "run/model/features.json").read_text()),
    )
    np.testing.assert_allclose([stored["mean"], stored["std"]], [logs.mean(0), logs.std(0)], rtol=1e-4)
    assert (stored["features"], stored["frames"], stored["bins"]) == ("log_mel", FRAMES, BINS)


def test_the_end_frame_projection_and_positions_are_trained_and_saved(tmp_path):
    data = write(tmp_path / "a.tfrecord", map(record, range(20)))
    raymill.train(config(data, tmp_path / "first"))
    other = write(tmp_path / "b.tfrecord", map(record, range(20, 40)))
    raymill.train(config(other, tmp_path / "second", model={"init_from": str(tmp_path / "first")}))
    first, second = (
        safetensors.torch.load_file(tmp_path / run / "model/frontend.safetensors") for run in ("first", "second")
    )
    for name in ("end_frame", "projection.weight", "positions"):
        assert 0 < (first[name] - second[name]).abs().max() < 0.01
    assert torch.equal(first["mean"], second["mean"])
    with pytest.raises(InputError, match=r"model\.init_from: .*d_ff is 48"):
        raymill.train(config(data, tmp_path / "third", model={"init_from": str(tmp_path / "first"), "feed_forward": 8}))
    with pytest.raises(InputError, match=r"7 log_mel bins.*the model is for 6 frames of 10"):
        raymill.evaluate(tmp_path / "first", data=write(tmp_path / "c.tfrecord", [record(0, bins=7)]))


@pytest.mark.parametrize(("bins", "features"), [(512, "log_mel"), (264, "log_cqt")])
def test_the_scripts_shapes_need_no_keys(tmp_path, bins, features):
    data = write(tmp_path / "a.tfrecord", [record(seed, 127, bins) for seed in range(3)])
    values = {"recipe": "seq2seq", "output": str(tmp_path / "run"), "data": {"path": str(data)}}
    layout = index(load_recipe(values), str(tmp_path / "cache"))[0].corpus.train.whole.decoder.layout
    assert (layout.frames, layout.bins, layout.features, layout.pad) == (127, bins, features, 127 * 88 + 1)


def test_gzip_shards_padding_and_micro_batches_do_not_change_the_curve(tmp_path):
    records = [record(seed) for seed in range(30)]
    raymill.train(config(write(tmp_path / "a.tfrecord", records), tmp_path / "plain"))
    for number in range(3):
        padded = []
        for features in map(tfexample.decode, records[10 * number :][:10]):
            frames, labels = np.frombuffer(features["inputs_embeds"][0], "<f4"), [*features["labels"], FRAMES * 88 + 1]
            padded.append(tfexample.encode({"inputs_embeds": frames, "labels": np.array(labels)}))
        shard = write(tmp_path / f"shards/{number}.tfrecord.gz", padded)
        shard.write_bytes(gzip.compress(shard.read_bytes()))
    write(tmp_path / "shards/empty.tfrecord", [])
    train = {"micro_batch_size": 3, "gradient_checkpointing": True}
    raymill.train(config(tmp_path / "shards", tmp_path / "other", train=train))
    assert_same_curve(tmp_path / "other", tmp_path / "plain")


def test_another_task_overfits_a_long_target_and_generate_prints_it(tmp_path):
    labels = np.append(np.random.default_rng(0).permutation(40) + 1, 0)
    data = write(tmp_path / "any.name", [tfexample.encode({"x": np.linspace(-1, 1, FRAMES * BINS), "y": labels})] * 2)
    names = {"inputs_feature": "x", "labels_feature": "y", "vocab_size": 42, "features": "plain"}
    train = {"max_steps": 60, "lr": 1e-2, "eval_every": 100, "checkpoint_every": 100}
    summary = raymill.train(config(data, tmp_path / "run", data=names, train=train, generate={"max_tokens": 50}))
    assert summary["val_token_error_rate"] == 0
    assert [json.loads(line)["tokens"] for line in raymill.generate(tmp_path / "run", [str(data)])] == [[*labels]] * 2


BAD = {
    "has no feature 'labels'": {"labels": None},
    "has no feature 'inputs_embeds'": {"inputs_embeds": None},
    "has 236 bytes, and 6 frames": {"inputs_embeds": bytes(236)},
    "has 480 bytes, and 6 frames": {"inputs_embeds": bytes(480)},
    "should be one string of float32 bytes": {"inputs_embeds": np.arange(60)},
    "not finite": {"inputs_embeds": np.full(60, np.nan)},
    "negative values": {"inputs_embeds": np.full(60, -1.0)},
    "holds 530, which is outside the vocabulary": {"labels": np.array([530, 0])},
    "holds -100, which is outside the vocabulary": {"labels": np.array([3, 0, -100])},
    "should end with 0": {"labels": np.array([3])},
    "followed by nothing but padding": {"labels": np.array([3, 0, 4, 0])},
    "should be a list of integers": {"labels": np.array([3.0, 0.0])},
    "has 9,001 tokens": {"labels": np.array([1] * 9000 + [0])},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_record_is_named_with_its_cause(tmp_path, cause):
    write(tmp_path / "data/a.tfrecord", map(record, range(5)))
    write(tmp_path / "data/b.tfrecord", [record(0), record(1, **BAD[cause]), record(2)])
    with pytest.raises(InputError, match=f"b.tfrecord: record 2: .*{cause}"):
        job_of(tmp_path / "data", tmp_path)


def test_skip_bad_finds_and_counts_every_bad_record(tmp_path):
    bad = [record(0, **change) for change in BAD.values()]
    data = write(tmp_path / "a.tfrecord", [*numbered(range(50)), *bad, b"junk", *numbered(range(50, 100))])
    job = job_of(data, tmp_path, data={"skip_bad": True})
    assert job.skipped_records == len(BAD) + 1
    assert numbers_in(job.corpus.train) + numbers_in(job.corpus.val) == [*range(100)]


def test_check_reads_every_record_and_shows_one(tmp_path):
    good = [record(seed, labels=np.array([2 * 88 + 40, 0])) for seed in range(200)]
    values = config(write(tmp_path / "a.tfrecord", good), tmp_path / "run")
    assert any("⟦216 0⟧: C4@2" in line for line in check(values))
    write(tmp_path / "a.tfrecord", [*good[:100], record(0, labels=None), *good[100:]])
    lines = []
    with pytest.raises(InputError, match="1 bad record"):
        lines.extend(check(values))
    assert any("a.tfrecord: record 101: has no feature 'labels'" in line for line in lines)


def test_damage_that_the_sample_misses_exits_2_with_a_checkpoint(tmp_path):
    data = write(tmp_path / "a.tfrecord", [record(0)] * 3000)
    values = config(data, tmp_path / "run", data={"val_fraction": 0}, train={"batch_size": 64})
    job = index(load_recipe(values), str(tmp_path / "cache"))[0]
    sampled = set(job.corpus.train.sample(1024).ids) | set(np.linspace(0, 2999, 32).astype(int))
    victim = next(row[0] for row in job.plan.rows(3) if row[0] not in sampled)
    content = bytearray(data.read_bytes())
    content[victim * len(content) // 3000 + 100] ^= 1
    data.write_bytes(content)
    result = command("train", write_config(tmp_path / "config.yaml", values))
    assert result.returncode == 2
    assert f"a.tfrecord: record {victim + 1}: the CRC of its content is wrong" in result.stderr
    assert "Traceback" not in result.stderr
    assert len(rows(tmp_path / "run")) == 3
    assert (tmp_path / "run/checkpoints/step-00000003").exists()


def test_wrong_keys_are_named(tmp_path, transcriber):
    data = write(tmp_path / "a.tfrecord", map(record, range(4)))
    with pytest.raises(InputError, match=r"record 1: .* do not make 127 frames \(data\.frames\)"):
        job_of(data, tmp_path, data={"frames": None})
    with pytest.raises(InputError, match=r"model\.projection: is needed"):
        job_of(data, tmp_path, model={"projection": False})
    with pytest.raises(InputError, match="was prepared as 16 frames of 96 log_mel bins"):
        job_of(transcriber[1], tmp_path, data={"frames": 32})
    with pytest.raises(InputError, match="holds no records"):
        job_of(write(tmp_path / "empty.tfrecord", []), tmp_path)
    newer = shutil.copytree(transcriber[0] / "model", tmp_path / "newer")
    (newer / "features.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="needs a newer raymill"):
        raymill.train(config(data, tmp_path / "run", model={"init_from": str(newer)}))


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    data = write(tmp_path / "a.tfrecord", map(record, range(44)))
    values = config(data, "", model={"dropout": 0.1}, train={"epochs": 2})
    assert_survives_sigkill(values, tmp_path)
