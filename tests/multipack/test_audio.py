"""From recordings to codes, and from a model back to text or sound."""

import gzip
import io
import json
import os
import shutil
import subprocess
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import tiny
import tiny_codecs
import torch
import transformers
from clusters import private_home
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RAYMILL, command, run_command, wait_for

import raymill
from raymill.models.causal.codecs import mimi
from raymill.models.causal.codecs.codec import Codec, describe
from raymill.prepare.multipack.command import prepare_multipack
from raymill.sources import pauses


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return tiny_codecs.codec(tmp_path_factory.mktemp("mimi"))


def contents(corpus):
    """By each recording's name: its split, its text and its codes."""
    entries = {}
    for file in corpus.glob("neucodec/*.zip"):
        with zipfile.ZipFile(file) as archive:
            entries |= {name: torch.load(io.BytesIO(archive.read(name)))["codes"] for name in archive.namelist()}
    rows = [(file.stem, row) for file in corpus.glob("data/*") for row in pq.read_table(file).to_pylist()]
    assert len(rows) == len(entries)
    return {
        row["file_name"]: (stem.split("-")[1], row["sentence"], entries[row["neucodec_path"]].tolist())
        for stem, row in rows
    }


@pytest.mark.parametrize("kind", tiny_codecs.KINDS)
def test_the_codes_are_the_codecs_own_and_decode_again(kind, tmp_path):
    folder = tiny_codecs.codec(tmp_path / kind, kind)
    model, extractor = (
        loader.from_pretrained(folder) for loader in (transformers.AutoModel, transformers.AutoFeatureExtractor)
    )
    rate, count = extractor.sampling_rate, 20 if kind == "mimi" else 2
    prepare_multipack(tmp_path / "wav", tiny_codecs.recordings(tmp_path / "wav", count, rate), tmp_path / "out", folder)
    found = contents(tmp_path / "out")
    for number in range(count):
        inputs = extractor(sound := tiny_codecs.sound(number, rate), sampling_rate=rate, return_tensors="pt")
        own = (model.encode(inputs["input_values"]) if kind == "dac" else model.encode(**inputs)).audio_codes
        assert found[f"{number}.wav"] == ("train", f"take {number}", (own[0] if kind == "encodec" else own).tolist())
    assert len(own.unique()) > 1
    opened, codes = Codec("--codec", describe("--codec", str(folder)), torch.device("cpu")), own.flatten(0, -2).numpy()
    assert len(opened.decode(codes)) / opened.output_rate == pytest.approx(len(sound) / rate, abs=0.08)
    assert codes.shape[1] / opened.frame_rate == pytest.approx(len(sound) / rate, abs=0.08)


def test_mimis_batches_leave_near_ties_to_the_codec(codec):
    model, sounds = transformers.AutoModel.from_pretrained(codec), [tiny_codecs.sound(seed) for seed in range(4)]
    with torch.inference_mode():
        found = mimi.encode(model, sounds, 3)
        assert len(found) == 4
        book, used = model.quantizer.semantic_residual_vector_quantizer.layers[0].codebook.embed, found[0][0, 0]
        book[used - 1] = book[used]
        assert 0 not in mimi.encode(model, sounds, 3)


def test_tables_as_common_voice_and_audio_folders_have_them(codec, tmp_path):
    tiny_codecs.recordings(clips := tmp_path / "clips", 4).unlink()
    said = ['"Stop," she said.', '"Né."', "c", "d"]
    lines = [f"id\t{number}.wav\t{text}\n" for number, text in enumerate(said)]
    for name, rows in (("train", lines[:2]), ("dev", lines[2:3]), ("test", lines[3:])):
        (tmp_path / f"{name}.tsv").write_text("".join(["client_id\tpath\tsentence\n", *rows]))
    prepare_multipack(clips, tmp_path / "*.tsv", tmp_path / "voice", codec)
    wanted = contents(tmp_path / "voice")
    splits = ["train", "train", "dev", "test"]
    assert [wanted[f"{number}.wav"][:2] for number in range(4)] == list(zip(splits, said, strict=True))

    records = [{"path": f"C:\\clips\\{number}.wav", "transcription": text} for number, text in enumerate(said)]
    pq.write_table(pa.Table.from_pylist(records[:2]), train := tmp_path / "train.parquet")
    (dev := tmp_path / "validation.jsonl.gz").write_bytes(gzip.compress(json.dumps(records[2]).encode()))
    (test := tmp_path / "test.csv").write_text("\ufeffFile_Name;Text\r\n3;d\r\n\r\n")
    prepare_multipack(clips, [train, dev, test], tmp_path / "others", codec)
    assert contents(tmp_path / "others") == wanted

    tables = [tiny_codecs.recordings(tmp_path / "folder" / name, 2) for name in ("train", "validation")]
    assert prepare_multipack(tmp_path / "folder", tables, tmp_path / "both", codec)["splits"] == {"train": 2, "dev": 2}


def texts(corpus):
    return {name: found[:2] for name, found in contents(corpus).items()}


def test_a_whole_common_voice_folder_gives_its_splits_however_their_quotes_were_saved(codec, tmp_path):
    tiny_codecs.recordings(clips := tmp_path / "en/clips", 5).unlink()
    said = ['"""Stop,"" she said."', '"Né."', "c", "wrong", "unheard"]
    for name, rows in {"train": [0], "dev": [1], "validated": [0, 1, 2], "invalidated": [3], "other": [4]}.items():
        lines = (f"id\t{number}.wav\t{said[number]}\n" for number in rows)
        (clips.parent / f"{name}.tsv").write_text("".join(["client_id\tpath\tsentence\n", *lines]))
    (clips.parent / "clip_durations.tsv").write_text("clip\tduration[ms]\n0.wav\t300\n")
    for _ in range(2):  # the corpus is not taken for transcripts
        prepare_multipack(clips.parent, clips.parent, corpus := clips.parent / "corpus", codec)
        assert texts(corpus) == {"clips/0.wav": ("train", '"Stop," she said.'), "clips/1.wav": ("dev", '"Né."')}


def test_test_recordings_are_held_out_under_one_table_or_with_tables_in_a_zip(codec, tmp_path):
    for name in ("train", "test"):
        tiny_codecs.recordings(tmp_path / "audio" / name, 1).unlink()
    (table := tmp_path / "metadata.csv").write_text("file_name,text\ntrain/0.wav,a\nTest\\0.wav,b\n")
    with zipfile.ZipFile(packed := tmp_path / "tables.zip", "w") as archive:
        archive.writestr("train.csv", "path,text\ntrain/0.wav,a\ntest/0.wav,b\n")
        archive.writestr("validation.csv", "path,text\ntest/0.wav,b\n")
    for file in (table, packed):
        made = prepare_multipack(tmp_path / "audio", file, tmp_path / file.stem, codec, skip_bad=True)
        assert texts(tmp_path / file.stem) == {"train/0.wav": ("train", "a"), "test/0.wav": ("dev", "b")}
    assert made["left_out"] == [f"{packed}/train.csv: row 3: test/0.wav is also in {packed}/validation.csv: row 2"]


def test_no_recording_gets_the_text_of_its_namesake(codec, tmp_path):
    for name in ("anna", "ben"):
        tiny_codecs.recordings(tmp_path / "audio" / name, 2).write_text(f"path,text\n0.wav,{name}\n1.wav,{name}\n")
    (tmp_path / "audio/anna/1.wav").unlink()
    (whole := tmp_path / "all.csv").write_text("path,text\nC:/anna/0.wav,anna\nC:/ben/0.wav,ben\n")
    for number, (audio, tables) in enumerate([("audio", "audio"), ("audio/ben", "audio"), ("audio/ben", whole)]):
        prepare_multipack(tmp_path / audio, tmp_path / tables, corpus := tmp_path / str(number), codec, skip_bad=True)
        assert all(text == ("anna" if "anna" in name else "ben") for name, (_, text) in texts(corpus).items())


def test_a_table_of_the_same_name_replaces_no_corpus_but_a_moved_or_added_one_goes_on(codec, tmp_path):
    train, dev = (tiny_codecs.recordings(tmp_path / "audio" / name, 2) for name in ("train", "dev"))
    prepare_multipack(tmp_path / "audio", train, corpus := tmp_path / "corpus", codec)
    with pytest.raises(raymill.InputError, match="another --transcripts"):
        prepare_multipack(tmp_path / "audio", dev, corpus, codec)
    assert prepare_multipack(tmp_path / "audio", [train, dev], corpus, codec)["splits"] == {"train": 2, "dev": 2}
    moved = (tmp_path / "audio").rename(tmp_path / "moved")
    assert prepare_multipack(moved, moved, corpus, codec)["splits"] == {"train": 2, "dev": 2}


def test_bad_files_are_all_listed_and_only_what_changed_is_done_again(codec, tmp_path, capsys):
    table, corpus = tiny_codecs.recordings(clips := tmp_path / "clips", 24), tmp_path / "corpus"
    line = "prepare", "multipack", "--audio", clips, "--transcripts", table, "--codec", codec, "--shard-size", 3
    assert run_command(capsys, *line, "--output", tmp_path / "clean")[0] == 0
    sound, rows = (clips / "3.wav").read_bytes(), table.read_text()
    (clips / "3.wav").write_bytes(sound[:999])
    (clips / "empty.wav").touch()
    table.write_text(f"{rows}empty.wav,a\ngone.wav,b\n2.wav,again\n4.wav,\n")
    problems = (
        "3.wav: was cut short",
        "empty.wav: not readable",
        "row 27: 'gone.wav'",
        "2.wav is also in",
        "no transcript",
    )
    code, _, said = run_command(capsys, *line, "--output", corpus)
    assert code == 2 and all(problem in said for problem in problems) and not (corpus / "data").exists()
    with pytest.raises(raymill.InputError, match="its transcripts are missing"):
        raymill.train(tiny.config(corpus, tmp_path / "run"))
    code, _, said = run_command(capsys, *line, "--output", corpus, "--skip-bad")
    assert code == 0 and all(problem in said for problem in problems) and "23 of 25 recordings are done" in said
    assert set(contents(corpus)) == set(contents(tmp_path / "clean")) - {"3.wav"}

    before = {file: file.stat().st_mtime_ns for file in corpus.glob("neucodec/*")}
    (clips / "3.wav").write_bytes(sound)
    table.write_text(rows)
    assert run_command(capsys, *line, "--output", corpus)[0] == 0
    assert contents(corpus) == contents(tmp_path / "clean")
    assert len([file for file in before if not file.exists() or file.stat().st_mtime_ns != before[file]]) <= 2


def test_no_other_corpus_and_no_other_folder_is_written_over(codec, tmp_path):
    table = tiny_codecs.recordings(clips := tmp_path / "clips", 2)
    prepare_multipack(clips, table, corpus := tmp_path / "corpus", codec)
    wanted, other = contents(corpus), shutil.copy(table, clips / "dev.csv")
    for message, arguments in {
        "another --codec": (table, corpus, tiny_codecs.codec(tmp_path / "other", seed=1)),
        "another --transcripts": (other, corpus, codec),
        "is not an empty folder": (table, clips, codec),
        "is a qwen3 model": (table, corpus, tiny.pretrained(tmp_path / "qwen")),
        "row 2: has no `file_name` or `path`; its keys are 'a', 'text'": (tmp_path / "a.csv", corpus, codec),
    }.items():
        (tmp_path / "a.csv").write_text("a,text\n0.wav,x\n")
        with pytest.raises(raymill.InputError, match=message):
            prepare_multipack(clips, *arguments)
    assert contents(corpus) == wanted


@pytest.mark.slow
def test_a_killed_command_goes_on_on_ray(codec, tmp_path):
    table, corpus = tiny_codecs.recordings(tmp_path / "clips", 120), tmp_path / "corpus"
    prepare_multipack(tmp_path / "clips", table, tmp_path / "unbroken", codec)
    line = ["prepare", "multipack", "--audio", table.parent, "--transcripts", table, "--codec", codec]
    line += ["--output", corpus, "--shard-size", "4"]
    with subprocess.Popen([RAYMILL, *line]) as process:
        wait_for(lambda: list(corpus.glob("neucodec/und*.zip")), process)
        process.kill()
    assert not (corpus / "data").exists()
    with private_home() as env:
        result = command(*line, "--workers", 2, env=env)
    assert result.returncode == 0 and "are done already" in result.stderr, result.stderr
    assert contents(corpus) == contents(tmp_path / "unbroken")


@pytest.fixture(scope="module")
def corpus(codec, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spoken")
    prepare_multipack(folder / "clips", tiny_codecs.recordings(folder / "clips", 2), folder / "corpus", codec)
    return folder / "corpus"


def by_heart(corpus, run, *keys):
    steps = "train.epochs=70", "train.lr=1e-2", "train.eval_every=999", "train.checkpoint_every=999"
    return raymill.train(tiny.config(corpus, run, "data.val_fraction=0", *steps, *keys))


def test_a_model_transcribes_recordings_with_the_codec_that_it_records(corpus, codec, tmp_path):
    by_heart(corpus, run := tmp_path / "run", "data.codebooks=2")
    assert raymill.generate(run, [str(corpus.parent / "clips")]) == ["0.wav\ttake 0", "1.wav\ttake 1"]
    silence = np.zeros(24000, np.float32)
    long = np.concatenate([part for seed in (1, 1, 1) for part in (tiny_codecs.sound(seed), silence)])
    soundfile.write(tmp_path / "long.flac", np.stack([long, long], 1), 24000)
    assert raymill.generate(run, [str(tmp_path / "long.flac")])[0].count("take") >= 3

    other = tiny_codecs.codec(tmp_path / "other", seed=1)
    prepare_multipack(corpus.parent / "clips", corpus.parent / "clips/metadata.csv", tmp_path / "foreign", other)
    assert raymill.evaluate(run, data=corpus)["val_wer"] == 0
    with pytest.raises(raymill.InputError, match=r"has the codes of .*other, and the model takes"):
        raymill.evaluate(run, data=tmp_path / "foreign")
    os.rename(codec, moved := tmp_path / "moved")
    try:
        with pytest.raises(raymill.InputError, match=r"was moved or changed; name it as generate\.codec"):
            raymill.generate(run, [str(corpus.parent / "clips/1.wav")])
        assert raymill.generate(run, [str(corpus.parent / "clips/1.wav")], [f"generate.codec={moved}"]) == ["take 1"]
    finally:
        os.rename(moved, codec)


@pytest.mark.parametrize("spaced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_speaks_the_sound_of_the_codes_that_it_learnt(corpus, codec, spaced, tmp_path):
    to_convergence = "train.epochs=300", "train.lr=5e-3"  # or rounding would decide whether every code is learnt
    by_heart(corpus, run := tmp_path / "run", "data.direction=text_to_speech", f"data.spaced={spaced}", *to_convergence)
    model = transformers.AutoModel.from_pretrained(codec)
    wanted = [model.decode(torch.tensor(contents(corpus)[f"{n}.wav"][2])).audio_values.flatten() for n in range(2)]
    texts = ["take 1", "take 0 take 1"]
    files = raymill.generate(run, texts, ["generate.temperature=0"], output=tmp_path / "said.wav")
    for file, sound in zip(files, (wanted[1], torch.cat(wanted)), strict=True):
        samples, rate = soundfile.read(file)
        assert rate == 24000
        np.testing.assert_allclose(samples, sound.detach().clamp(-1, 1), atol=1e-4)
    wild = ["generate.temperature=99", "generate.top_k=0", "generate.top_p=1"]
    assert soundfile.info(*raymill.generate(run, ["?"], wild, output=tmp_path / "wild.wav")).frames
    with pytest.raises(raymill.InputError, match=r"name a \.wav file"):
        raymill.generate(run, texts)


@pytest.mark.parametrize(
    ("key", "message"),
    [("data.codebooks=4", "is 4, and the corpus has 3"), ("data.direction=text_to_speech", "needs a speech corpus")],
)
def test_a_key_that_the_data_cannot_serve_is_refused(corpus, key, message, tmp_path):
    data = corpus if "codebooks" in key else tiny.text_corpus(tmp_path / "text.jsonl")
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(tiny.config(data, tmp_path / "run", key))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(5, 300), st.integers(0, 150)), min_size=1, max_size=8), st.integers(0, 50))
def test_pieces_hold_all_the_speech_once_and_cut_no_word_that_fits(words, lead):
    spoken = np.repeat(np.r_[0, np.tile([1, 0], len(words))], np.r_[lead, np.ravel(words)] * 10)
    samples = np.random.default_rng(0).choice([-1, 1], len(spoken)) * (spoken * 0.5 + 1e-4)
    heard = np.zeros(len(samples), int)
    for start, stop in pauses.spans(samples.astype(np.float32), 1000, 2.0):
        assert 0 < stop - start <= 2000
        heard[start:stop] += 1
        if all(length < 190 and pause for length, pause in words):
            assert not spoken[stop - 1 : stop + 1].all() or stop >= len(spoken)
    assert heard.max() == 1 and heard[spoken > 0].all()
