"""`prepare seq2seq` and `generate`: from audio and MIDI files, and back to MIDI."""

from unittest import mock

import librosa
import mido
import mir_eval
import numpy as np
import pytest
import soundfile
import soxr
import tfrecord as reference
from hypothesis import given, settings
from hypothesis import strategies as st
from seq2seq.made import config
from support import command

import raymill
from raymill import InputError
from raymill.demos import seq2seq as demo
from raymill.errors import Interrupted
from raymill.prepare import seq2seq as preparing
from raymill.prepare.seq2seq import prepare_seq2seq
from raymill.run import lock
from raymill.sources.frames import audio, midi, notes
from raymill.sources.frames.layout import FrameLayout


def write_pair(folder, name, seed, suffix=".wav"):
    """Two seconds of a tune and two of silence, in stereo at 44.1 kHz."""
    samples, played = demo.play(seed, 2)
    loud = soxr.resample(np.pad(samples, (0, len(samples))), audio.RATE, 44_100)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(folder / f"{name}{suffix}", np.stack([loud * 1.2, loud * 0.8], 1), 44_100)
    (folder / f"{name}.mid").write_bytes(midi.to_midi(played))
    return notes.onsets_of(played)


def records_of(shard):
    return list(reference.tfrecord_loader(str(shard), None))


def test_the_command_writes_librosas_frames_and_every_note(tmp_path):
    onsets = write_pair(tmp_path / "raw", "2004/Étude no.1", seed=1, suffix=".FLAC")
    result = command("prepare", "seq2seq", "--audio", tmp_path / "raw", "--output", tmp_path / "out", "--onsets-only")
    assert "4 segments of 1 recordings" in result.stdout, result.stderr
    records = records_of(tmp_path / "out/2004/Étude no.1.tfrecord")
    found = [notes.from_tokens(item["labels"], 127) + np.array([127 * at, 0]) for at, item in enumerate(records)]
    assert np.concatenate(found).tolist() == sorted(onsets.tolist())
    assert records[-1]["labels"].tolist() == [0]
    frames = np.concatenate([np.frombuffer(item["inputs_embeds"], "<f4").reshape(127, 512) for item in records])
    samples = soxr.resample(soundfile.read(tmp_path / "raw/2004/Étude no.1.FLAC")[0].mean(1), 44_100, 12_800)
    wanted = librosa.feature.melspectrogram(y=samples, sr=12_800, n_fft=2048, hop_length=128, n_mels=512).T
    np.testing.assert_allclose(frames[: len(wanted)], np.log(wanted + 1e-6), atol=5e-3)


@pytest.mark.parametrize("features", ["log_mel", "log_cqt"])
def test_blocks_give_the_frames_of_the_whole_recording(monkeypatch, features):
    monkeypatch.setattr(audio, "_BLOCK_FRAMES", 100)
    monkeypatch.setattr(audio, "_CQT_BLOCK_FRAMES", 250)
    samples = np.pad(demo.play(3, 3)[0], audio.RATE)
    ours = np.exp(np.concatenate(list(audio.segments(samples, FrameLayout(50, 264, features)))).reshape(-1, 264))
    options = {"y": samples, "sr": 12_800, "hop_length": 128}
    if features == "log_mel":
        wanted = librosa.feature.melspectrogram(**options, n_mels=264).T
    else:
        wanted = np.abs(librosa.cqt(**options, fmin=27.5, n_bins=264, bins_per_octave=36)).T
    np.testing.assert_allclose(ours[: len(wanted)], wanted, atol=wanted.max() * 1e-3)


def test_it_resumes_and_redoes_only_what_changed(tmp_path, monkeypatch):
    raw, out = tmp_path / "raw", tmp_path / "out"
    for seed, name in enumerate("abcd"):
        write_pair(raw, name, seed)

    interrupt = {"wraps": preparing.write_shard, "side_effect": [mock.DEFAULT] * 3 + [KeyboardInterrupt]}
    with mock.patch.object(preparing, "write_shard", **interrupt), pytest.raises(Interrupted):
        prepare_seq2seq(raw, out)
    with pytest.raises(InputError, match="has not finished"):
        raymill.train(config(out, tmp_path / "run"))
    write_pair(raw, "a", seed=9)
    (out / "b.tfrecord").write_bytes((out / "b.tfrecord").read_bytes()[:-1])
    (out / f".{'0' * 32}.partial").write_bytes(b"what a killed command was writing")
    with lock.hold(str(out), "--output"), pytest.raises(InputError, match="--output: another process is writing"):
        prepare_seq2seq(raw, out)
    assert prepare_seq2seq(raw, out) == {"recordings": 4, "segments": 16, "reused": 1, "drum_notes": 0}
    monkeypatch.setattr(preparing, "PARALLEL_FROM_BYTES", 0)
    prepare_seq2seq(raw, tmp_path / "parallel")
    written = [{path.name: path.read_bytes() for path in folder.iterdir()} for folder in (out, tmp_path / "parallel")]
    assert written[0] == written[1]
    monkeypatch.undo()
    assert prepare_seq2seq(raw, out, frames=64)["reused"] == 0
    with pytest.raises(InputError, match=r"b\.tfrecord is from none of these recordings"):
        prepare_seq2seq(raw / "a.wav", out, raw / "a.mid")


def test_tempo_changes_tracks_and_drums(tmp_path):
    strike = {"type": "note_on", "note": 60, "velocity": 50}
    tempo = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=250_000, time=480)])
    keys = mido.MidiTrack([mido.Message(**strike, time=960), mido.Message("note_on", note=60, velocity=0, time=10)])
    mido.MidiFile(tracks=[tempo, keys, mido.MidiTrack([mido.Message(**strike, channel=9)])]).save(tmp_path / "a.mid")
    played, drums = midi.read_notes(str(tmp_path / "a.mid"))
    assert (notes.onsets_of(played).tolist(), drums) == ([[75, 60]], 1)


@settings(max_examples=200)
@given(st.integers(0, 60), st.integers(0, 4), st.binary(max_size=4))
def test_a_mangled_midi_file_is_read_or_refused(tmp_path_factory, at, removed, added):
    path, content = tmp_path_factory.getbasetemp() / "mangled.mid", midi.to_midi(demo.play(0, 1)[1])
    path.write_bytes(content[:at] + added + content[at + removed :])
    try:
        assert midi.read_notes(str(path))[0].shape[1] == 4
    except InputError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.wav", b"", "b.wav: has no MIDI file"),
        ("b.midi", b"", "b.midi: has no audio file"),
        ("a.flac", b"", "are the same recording"),
        ("a.wav", b"not sound", "a.wav: not readable as audio"),
        ("a.mid", b"", "a.mid: not readable as MIDI"),
        ("a.mid", midi.to_midi(np.array([[0, 1, 12, 64]])), "has pitch 12"),
        ("a.mid", midi.to_midi(np.array([[5, 6, 60, 64]])), "has a note at 5.00 s, and a.wav has 4.00 s"),
    ],
)
def test_bad_material_is_named(tmp_path, name, content, cause):
    write_pair(tmp_path / "raw", "a", seed=0)
    (tmp_path / "raw" / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        prepare_seq2seq(tmp_path / "raw", tmp_path / "out")


def test_generate_writes_the_notes_of_an_unheard_recording(transcriber, tmp_path):
    run, data = transcriber
    result = command("generate", run, data / "unheard.wav", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    seconds, heard = 0.0, []
    for message in mido.MidiFile(tmp_path / "unheard.mid"):
        seconds += message.time
        heard += [(seconds, message.note)] if message.type == "note_on" and message.velocity else []
    played = demo.play(100, 10)[1][:, [0, 2]]
    sides = [(np.add(side[:, :1], [0, 1]), mir_eval.util.midi_to_hz(side[:, 1])) for side in (played, np.array(heard))]
    assert mir_eval.transcription.precision_recall_f1_overlap(*sides[0], *sides[1], offset_ratio=None)[2] > 0.85
    with pytest.raises(InputError, match=r"unheard\.mid exists"):
        raymill.generate(run, [str(data / "unheard.wav")], output=tmp_path)
    with pytest.raises(InputError, match=r"--output: .* is neither a folder nor a MIDI file"):
        raymill.generate(run, [str(data / "unheard.wav")], output=data / "unheard.wav")
