"""Shards, records and sound that are not all there."""

import gzip
import shutil
import unicodedata

import mido
import numpy as np
import pytest
import soundfile
from seq2seq.made import config, record, write

import raymill
from raymill import InputError
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.demos import seq2seq as demo
from raymill.formats import tfrecord
from raymill.prepare.seq2seq import prepare_seq2seq
from raymill.sources.frames import audio, midi

OPTIONS = {"frames": 16, "bins": 24}
EACH = 7  # records in one second


def write_pair(stem, seed=0):
    samples, notes = demo.play(seed, 1)
    stem.parent.mkdir(parents=True, exist_ok=True)
    demo.write_sound(stem.with_suffix(".wav"), samples)
    stem.with_suffix(".mid").write_bytes(midi.to_midi(notes))


@pytest.fixture
def out(tmp_path):
    for seed, name in enumerate(["a", "b", "2004/c", "2004/d", "2006/e"]):
        write_pair(tmp_path / "raw" / name, seed)
    again(tmp_path / "out")
    return tmp_path / "out"


def again(out):
    return prepare_seq2seq(out.parent / "raw", out, **OPTIONS)


def count(path, tmp_path, **data):
    values = config(path, tmp_path / "run", data={"frames": None} | data)
    corpus = index(load_recipe(values), str(tmp_path / "cache"))[0].corpus
    return len(corpus.train) + len(corpus.val or ())


def records_of(shard):
    return [bytes(content) for content in tfrecord.read_records(str(shard))]


@pytest.mark.parametrize("kept", [0, 1, EACH - 1])
@pytest.mark.parametrize("data", [{}, {"val_fraction": 0}, {"skip_bad": True}])
def test_a_shard_cut_between_records_is_refused_and_prepare_mends_it(out, tmp_path, kept, data):
    write(out / "b.tfrecord", records_of(out / "b.tfrecord")[:kept])
    with pytest.raises(InputError, match=r"b\.tfrecord: truncated"):
        count(out, tmp_path, **data)
    assert again(out)["reused"] == 4
    assert count(out, tmp_path, **data) == 5 * EACH


def test_so_is_a_cut_shard_that_is_alone_joined_or_for_validation(out, tmp_path):
    cut = write(tmp_path / "cut.tfrecord", records_of(out / "b.tfrecord")[:3])
    joined = write(tmp_path / "joined.tfrecord", records_of(out / "a.tfrecord") + records_of(cut))
    for path, data in ((cut, {}), (joined, {}), (out / "2004", {"val_path": str(cut)})):
        with pytest.raises(InputError, match=r"(cut|joined)\.tfrecord: truncated: a recording lacks 4 of its 7"):
            count(path, tmp_path, **data)


def test_records_that_are_dealt_into_other_files_or_skipped_are_not_taken_for_lost(out, tmp_path):
    records = [content for shard in sorted(out.rglob("*.tfrecord")) for content in records_of(shard)]
    for number in range(9):
        write(tmp_path / f"dealt/{number}.tfrecord", records[number::9])
    assert count(tmp_path / "dealt", tmp_path) == 5 * EACH
    write(out / "b.tfrecord", [b"junk", *records_of(out / "b.tfrecord")[1:]])
    assert count(out, tmp_path, skip_bad=True) == 5 * EACH - 1


def test_a_missing_shard_is_refused(out, tmp_path):
    (out / "2004/c.tfrecord").unlink()
    for path in (out, out / "2004", out / "*/*.tfrecord"):
        with pytest.raises(InputError, match=r"data\.path: .*2004/c\.tfrecord is missing"):
            raymill.train(config(path, tmp_path / "run"))
    assert count(out / "2004/d.tfrecord", tmp_path) == EACH
    (out / "2004/raymill-shards.json").unlink()
    assert count(out / "2004", tmp_path) == EACH


def test_so_is_a_missing_folder_until_its_recordings_are_gone_too(out, tmp_path):
    shutil.rmtree(out / "2006")
    with pytest.raises(InputError, match=r"2006/e\.tfrecord is missing \(1 of 5"):
        count(out, tmp_path)
    again(out)
    (out / "2006/e.tfrecord").unlink()
    shutil.rmtree(tmp_path / "raw/2006")
    again(out)
    assert count(out, tmp_path) == 4 * EACH


@pytest.mark.parametrize(("text", "cause"), [("[]", "is damaged"), ("{", "not valid"), ('{"format": 2}', "newer")])
def test_a_list_that_cannot_be_read_is_named(out, tmp_path, text, cause):
    (out / "raymill-shards.json").write_text(text)
    with pytest.raises(InputError, match=rf"raymill-shards\.json.*{cause}"):
        count(out, tmp_path)


def test_a_shard_may_be_gzipped_but_not_be_there_twice(out, tmp_path):
    (out / "a.tfrecord.gz").write_bytes(gzip.compress((out / "a.tfrecord").read_bytes()))
    with pytest.raises(InputError, match="are the same shard"):
        count(out, tmp_path)
    (out / "a.tfrecord").unlink()
    assert count(out, tmp_path) == 5 * EACH


def test_a_gap_in_numbered_shards_is_refused_unless_a_glob_chooses_them(tmp_path):
    for number in (0, 2):
        write(tmp_path / f"data/x.tfrecord-0000{number}-of-00003", map(record, range(4)))
    with pytest.raises(InputError, match="2 of its 3 shards are there"):
        count(tmp_path / "data", tmp_path, frames=6)
    assert count(tmp_path / "data/x*", tmp_path, frames=6) == 8


def test_a_misspelt_recording_feature_does_not_fall_back_to_the_tail(tmp_path):
    data = write(tmp_path / "a.tfrecord", [record(seed, take=str(seed % 3)) for seed in range(9)])
    with pytest.raises(InputError, match=r"has no feature 'tape' \(data\.recording_feature\)"):
        count(data, tmp_path, frames=6, recording_feature="tape")


def test_prepare_redoes_a_shard_with_a_damaged_record_and_ignores_litter(out):
    whole = (out / "a.tfrecord").read_bytes()
    (out / "a.tfrecord").write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    (out / "._a.tfrecord").write_bytes(b"from macOS")
    assert again(out)["reused"] == 4
    assert (out / "a.tfrecord").read_bytes() == whole


def test_drum_notes_are_counted_in_shards_that_were_done_before(tmp_path):
    write_pair(tmp_path / "raw/a")
    mido.MidiFile(tracks=[mido.MidiTrack([mido.Message("note_on", channel=9)])]).save(tmp_path / "raw/a.mid")
    assert [again(tmp_path / "out") for _ in range(2)][1] == {
        "recordings": 1,
        "segments": EACH,
        "reused": 1,
        "drum_notes": 1,
    }


@pytest.mark.parametrize(("pattern", "recordings"), [("a.wav", 1), ("*/*.wav", 3)])
def test_the_midi_files_of_one_recording_or_a_glob_are_found_beside_them(out, tmp_path, pattern, recordings):
    assert prepare_seq2seq(tmp_path / "raw" / pattern, tmp_path / "some", **OPTIONS)["recordings"] == recordings
    for shard in (tmp_path / "some").rglob("*.tfrecord"):
        assert shard.read_bytes() == (out / shard.relative_to(tmp_path / "some")).read_bytes()


def test_names_pair_however_their_accents_are_spelt(tmp_path):
    write_pair(tmp_path / "raw/Étude")
    (tmp_path / "raw/Étude.mid").rename(tmp_path / "raw" / unicodedata.normalize("NFD", "Étude.mid"))
    assert again(tmp_path / "out")["recordings"] == 1


def test_a_midi_time_beyond_any_float_is_refused(tmp_path):
    track = b"\xff" * 200 + b"\x00\x90\x3c\x40"
    (tmp_path / "a.mid").write_bytes(b"MThd\0\0\0\6\0\0\0\1\0\x60MTrk" + len(track).to_bytes(4) + track)
    with pytest.raises(InputError, match="not readable as MIDI"):
        midi.read_notes(str(tmp_path / "a.mid"))


def test_an_mp3_file_is_read_to_its_end_or_refused(tmp_path):
    path, noise = tmp_path / "a.mp3", np.random.default_rng(0).uniform(-0.5, 0.5, 10_000)
    soundfile.write(path, np.concatenate([noise, 0.3 * np.sin(np.arange(470_000) / 9)]), 48_000)
    content = path.read_bytes()
    for tag in (b"", b"APETAGEX" + bytes(50_000)):
        path.write_bytes(content + tag)
        assert len(audio.read_sound(str(path))) == 10 * audio.RATE
    path.write_bytes(content[content.index(b"\xff\xfb", 100) :])  # without the frame that states the length
    with pytest.raises(InputError, match=r"a\.mp3: .*decoding stops after"):
        audio.read_sound(str(path))
