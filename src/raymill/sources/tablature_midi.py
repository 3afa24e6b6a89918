"""Tablature as a MIDI file, with a track for each instrument."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise, takewhile
from typing import Any

from raymill.errors import needs_extra
from raymill.sources import tablature
from raymill.sources.songs import END, MEASURE
from raymill.sources.tablature import DRUMS, PARAMETERS, STRINGS, Role

_TICKS_PER_BEAT = 960  # DadaGP's own
_DRUM_CHANNEL = 9
# General MIDI's, from 0.
_PROGRAMS = {"distorted": 30, "clean": 27, "bass": 33, "leads": 0, "pads": 48, DRUMS: 0}
_VELOCITY = 95
_VELOCITIES = {"ghost_note": 60, "dead": 40, "palm_mute": 80, "accentuated_note": 110, "heavy_accentuated_note": 125}
_SLOWEST = 4  # beats a minute that MIDI can state


@dataclass
class _Note:
    pitch: int
    start: int
    stop: int
    velocity: int


class _Score:
    """A note lasts until its instrument's next note or rest, or to the end of its measure. A tie lengthens it."""

    def __init__(self, events: Sequence[str]) -> None:
        self.now, self.downtune = 0, 0
        self.notes = defaultdict[str, list[_Note]](list)
        self.tempos, self.measures = dict[int, int](), list[int]()
        self._sounding: dict[str, tuple[int, list[_Note]]] = {}  # each instrument's last beat, and its notes
        self._last_on: dict[Role, _Note] = {}
        parsed = list(tablature.parse(events))
        for at, (role, value) in enumerate(parsed):
            if role.kind == "wait":
                self.now += value
            elif role.kind == "downtune":
                self.downtune = value
            elif (role.kind == "tempo" or role.name == "tempo_change") and value >= _SLOWEST:
                self.tempos[self.now] = value
            elif role.kind in (MEASURE, END):
                self.measures.append(self.now)
                for name in list(self._sounding):
                    self._begin_beat(name)
            elif role.kind in ("note", "rest"):
                self._begin_beat(role.name)
                if role.kind == "note":
                    self._play(role, value, _effects(parsed, at + 1))

    def _begin_beat(self, name: str) -> None:
        began, notes = self._sounding.get(name, (-1, []))
        if began < self.now:
            for note in notes:
                note.stop = self.now
            self._sounding[name] = self.now, []

    def _play(self, role: Role, fret: int, effects: set[str]) -> None:
        pitch = role.place if role.name == DRUMS else STRINGS[role.name][role.place - 1] + fret + self.downtune
        while not 0 <= pitch < 128:  # only in a prompt
            pitch += 12 if pitch < 0 else -12
        note = self._last_on.get(role)
        if not (note and "tie" in effects and (note.pitch, note.stop) == (pitch, self.now)):
            velocity = next((value for name, value in _VELOCITIES.items() if name in effects), _VELOCITY)
            self.notes[role.name].append(note := _Note(pitch, self.now, self.now, velocity))
        self._last_on[role] = note
        self._sounding[role.name][1].append(note)


def _effects(events: Sequence[tablature.Event], start: int) -> set[str]:
    """The effects of the note before `start`."""
    roles = takewhile(
        lambda role: role.kind in ("nfx", *PARAMETERS), (events[at].role for at in range(start, len(events)))
    )
    return {role.name for role in roles}


def _signature(ticks: int) -> dict[str, int]:
    """Tablature has no time signatures, only the lengths of its measures."""
    for unit in (4, 8, 16, 32):
        count, left = divmod(ticks * unit, 4 * _TICKS_PER_BEAT)
        if 0 < count < 256 and not left:
            return {"numerator": count, "denominator": unit}
    return {}


def _track(mido: Any, timed: list[tuple[int, Any]], end: int) -> Any:
    timed = [*sorted(timed, key=lambda each: each[0]), (end, mido.MetaMessage("end_of_track"))]
    now = 0
    for tick, message in timed:
        message.time, now = tick - now, tick
    return mido.MidiTrack(message for _, message in timed)


def to_midi(events: Sequence[str]) -> bytes:
    """A whole song, with each measure played once."""
    with needs_extra("audio"):
        import mido
    score = _Score(events)
    timed = [(tick, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm))) for tick, bpm in score.tempos.items()]
    for _, same in groupby(pairwise(score.measures), lambda measure: measure[1] - measure[0]):
        start, stop = next(same)
        if signature := _signature(stop - start):
            timed.append((start, mido.MetaMessage("time_signature", **signature)))
    tracks = [_track(mido, timed, score.now)]
    for name, notes in score.notes.items():
        channel = _DRUM_CHANNEL if name == DRUMS else list(STRINGS).index(name)
        message = partial(mido.Message, channel=channel)
        timed = [(0, mido.MetaMessage("track_name", name=name))]
        timed += [(0, message("program_change", program=_PROGRAMS[name.rstrip("012")]))]
        notes = [note for note in notes if note.stop > note.start]
        # At one tick, notes end before others begin.
        timed += [(note.stop, message("note_off", note=note.pitch)) for note in notes]
        timed += [(note.start, message("note_on", note=note.pitch, velocity=note.velocity)) for note in notes]
        tracks.append(_track(mido, timed, score.now))
    content = io.BytesIO()
    mido.MidiFile(ticks_per_beat=_TICKS_PER_BEAT, tracks=tracks).save(file=content)
    return content.getvalue()
