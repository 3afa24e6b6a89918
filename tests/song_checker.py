"""Reads DadaGP's songs and compares them with MIDI files, with nothing from raymill.

python tests/song_checker.py SONG.txt...   checks each, and the .mid file beside it
"""

import re
import sys
from collections import Counter
from pathlib import Path

import mido

LETTERS = {
    "A": r"artist:\S+",
    "D": r"downtune:-?\d+",
    "T": r"tempo:[1-9]\d*",
    "S": "start",
    "M": "new_measure",
    "m": r"measure:(repeat_open|(triplet_feel|repeat_close|repeat_alternative):\d+)",
    "N": r"(distorted[012]|clean[01]|leads|pads):note:s[1-7]:f-?\d+|bass:note:s[1-6]:f-?\d+|drums:note:\d+",
    "R": r"(distorted[012]|clean[01]|leads|pads|bass|drums):rest",
    "b": r"nfx:bend:type\d",
    "g": r"nfx:grace:fret-?\d+",
    "t": r"nfx:trill:fret\d+",
    "n": r"nfx:(tie|dead|let_ring|palm_mute|hammer|ghost_note|vibrato|staccato|(heavy_)?accentuated_note|slide:-?\d"
    r"|harmonic:\d(:pitch\d+:octave\d|:fret\d+)?|tremoloPicking:duration\d+)",
    "w": r"bfx:tremolo_bar:type\d+",
    "x": r"bfx:(vibrato|fade_in|has_rasgueado|tempo_interpolation|stroke:\d:\d+|(pick_stroke|slap_effect):\d"
    r"|tempo_change:[1-9]\d*)",
    "v": r"param:val-?\d+:vib[01]",
    "d": r"param:dur\d+",
    "p": r"param:duration\d+:dead[01]:beat[01]:transition\d",
    "q": r"param:duration\d+",
    "W": r"wait:[1-9]\d*",
    "E": "end",
}
SONG = re.compile(r"ADTS(Mm*(((N(n|b(d?v)+|gp|tq)*|R)(x|w(d?v)+)*)*W)+)+E")
NAMES = "C C# D D# E F F# G G# A A# B"
TUNINGS = {"bass": "C3 G2 D2 A1 E1 B0", "guitar": "E4 B3 G3 D3 A2 E2 B1"}


def check(events):
    """Raises unless the song is well formed."""
    letters = "".join(next((key for key, form in LETTERS.items() if re.fullmatch(form, e)), "?") for e in events)
    assert SONG.fullmatch(letters), f"out of order: {letters}"
    for beat in re.split(r" wait:\d+", " ".join(events)):
        places = Counter(re.findall(r"(\w+):(rest|note:s?\d+)", beat))
        assert max(places.values(), default=1) == 1, f"a string is struck twice: {beat}"
        resting = {name for name, place in places if place == "rest"}
        assert not [name for name, place in places if name in resting and place != "rest"], f"plays in a rest: {beat}"


def pitch_of(event, downtune):
    name, _, *numbers = event.split(":")
    if name == "drums":
        return int(numbers[0])
    letter, octave = TUNINGS.get(name, TUNINGS["guitar"]).split()[int(numbers[0][1:]) - 1]
    return NAMES.split().index(letter) + 12 * (int(octave) + 1) + int(numbers[1][1:]) + downtune


def notes_of(events):
    """Each note's instrument, pitch, and start and end in seconds."""
    times, seconds, tempo, notes, last = [], 0.0, None, [], {}
    for event in events:
        times.append(seconds)
        if re.match("tempo:|bfx:tempo_change", event):
            tempo = int(event.split(":")[-1])
        seconds += int(event[5:]) / 960 * 60 / tempo if event.startswith("wait") else 0
    for at, event in enumerate(events):
        if ":note:" in event:
            name, string, pitch = event.split(":")[0], event.split(":f")[0], pitch_of(event, int(events[1][9:]))
            stops = (n for n in range(at, len(events)) if re.match(f"{name}:|new_measure|end", events[n]))
            stop = next(times[n] for n in stops if times[n] > times[at])
            tied = re.match(r"((nfx|param):\S+ )*?nfx:tie ", " ".join(events[at + 1 : at + 99]))
            if tied and string in last and last[string][1::2] == [pitch, times[at]]:
                last[string][3] = stop
            else:
                last[string] = [name, pitch, times[at], stop]
                notes.append(last[string])
    return notes


def compare(events, midi_file):
    """Raises unless the file strikes and releases just the song's notes, each within a millisecond. Counts them."""
    song, seconds, heard = mido.MidiFile(midi_file), 0.0, []
    names = {m.channel: track.name for track in song.tracks for m in track if m.type == "note_on"}
    assert all((channel == 9) == (name == "drums") for channel, name in names.items())
    for message in song:
        seconds += message.time
        if message.type in ("note_on", "note_off"):
            heard.append((names[message.channel], message.note, message.type, seconds))
    wanted = [
        (n, p, kind, t)
        for n, p, *ends in notes_of(events)
        for kind, t in zip(("note_on", "note_off"), ends, strict=True)
    ]
    for ours, theirs in zip(sorted(heard), sorted(wanted), strict=True):
        assert ours[:3] == theirs[:3] and abs(ours[3] - theirs[3]) < 1e-3, (ours, theirs)
    return len(wanted) // 2


if __name__ == "__main__":
    count = 0
    for file in map(Path, sys.argv[1:]):
        check(song := file.read_text().split())
        count += compare(song, file.with_suffix(".mid"))
    print(f"{len(sys.argv) - 1} songs are well formed, and their MIDI files have their {count:,} notes")
