"""Offsets, velocities and the pedal; scores of whole recordings against mir_eval; MAESTRO's split."""

import json

import mido
import mir_eval
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seq2seq.made import config

import raymill
from raymill import InputError
from raymill.demos import seq2seq as demo
from raymill.prepare.seq2seq import prepare_seq2seq
from raymill.sources.frames import events, midi, notes, recordings

OPTIONS = {"frames": 16, "bins": 24}
# In frames: start, length, pitch, velocity.
crowded = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40), st.integers(60, 62), st.integers(1, 127)))


def in_seconds(rows):
    return notes.as_notes((start / 100, (start + length) / 100, *rest) for start, length, *rest in rows)


def mir_eval_scores(played, heard):
    played, heard = ((side[:, :2], mir_eval.util.midi_to_hz(side[:, 2]), side[:, 3]) for side in (played, heard))
    return [
        mir_eval.transcription.precision_recall_f1_overlap(*played[:2], *heard[:2], offset_ratio=None)[2],
        mir_eval.transcription.precision_recall_f1_overlap(*played[:2], *heard[:2])[2],
        mir_eval.transcription_velocity.precision_recall_f1_overlap(*played, *heard)[2],
    ]


def write_pair(stem, seed=0, seconds=1):
    samples, played = demo.play(seed, seconds)
    stem.parent.mkdir(parents=True, exist_ok=True)
    demo.write_sound(stem.with_suffix(".wav"), samples)
    stem.with_suffix(".midi").write_bytes(midi.to_midi(played))


@pytest.mark.filterwarnings("ignore:.*notes are empty")
@settings(max_examples=200)
@given(crowded.map(in_seconds), crowded.map(in_seconds))
def test_the_three_scores_are_mir_evals(played, heard):
    ours = recordings.score(played, heard)
    assert [ours[name] for name in recordings.SCORES] == pytest.approx(mir_eval_scores(played, heard))


@given(crowded, st.integers(1, 20))
def test_labels_hold_each_note_across_segments(rows, frames):
    rows = list({(start, pitch): (start, length, pitch, velocity) for start, length, pitch, velocity in rows}.values())
    labels = events.to_labels(in_seconds(rows), frames, count=80 // frames + 1)
    wanted = [
        (
            start,
            min([length, *(later - start for later, _, key, _ in rows if key == pitch and later > start)]),
            pitch,
            velocity // 4 * 4 + 2,
        )
        for start, length, pitch, velocity in rows
    ]
    np.testing.assert_allclose(events.to_notes(labels, frames), in_seconds(wanted))
    assert max(tokens.max() for tokens in labels) < events.vocab_size(frames) - 1


@given(st.lists(st.lists(st.integers(0, events.vocab_size(4) - 1)), min_size=1))
def test_any_tokens_give_the_notes_that_their_midi_file_holds(tmp_path_factory, segments):
    heard = events.to_notes(segments, 4)
    (path := tmp_path_factory.getbasetemp() / "any.mid").write_bytes(midi.to_midi(heard))
    np.testing.assert_allclose(notes.as_notes(map(tuple, midi.read_notes(str(path))[0].round(6))), heard)


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("on0 off1 down2 up3", [(0, 1)]),
        ("on0 down1 off2 up3", [(0, 3)]),
        ("down0 on1 up2 off3", [(1, 3)]),
        ("down0 on1 off2 on3 off4 up5", [(1, 3), (3, 5)]),
        ("down0 on1 up2 down3 off4 up5", [(1, 5)]),
        ("on0 off1 down1 up2", [(0, 2)]),
        ("half0 on1 off2 up3", [(1, 2)]),
        ("other0 on1 off2 up3", [(1, 2)]),
        ("down0 on1 off2 down4", [(1, 4)]),
        ("on0 on1 off1 off2", [(0, 1), (1, 2)]),
        ("on1 off1", [(1, 1.001)]),
    ],
)
def test_the_sustain_pedal_holds_notes_until_it_rises_or_they_are_struck_again(tmp_path, script, wanted):
    pedal = {"type": "control_change", "control": 64}
    kinds = {"on": {"type": "note_on", "note": 60}, "off": {"type": "note_off", "note": 60}}
    kinds |= {name: pedal | {"value": value} for name, value in (("down", 64), ("half", 63), ("up", 0))}
    kinds["other"] = pedal | {"value": 127, "channel": 1}
    times = np.diff([0, *(int(word[-1]) * 960 for word in script.split())]).tolist()
    track = [mido.Message(**kinds[word[:-1]], time=time) for word, time in zip(script.split(), times, strict=True)]
    mido.MidiFile(tracks=[mido.MidiTrack(track)]).save(tmp_path / "a.mid")
    np.testing.assert_allclose(midi.read_notes(str(tmp_path / "a.mid"))[0][:, :2], wanted)


def test_eval_gives_mir_evals_scores_of_the_files_that_generate_writes(transcriber, tmp_path):
    for seed in (2, 5):
        write_pair(tmp_path / f"raw/{seed}", 100 + seed, seconds=seed)
    prepare_seq2seq(tmp_path / "raw", tmp_path / "data", frames=16, bins=96)
    raymill.generate(transcriber[0], [str(tmp_path / "raw")], output=tmp_path / "heard")
    sides = [(tmp_path / f"raw/{seed}.midi", tmp_path / f"heard/{seed}.mid") for seed in (2, 5)]
    wanted = np.mean([mir_eval_scores(*(midi.read_notes(str(file))[0] for file in pair)) for pair in sides], 0)
    found = raymill.evaluate(transcriber[0], data=tmp_path / "data")
    assert [found[f"val_{name}"] for name in recordings.SCORES] == pytest.approx(wanted)
    assert found["val_recordings"] == 2 and found["val_offset_f1"] > 0.7
    assert (
        raymill.evaluate(transcriber[0], ["generate.max_recordings=1"], data=tmp_path / "data")["val_recordings"] == 1
    )
    assert "val_onset_f1" not in raymill.evaluate(transcriber[0], ["data.max_val_examples=20"])
    assert json.loads((transcriber[0] / "summary.json").read_text())["val_recordings"] == 2


def test_recordings_are_whole_in_an_index_of_several_windows(transcriber, tmp_path, monkeypatch):
    for seed in (1, 2, 3):
        write_pair(tmp_path / f"raw/{seed}", 100 + seed, seconds=seed)
    prepare_seq2seq(tmp_path / "raw", tmp_path / "data", frames=16, bins=96)
    wanted = raymill.evaluate(transcriber[0], data=tmp_path / "data")
    monkeypatch.setattr("raymill.data.cache.HELD_EXAMPLES", 16)
    monkeypatch.setattr("raymill.data.index_windows._FEWEST_BLOCKS", 4)
    found = raymill.evaluate(transcriber[0], data=tmp_path / "data")
    assert found["val_recordings"] == 3
    assert all(found[f"val_{name}"] == pytest.approx(wanted[f"val_{name}"]) for name in recordings.SCORES)


def test_the_sources_of_a_mixture_count_alike(transcriber, tmp_path):
    for source, seeds in (("a", [1]), ("b", [2, 3])):
        for name, seed in [("train/0", 10 + seeds[0]), *((f"val/{at}", seed) for at, seed in enumerate(seeds))]:
            write_pair(tmp_path / "raw" / source / name, 100 + seed)
        prepare_seq2seq(tmp_path / "raw" / source, tmp_path / source, frames=16, bins=96)
    alone = [raymill.evaluate(transcriber[0], data=tmp_path / source)["val_velocity_f1"] for source in "ab"]
    keys = [f"data.path=[{tmp_path}/a, {tmp_path}/b]", "data.val_path=null", "train.max_steps=1", "train.lr=1e-12"]
    keys += [f"output={tmp_path}/run", f"model.init_from={transcriber[0]}"]
    mixed = raymill.train(transcriber[0] / "config.yaml", keys)
    assert alone[0] != alone[1] and mixed["val_recordings"] == 3
    assert mixed["val_velocity_f1"] == pytest.approx(np.mean(alone))


def test_shards_of_onsets_stay_and_their_model_writes_notes_of_one_length(tmp_path):
    for seed in range(2):
        write_pair(tmp_path / f"raw/{seed}", seed)
    prepare_seq2seq(tmp_path / "raw", tmp_path / "data", onsets_only=True, **OPTIONS)
    assert prepare_seq2seq(tmp_path / "raw", tmp_path / "data", **OPTIONS)["reused"] == 2
    # The description as the first release wrote it, on which it depends whether a shard is kept.
    described = b'{"format": 1, "frames": 16, "bins": 24, "features": "log_mel", "vocab_size": null}'
    assert described in (tmp_path / "data/0.tfrecord").read_bytes()
    assert raymill.train(config(tmp_path / "data", tmp_path / "run", data={"frames": 16}))["val_recordings"] == 1
    raymill.generate(
        tmp_path / "run", [str(tmp_path / "raw/0.wav")], ["generate.velocity=99"], output=tmp_path / "0.mid"
    )
    assert set(midi.read_notes(str(tmp_path / "0.mid"))[0][:, 3]) == {99}
    assert prepare_seq2seq(tmp_path / "raw", tmp_path / "data", onsets_only=False, **OPTIONS)["reused"] == 0
    with pytest.raises(InputError, match="prepare seq2seq --onsets-only"):
        raymill.evaluate(tmp_path / "run", data=tmp_path / "data")


SPLITS = {"2004/a": "train", "2004/b": "validation", "2006/a": "test", "2006/c": "train"}
ROWS = [{"split": split, "audio_filename": f"{name}.flac"} for name, split in SPLITS.items()]
CSV = "canonical_title,split,audio_filename\n" + "".join(f'"Étude, op. 10",{s},{n}.wav\n' for n, s in SPLITS.items())


@pytest.fixture
def maestro(tmp_path):
    for seed, name in enumerate(SPLITS):
        write_pair(tmp_path / "maestro" / name, seed)
    return tmp_path / "maestro"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("maestro-v3.0.0.csv", CSV),
        ("maestro-v3.0.0.csv", "\ufeff" + CSV.replace(",", ";").replace("\n", "\r\n").replace("/", "\\")),
        ("maestro-v2.0.0.json", json.dumps(ROWS)),
        ("maestro-v3.0.0.json", json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]})),
    ],
    ids=["csv", "from a spreadsheet", "records", "columns"],
)
def test_prepare_follows_maestros_split_file(maestro, tmp_path, name, content):
    (maestro / name).write_bytes(content.encode())
    prepare_seq2seq(maestro, tmp_path / "data", **OPTIONS)
    shards = {str(path.relative_to(tmp_path / "data")) for path in tmp_path.rglob("*.tfrecord")}
    assert shards == {f"{split}/{name}.tfrecord" for name, split in SPLITS.items()}


def test_maestros_test_recordings_are_for_eval_alone(maestro, tmp_path, capsys):
    (maestro / "maestro-v3.0.0.csv").write_text(CSV)
    prepare_seq2seq(maestro, tmp_path / "data", **OPTIONS)
    summary = raymill.train(config(tmp_path / "data", tmp_path / "run", data={"frames": 16}))
    assert (summary["train_examples"], summary["val_examples"]) == (14, 7)
    assert json.loads((tmp_path / "run/data_files.json").read_text())["left out"] == [
        f"{tmp_path}/data/test/2006/a.tfrecord"
    ]
    prepare_seq2seq(maestro / "2006", tmp_path / "year", **OPTIONS)
    assert (
        tmp_path / "year/test/a.tfrecord"
    ).exists() and "2 of its recordings are not here" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("2006/c", "2006/d"), r"2006/c\.wav: .*csv gives it no split"),
        (CSV.replace("validation", "dev"), r"csv: row 3: `split` should be one of"),
        (CSV + "x,test,2004/a.wav\n", "is in two splits"),
        (CSV.replace("audio_filename", "file"), "has no `audio_filename`"),
        (CSV.splitlines()[0], "csv: lists no recordings"),
    ],
    ids=["unlisted", "unknown split", "twice", "no column", "empty"],
)
def test_a_bad_split_file_is_named(maestro, tmp_path, content, message):
    (maestro / "maestro-v3.0.0.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        prepare_seq2seq(maestro, tmp_path / "data", **OPTIONS)


def test_a_folder_of_unsplit_shards_stays_as_it_is(maestro, tmp_path, capsys):
    prepare_seq2seq(maestro, tmp_path / "data", **OPTIONS)
    (maestro / "maestro-v3.0.0.csv").write_text(CSV)
    assert prepare_seq2seq(maestro, tmp_path / "data", **OPTIONS)["reused"] == 4
    assert "name a new --output to follow it" in capsys.readouterr().err


def test_a_split_file_holds_for_its_recordings_in_one_folder_and_not_for_others(tmp_path, capsys):
    for name in ("flat/b", "flat/c", "mine/take"):
        write_pair(tmp_path / name)
    (tmp_path / "maestro-v3.0.0.csv").write_text(CSV)
    for folder, wanted in (("flat", {"validation/b", "train/c"}), ("mine", {"take"})):
        prepare_seq2seq(tmp_path / folder, data := tmp_path / "data" / folder, **OPTIONS)
        assert {str(path.relative_to(data).with_suffix("")) for path in data.rglob("*.tfrecord")} == wanted
    assert "it lists none of these recordings" in capsys.readouterr().err
