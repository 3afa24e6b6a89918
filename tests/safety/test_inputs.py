"""Files go where their names say, none is passed over in silence, and odd ones get one plain line."""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

import mido
import numpy as np
import pyarrow as pa
import pytest
import regression
import soundfile
import tiny
from seq2seq import made
from support import rows, run_command, write_config

import raymill
from raymill import InputError, storage
from raymill.config.loading import read_values
from raymill.data import fingerprints
from raymill.demos import seq2seq as demo
from raymill.formats import tables, tfexample, tfrecord


def write_texts(path, count=6):
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = [f"{path.parent.name} {path.name} line {number} " * 3 for number in range(count)]
    return (
        path.write_text("\n".join(texts))
        if path.suffix == ".txt"
        else tiny.write_lines(path, [{"text": t} for t in texts])
    )


def config(recipe, folder, *overrides):
    values = {"recipe": recipe, "output": str(folder / "run"), "data": {"path": str(folder / "data"), "max_length": 32}}
    model = {"hidden": 16, "layers": 1} if recipe == "gpt" else {"name": "arch:qwen3", "overrides": tiny.QWEN}
    return read_values(values | {"model": model}, ["train.max_steps=1", "generate.length=2", *overrides])


def places(folder):
    listed = json.loads((folder / "run/data_files.json").read_text())
    return [
        " ".join(at.removeprefix(f"{folder}/data/") for at in listed[key])
        for key in ("training", "validation", "left out")
    ]


@pytest.mark.parametrize(
    "train, val, left_out",
    [
        ("training_set/train.jsonl", "training_set/val.jsonl", "training_set/test.jsonl"),
        ("test_run/train.jsonl", "test_run/dev.jsonl", ""),
        ("the-acid-test.txt the-great-train-robbery.txt", "", ""),
        ("the-acid-test.txt the-last-train.txt", "", ""),
        ("train/a.txt train/test-tube.txt", "test/b.txt", ""),
        ("de/train.jsonl en/train.jsonl", "de/validation.jsonl", "en/test.jsonl"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("train_sft-00000-of-00001-9f.jsonl", "test_gen-00000-of-00001-c4.jsonl", ""),
        ("chats.jsonl", "test.jsonl", ""),
        ("v1/chats.jsonl", "v1/test.jsonl", ""),
        ("math_train_12k.jsonl", "math_dev_matched.jsonl", "math_test_500.jsonl"),
        ("train.jsonl", "extra/test.jsonl", ""),
        ("wiki.train/a.txt", "wiki.test/a.txt", ""),
        ("training_set/train.jsonl", "eval/bench.jsonl training_set/val.jsonl", "training_set/test.jsonl"),
        ("a.jsonl", "", "a.jsonl.gz b.zip c.xlsx"),
    ],
)
def test_which_files_go_where(train, val, left_out, tmp_path, capsys):
    for name in f"{train} {val} {left_out}".split():
        write_texts(tmp_path / "data" / name)
    raymill.train(config("gpt", tmp_path))
    assert places(tmp_path) == [train, val, left_out]
    (said,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("files for training: ")]
    assert all(Path(name).name in said for name in f"{train} {val} {left_out}".split())


@pytest.mark.parametrize("recipe", ["multipack", "lora"])
def test_each_recipe_keeps_the_split_and_names_what_it_does_not_read(recipe, tmp_path):
    for name in ("train.jsonl", "val.jsonl", "test.jsonl"):
        write_texts(tmp_path / "data/training_set" / name)
    (tmp_path / "data/settings.json").write_text('{"seed": 1}')
    (tmp_path / "data/more.jsonl.gz").write_bytes(gzip.compress(b'{"text": "more"}'))
    raymill.train(config(recipe, tmp_path))
    assert places(tmp_path) == [
        "more.jsonl.gz training_set/train.jsonl",
        "training_set/val.jsonl",
        "settings.json training_set/test.jsonl",
    ]


@pytest.mark.parametrize("recipe", ["multipack", "lora", "gpt"])
def test_validation_files_are_never_trained_on(recipe, tmp_path):
    for name in "ab":
        write_texts(tmp_path / f"data/{name}.jsonl")
    with pytest.raises(InputError, match=r"data\.val_path: .* takes in the training files"):
        raymill.train(config(recipe, tmp_path, f"data.val_path={tmp_path}/data"))
    (tmp_path / "copy.jsonl").write_bytes((tmp_path / "data/b.jsonl").read_bytes())
    raymill.train(config(recipe, tmp_path, f"data.val_path={tmp_path}/copy.jsonl"))
    assert places(tmp_path) == ["a.jsonl", f"{tmp_path}/copy.jsonl", "b.jsonl"]


def test_empty_validation_files_are_refused(tmp_path):
    write_texts(tmp_path / "data/train.jsonl")
    (tmp_path / "data/val.jsonl").touch()
    with pytest.raises(InputError, match=r"val\.jsonl is its validation data, and holds no examples"):
        raymill.train(config("multipack", tmp_path))


def test_data_in_a_folder_that_was_once_an_output_is_read(tmp_path):
    for name in ("a.jsonl", "more/best/b.jsonl"):
        write_texts(tmp_path / "data" / name)
    with pytest.raises(InputError):
        raymill.train(config("lora", tmp_path, f"output={tmp_path}/data/more", "data.text_column=nothing"))
    raymill.train(config("lora", tmp_path, f"output={tmp_path}/data/more"))
    raymill.train(config("lora", tmp_path))
    assert places(tmp_path) == ["a.jsonl more/best/b.jsonl", "", ""]


def test_an_edit_in_a_large_file_is_found_though_its_size_and_time_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "PIECE_BYTES", 1 << 20)  # stands for 1 GiB
    (tmp_path / "data").mkdir()
    file = tiny.write_lines(tmp_path / "data/a.jsonl", [{"text": "old", "unused": "x" * 50_000}] * 80)
    values = config("multipack", tmp_path, f"data.cache={tmp_path}/cache", "data.val_fraction=0", "train.batch_size=99")
    raymill.train(values)
    before, content = file.stat(), file.read_bytes()
    at = content.index(b"old", 140_000)
    file.write_bytes(content[:at] + b"new" + content[at + 3 :])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="on other data"):
        raymill.train(values, ["train.max_steps=2"])
    raymill.train(values, [f"output={tmp_path}/second"])
    assert rows(tmp_path / "second")[0]["train_loss"] != rows(tmp_path / "run")[0]["train_loss"]
    monkeypatch.setattr(fingerprints, "known", {})
    with mock.patch.object(storage, "read_ranges", wraps=storage.read_ranges) as read:
        raymill.train(values, [f"output={tmp_path}/third"])
    assert sum(call.args[0] == str(file) for call in read.call_args_list) == 0  # the cache knows its hash


def test_a_shard_that_is_rewritten_during_a_run_ends_it(tmp_path, capsys):
    def write(first):
        return made.write(tmp_path / "a.tfrecord", [made.record(first + n, labels=np.array([1, 0])) for n in range(40)])

    values = made.config(write(0), tmp_path / "run", train={"epochs": 4000})
    with mock.patch(
        "raymill.engine.checkpoint_writer.CheckpointWriter.save", autospec=True, side_effect=lambda *_: write(100)
    ):
        code, _, said = run_command(capsys, "train", write_config(tmp_path / "c.yaml", values))
    assert code == 2 and "a.tfrecord" in said and "indexed (the run is saved at step" in said


def test_one_bad_byte_costs_its_line(tmp_path):
    (tmp_path / "data").mkdir()
    lines = [f"this is line {number}\n".encode() for number in range(300)]
    for name, bad in (("run", b"caf\xe9\n"), ("clean", b"")):
        (tmp_path / "data/a.txt").write_bytes(b"".join([*lines[:100], bad, *lines[100:]]))
        summary = raymill.train(config("gpt", tmp_path, f"output={tmp_path / name}", "data.skip_bad=true"))
        assert summary["skipped_records"] == bool(bad)
    assert rows(tmp_path / "run")[0]["train_loss"] == rows(tmp_path / "clean")[0]["train_loss"]


def test_a_pretokenized_answer_keeps_its_prompt(tmp_path):
    (tmp_path / "data").mkdir()
    ids = list(range(100))
    table = pa.table({"input_ids": [ids], "labels": [[-100] * 90 + ids[90:]]})
    with pa.ipc.new_stream(tmp_path / "data/a.arrow", table.schema) as writer:
        writer.write_table(table)
    summary = raymill.train(config("lora", tmp_path))
    assert (summary["examples"], summary["tokens"]) == (1, 100)
    with pytest.raises(InputError, match="row 1: has 100 tokens, and the model's context is 64"):
        raymill.train(config("lora", tmp_path, f"output={tmp_path}/b", "model.overrides.max_position_embeddings=64"))


NESTED = '{"messages": [{"role": "user", "content": "a", "more": ' + "[" * 3000 + "]" * 3000 + "}]}"


@pytest.mark.parametrize("recipe", ["multipack", "lora", "gpt"])
@pytest.mark.parametrize(
    "name, content", [("a.jsonl", ""), ("a.jsonl", "\n\n"), ("a.jsonl", NESTED), ("caf\udce9.jsonl", '{"text": "a"}')],
    ids=["empty", "blank", "nested", "name"],
)  # fmt: skip
def test_odd_files_get_one_line(name, content, recipe, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_text(content)
    code, _, said = run_command(capsys, "train", write_config(tmp_path / "c.yaml", config(recipe, tmp_path)))
    assert code == 2 and said.count("\n") == 1 and "/data" in said


@pytest.mark.slow
@pytest.mark.parametrize("column", ["text", "prompt"])
def test_a_long_line_takes_memory_in_proportion(column, tmp_path):
    (tmp_path / "data").mkdir()
    record = (
        {"text": "many short words " * 860_000}
        if column == "text"
        else {"prompt": "some words " * 1_300_000, "completion": "a"}
    )
    tiny.write_lines(tmp_path / "data/a.jsonl", [record, {"text": "short"}])
    file = write_config(tmp_path / "c.yaml", config("multipack", tmp_path, "data.skip_bad=true", "data.val_fraction=0"))
    process = subprocess.Popen([sys.executable, "-m", "raymill", "train", file])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and usage.ru_maxrss < max(1500 << 10, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1)


def test_numbering_many_bad_lines_reads_the_file_once_more(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SLICE_BYTES", 1000)
    (tmp_path / "data").mkdir()
    file = tiny.write_lines(
        tmp_path / "data/a.jsonl", [{"text": None if n % 20 == 7 else "x" * 40} for n in range(2000)]
    )
    with mock.patch.object(storage, "read_ranges", wraps=storage.read_ranges) as read:
        raymill.train(config("multipack", tmp_path, "data.skip_bad=true"))
    size = file.stat().st_size
    assert (
        sum(min(n, size) for call in read.call_args_list if call.args[0] == str(file) for _, n in call.args[1])
        < 3 * size
    )
    problems = json.loads((tmp_path / "run/data_files.json").read_text())["bad records"]
    assert problems == [f"{file}: line {n + 1}: `text` is null" for n in range(7, 2000, 20)]


def test_check_says_one_fault_once_with_the_keys_that_it_found(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    tiny.write_lines(tmp_path / "data/a.jsonl", [{"question": "a", "answer": "b"}] * 60)
    file = write_config(tmp_path / "c.yaml", config("multipack", tmp_path))
    code, printed, _ = run_command(capsys, "check", file)
    assert code == 2 and printed.count("\n") == 1 and "lines 1-60: " in printed and "'question', 'answer'" in printed
    said = run_command(capsys, "train", file, "train.gradient_accumulation_steps=4")[2]
    assert "train.batch_size" in said and "train.micro_batch_size" in said


def test_a_job_uploads_data_in_folders_named_as_the_projects_own(tmp_path):
    from ray._private.runtime_env.packaging import _get_excludes

    excluded = _get_excludes(
        tmp_path, read_values(Path(regression.__file__).parents[1] / "ray_jobs/runtime_env.yaml")["excludes"]
    )
    assert [bool(excluded(tmp_path / name)) for name in ("docs", "data/docs", "data/tests/a.jsonl")] == [
        True,
        False,
        False,
    ]


def midi_file(events, chunk=b""):
    track = events + b"\x83\x60\x90\x3c\x50\x00\xff\x2f\x00"  # middle C after half a second
    return b"MThd" + struct.pack(">IHHH", 6, 0, 1, 480) + chunk + b"MTrk" + struct.pack(">I", len(track)) + track


def test_prepare_reads_odd_midi_files_and_can_leave_bad_ones_out(tmp_path, capsys):
    files = {
        "key": midi_file(b"\x00\xff\x59\x02\xf4\x01"),
        "chunk": midi_file(b"", b"XFIH\0\0\0\2ab"),
        "meta": midi_file(b"\x83\x60\xff\x60\x01a"),  # another half second, before an unknown meta event
        "bad": b"no MIDI",
    }
    for name, content in files.items():
        (tmp_path / f"{name}.mid").write_bytes(content)
        demo.write_sound(tmp_path / f"{name}.wav", np.zeros(15_000))
    demo.write_sound(tmp_path / "lonely.wav", np.zeros(100))
    line = "prepare", "seq2seq", "--onsets-only", "--audio", tmp_path, "--output", tmp_path / "set"
    code, _, said = run_command(capsys, *line)
    assert code == 2 and "--skip-bad" in said
    code, printed, said = run_command(capsys, *line, "--skip-bad")
    assert code == 0 and "2 bad files are left out" in printed and "bad.mid" in said and "lonely.wav" in said
    for name, frame in (("key", 50), ("chunk", 50), ("meta", 100)):
        (record,) = tfrecord.read_records(f"{tmp_path}/set/{name}.tfrecord")
        assert tfexample.decode(record)["labels"].tolist() == [frame * 88 + 40, 0]
    theirs = made.write(tmp_path / "theirs/key.tfrecord", [made.record(0)]).read_bytes()
    code, _, said = run_command(capsys, *line[:-1], tmp_path / "theirs", "--skip-bad")
    assert code == 2 and "did not write it" in said and (tmp_path / "theirs/key.tfrecord").read_bytes() == theirs


def test_zlib_records_train_as_plain_ones(tmp_path):
    plain = made.write(tmp_path / "a.tfrecord", map(made.record, range(20)))
    (tmp_path / "b.tfrecord").write_bytes(packed := zlib.compress(plain.read_bytes()))
    losses = [raymill.train(made.config(tmp_path / f"{name}.tfrecord", tmp_path / name))["val_loss"] for name in "ab"]
    assert losses[0] == losses[1]
    (tmp_path / "b.tfrecord").write_bytes(packed[:-40])
    with pytest.raises(InputError, match="zlib stream is truncated"):
        raymill.train(made.config(tmp_path / "b.tfrecord", tmp_path / "c"))


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A model of records that `prepare` did not write."""
    folder = tmp_path_factory.mktemp("foreign")
    raymill.train(made.config(made.write(folder / "a.tfrecord", map(made.record, range(20))), folder / "run"))
    return folder / "run"


SOUND = "generate.sample_rate=16000", "generate.hop_length=512", "generate.n_fft=1024"


def test_audio_needs_the_settings_of_foreign_records_and_follows_them(foreign, tmp_path):
    import librosa

    samples = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", samples, 16_000, "FLOAT")
    with pytest.raises(InputError, match=r"generate\.sample_rate"):
        raymill.generate(foreign, [f"{tmp_path}/a.wav"], output=tmp_path)
    note = [2 * 88 + 40, 0]  # middle C in each segment's third frame
    with mock.patch("raymill.models.t5.decoding.transcribe", return_value=[note] * 3) as heard:
        raymill.generate(foreign, [f"{tmp_path}/a.wav"], SOUND, output=tmp_path)
    power = librosa.feature.melspectrogram(y=samples, sr=16_000, n_fft=1024, hop_length=512, n_mels=made.BINS)
    assert heard.call_args.args[1].reshape(-1, made.BINS)[:16] == pytest.approx(np.log(power.T + 1e-6), abs=1e-3)
    messages = list(mido.MidiFile(tmp_path / "a.mid"))
    onsets = np.cumsum([message.time for message in messages])[[message.type == "note_on" for message in messages]]
    assert onsets == pytest.approx(np.array([2, 8, 14]) * 512 / 16_000)


@pytest.mark.parametrize("kind", ["wav", "ogg", "mp3", "aiff"])
def test_a_recording_that_was_cut_short_is_said_to_be(kind, foreign, tmp_path, capsys):
    content = io.BytesIO()
    soundfile.write(content, np.random.default_rng(0).normal(0, 0.1, 96_000), 16_000, format=kind)
    for name, share in (("whole", 1), ("cut", 0.6)):
        (tmp_path / f"{name}.{kind}").write_bytes(content.getvalue()[: int(len(content.getvalue()) * share)])
    raymill.generate(foreign, [str(tmp_path)], [*SOUND, "generate.max_tokens=1"], output=tmp_path)
    said = capsys.readouterr().err
    assert f"cut.{kind}: was cut short" in said and f"whole.{kind}" not in said
