"""MIDI files as notes, and notes as MIDI files."""

import io
import math
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np

from raymill import storage
from raymill.errors import InputError, blame, needs_extra
from raymill.sources.frames.notes import KEYS, LOWEST_PITCH, as_notes

SUFFIXES = (".mid", ".midi")
MAX_BYTES = 16 << 20
_DRUMS = 9
# At the default of two beats a second, a tick is a millisecond.
_DEFAULT_BPM, _TICKS_PER_BEAT = 120, 500
_SET_TEMPO = 0x51
_SUSTAIN, _PRESSED = 64, 64  # the pedal's controller, and the least value at which it is down
_PATCHING = threading.Lock()  # two threads that patched mido at once would leave it patched
_SHORTEST = 0.001  # mir_eval refuses a note without length


def _parse(mido: Any, content: bytes) -> Any:
    """mido refuses unknown chunks and odd key signatures, and loses the time before an unknown meta event."""
    chunks, at = [], 0
    while at < len(content):
        start, at = at, at + 8 + int.from_bytes(content[at + 4 : at + 8])
        chunks += [content[start:at]] * (not start or content.startswith(b"MTrk", start))
    build = mido.midifiles.meta.build_meta_message

    def only_tempo(kind: int, data: list[int], delta: int = 0) -> Any:
        return build(kind, data, delta) if kind == _SET_TEMPO else mido.MetaMessage("text", time=delta)

    with _PATCHING, mock.patch("mido.midifiles.midifiles.build_meta_message", only_tempo):
        return mido.MidiFile(file=io.BytesIO(b"".join(chunks)), clip=True)


@dataclass
class _Channel:
    """One instrument's keys and sustain pedal."""

    played: list[list[float]] = field(default_factory=list)  # as rows of notes, which end when their key rises
    down: dict[int, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    pedal: list[tuple[float, bool]] = field(default_factory=list)  # (time, whether it is lifted)

    def strike(self, now: float, pitch: int, velocity: int) -> None:
        self.played.append([now, math.inf, pitch, velocity])
        self.down[pitch].append(self.played[-1])

    def release(self, now: float, pitch: int) -> None:
        # Some files strike a key again before they release it at the same tick. That ends only the earlier note.
        ended = [note for note in self.down[pitch] if note[0] < now] or self.down[pitch]
        self.down[pitch] = self.down[pitch][len(ended) :]
        for note in ended:
            note[1] = now

    def sounding(self, last: float) -> Iterator[tuple[float, ...]]:
        """A note whose key rises under the pedal lasts until the pedal does, or the key is struck under it again."""
        pedal = sorted(self.pedal)
        lifts = [*(time for time, lifted in pedal if lifted), math.inf]

        def is_pressed(time: float) -> bool:
            return bool(count := bisect_right(pedal, (time, True))) and not pedal[count - 1][1]

        next_strike = dict[float, float]()
        for start, end, pitch, velocity in reversed(self.played):
            end = min(lifts[bisect_right(lifts, end)] if end < last and is_pressed(end) else end, last)
            if (limit := next_strike.get(pitch, math.inf)) > start:
                yield start, max(min(end, limit), start + _SHORTEST), pitch, velocity
            if is_pressed(start):
                next_strike[pitch] = start


def _timed(song: Any) -> Iterator[tuple[float, Any]]:
    """Each message with its time, to the bit as pretty_midi has it: that decides a note at the edge of a tolerance."""
    if song.type == 2:
        raise InputError("its tracks are separate pieces (type 2)")
    began, ticks, tick = 0.0, 0, 60 / (_DEFAULT_BPM * song.ticks_per_beat)  # since the last change of tempo
    for message in song.merged_track:
        ticks += message.time
        yield (now := began + tick * ticks), message
        if message.type == "set_tempo" and (new := 60 / (6e7 / message.tempo * song.ticks_per_beat)) != tick:
            began, ticks, tick = now, 0, new


def read_notes(location: str) -> tuple[np.ndarray, int]:
    """The notes of all tracks as they sound, and the count of drum notes, which are left out."""
    with needs_extra("audio"):
        import mido
    if (size := storage.stat(location).size) > MAX_BYTES:
        raise InputError(f"{location}: has {size:,} bytes, and a MIDI file may have {MAX_BYTES:,}")
    content, channels, last = storage.read_bytes(location), defaultdict[int, _Channel](_Channel), 0.0
    causes = (OSError, ValueError, LookupError, TypeError, ArithmeticError)
    with blame(f"{location}: not readable as MIDI", *causes):
        try:
            song = _parse(mido, content)
        except EOFError:
            raise InputError("it ends too early") from None
        if song.ticks_per_beat <= 0:
            raise InputError("its time is not counted in beats")
        for now, message in _timed(song):
            if message.type == "note_on" and message.velocity:
                channels[message.channel].strike(now, message.note, message.velocity)
            elif message.type in ("note_on", "note_off"):
                channels[message.channel].release(now, message.note)
            elif message.is_cc(_SUSTAIN):
                channels[message.channel].pedal.append((now, message.value < _PRESSED))
            else:
                continue
            last = now
    drums = len(channels.pop(_DRUMS, _Channel()).played)
    notes = as_notes(note for channel in channels.values() for note in channel.sounding(last))
    for start, _, pitch, _ in notes.tolist():
        if not LOWEST_PITCH <= pitch < LOWEST_PITCH + KEYS:
            raise InputError(f"{location}: the note at {start:.2f} s has pitch {pitch:.0f}, and a piano has 21 to 108")
    return notes, drums


def to_midi(notes: np.ndarray) -> bytes:
    with needs_extra("audio"):
        import mido
    events = []
    for start, end, pitch, velocity in np.rint(notes * (1000, 1000, 1, 1)).astype(np.int64).tolist():
        events += [(start, velocity, pitch), (end, 0, pitch)] * (end > start)
    track, now = mido.MidiTrack(), 0
    for tick, velocity, pitch in sorted(events):
        track.append(
            mido.Message("note_on" if velocity else "note_off", note=pitch, velocity=velocity, time=tick - now)
        )
        now = tick
    content = io.BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=_TICKS_PER_BEAT, tracks=[track]).save(file=content)
    return content.getvalue()
