"""Songs are well formed whatever the model has learnt, and their MIDI files say what their events say."""

import io
import json
import shutil
from pathlib import Path

import mido
import pytest
import song_checker

import raymill
from raymill.demos import lora as demo
from raymill.sources.tablature_midi import to_midi

HEADER = "artist:x downtune:-2 tempo:120 start"
ANY_TOKEN = ["generate.top_k=0", "generate.top_p=1"]


def trained(songs, run, *keys):
    model = {"name": "arch:gpt2", "overrides": {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 2048}}
    values = {"recipe": "lora", "output": str(run), "data": {"path": str(songs)}, "model": model}
    raymill.train(values, ["train.max_steps=1", "train.batch_size=2", "generate.length=1", "scale.device=cpu", *keys])
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Models that have learnt nothing, so that only the constraint makes songs."""
    songs = demo.write_songs((folder := tmp_path_factory.mktemp("tablature")) / "songs", 10, measures=1)
    return {
        "bytes": trained(songs, folder / "bytes"),
        "events": trained(songs, folder / "events", "data.extend_tokenizer=true"),
        "sliding": trained(songs, folder / "sliding", "model.overrides.n_positions=140", "data.max_length=140"),
    }


@pytest.mark.parametrize(("kind", "takes", "length"), [("bytes", 16, 400), ("events", 30, 60), ("sliding", 1, 120)])
def test_every_song_is_well_formed_and_its_midi_has_its_notes(runs, kind, takes, length, tmp_path):
    keys = [*ANY_TOKEN, f"generate.takes={takes}", f"generate.length={length}"]
    texts, files = (raymill.generate(runs[kind], ["artist:x"], keys, output=tmp_path / n) for n in ("s.txt", "s.mid"))
    songs = [Path(text).read_text().split() for text in texts]
    assert len(set(map(tuple, songs))) == takes
    for song, file in zip(songs, files, strict=True):
        song_checker.check(song)
        assert song_checker.compare(song, file)


@pytest.mark.parametrize(
    "song",
    ["new_measure nfx:tie wait:1", "new_measure bass:rest", "new_measure drums:note:3 drums:note:3 wait:1", "wait:1"],
)
def test_the_checker_finds_faults(song):
    with pytest.raises(AssertionError):
        song_checker.check(f"{HEADER} {song} end".split())


def test_pitches_ties_and_a_change_of_tempo():
    body = (
        "new_measure clean0:note:s6:f-2 clean0:note:s1:f3 bass:note:s5:f0 drums:note:36 wait:960 clean0:rest wait:1920 "
        "new_measure bass:note:s5:f0 nfx:tie bfx:tempo_change:60 wait:512 wait:448 bass:note:s5:f2 nfx:dead wait:2880"
    )
    song, now, begun, notes = mido.MidiFile(file=io.BytesIO(to_midi(f"{HEADER} {body} end".split()))), 0, {}, set()
    for message in song:
        now += message.time
        if message.type == "note_on":
            begun[message.channel, message.note] = now
        elif message.type == "note_off":
            notes.add((message.channel == 9, message.note, begun[message.channel, message.note], now))
    drum = True, 36, 0, 1.5
    assert notes == {(False, 36, 0, 0.5), (False, 65, 0, 0.5), (False, 26, 0, 2.5), (False, 28, 2.5, 5.5), drum}
    assert [(m.numerator, m.denominator) for m in song if m.type == "time_signature"] == [(3, 4), (4, 4)]


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "tempo:90",
        "new_measure bass:note:s4:f3 wait:960 new_measure",
        "leads:note:s1:f0 nfx:bend:type1",
        f"{HEADER} new_measure pads:note:s2:f1 nfx:grace:fret1",
        f"{HEADER} new_measure drums:note:3 wait:7 end",
    ],
)
@pytest.mark.parametrize("kind", ["bytes", "events"])
def test_any_beginning_is_kept_and_ended(runs, kind, prompt):
    (song,) = raymill.generate(runs[kind], [prompt], [*ANY_TOKEN, "generate.length=1"])
    song_checker.check(song.split())
    assert prompt.removesuffix(" end") in " ".join(song.split())


@pytest.mark.parametrize("artist", ["artist:x", "artist:the living end", "the band"])
def test_a_prompt_may_have_its_events_on_one_line(runs, artist, tmp_path):
    events = [artist, *HEADER.split()[1:], "new_measure", "bass:note:s4:f3", "wait:960"]
    (tmp_path / "intro.txt").write_text(" ".join(events))
    for song in raymill.generate(runs["events"], [str(tmp_path / "intro.txt"), " ".join(events)], ANY_TOKEN):
        assert song.splitlines()[: len(events)] == events


def test_a_mixture_writes_songs_like_its_first_to_a_file(tmp_path):
    (tmp_path / "a.txt").write_text(f"{HEADER} new_measure wait:1 end".replace(" ", "\n"))
    (tmp_path / "b.txt").write_text("new_measure\nharp:c\nend\n")
    (tmp_path / "c.jsonl").write_text('{"text": "some words"}\n')
    sources = json.dumps([str(tmp_path / name) for name in ("a.txt", "b.txt", "c.jsonl")])
    run = trained(tmp_path, tmp_path / "run", f"data.path={sources}", "data.val_fraction=0")
    (text,), (midi,) = (raymill.generate(run, [], ANY_TOKEN, output=tmp_path / name) for name in ("s.txt", "s.mid"))
    assert song_checker.compare(song := Path(text).read_text().split(), midi) and song[:4] == HEADER.split()


def test_a_song_ends_with_every_instrument_banned(runs):
    (song,) = raymill.generate(runs["events"], [], [*ANY_TOKEN, "generate.ban=bass,clean,distorted,drums"])
    song_checker.check(song.split())
    assert ":note:" not in song


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("new_measure banjo:note:s1:f0", "event 2, 'banjo:note:s1:f0', is not one of DadaGP's"),
        ("new_measure bass:note:s7:f0", "event 2, .* is not one of DadaGP's"),
        ("new_measure wait:960 nfx:tie", "event 3, 'nfx:tie': cannot follow 'wait:960'"),
        (f"{HEADER} new_measure wait:1 end new_measure", "event 7, 'end'"),
    ],
)
def test_a_bad_prompt_is_named(runs, prompt, message, tmp_path):
    (tmp_path / "intro.txt").write_text(prompt.replace(" ", "\r\n"))
    with pytest.raises(raymill.InputError, match=f"intro.txt: {message}"):
        raymill.generate(runs["events"], [str(tmp_path / "intro.txt")], output=tmp_path / "song.mid")
    assert not (tmp_path / "song.mid").exists()


def test_no_take_replaces_a_file(runs, tmp_path):
    (tmp_path / "song-2.mid").write_text("mine")
    with pytest.raises(raymill.InputError, match=r"song-2\.mid exists"):
        raymill.generate(runs["events"], [], ["generate.takes=2"], output=tmp_path / "song.mid")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def forget_the_kind(run):
    notes = run / "model/raymill.json"
    older = {name: value for name, value in json.loads(notes.read_text()).items() if name != "tablature"}
    notes.write_text(json.dumps(older).ljust(notes.stat().st_size))


def test_a_model_that_did_not_note_its_kind_of_events_is_constrained_too(runs, tmp_path):
    forget_the_kind(shutil.copytree(runs["events"], tmp_path / "run"))
    song_checker.check(raymill.generate(tmp_path / "run/model", [], ANY_TOKEN)[0].split())


def test_an_artists_name_may_have_spaces(tmp_path):
    (tmp_path / "song.txt").write_text("artist:the band\ndowntune:0\ntempo:90\nstart\nnew_measure\nwait:1\nend\n")
    (song,) = raymill.generate(trained(tmp_path / "song.txt", tmp_path / "run", "data.val_fraction=0"))
    assert song.startswith("artist:the band\n")
    song_checker.check(["artist:x", *song.splitlines()[1:]])


def test_events_of_another_kind_are_written_freely(tmp_path):
    (tmp_path / "songs").mkdir()
    for number in range(2):
        (tmp_path / f"songs/{number}.txt").write_text("new_measure\nharp:c\nwait:1\nharp:d\nend\n")
    run = trained(tmp_path / "songs", tmp_path / "run", "data.extend_tokenizer=true")
    songs = raymill.generate(run, ["harp:d"], [*ANY_TOKEN, "generate.length=9", "generate.takes=12"])
    assert "harp:c" in " ".join(songs)
    forget_the_kind(run)
    assert raymill.generate(run / "model", ["harp:d"])[0].startswith("harp:d")
    with pytest.raises(raymill.InputError, match=r"name a \.txt file"):
        raymill.generate(run, output=tmp_path / "song.mid")
