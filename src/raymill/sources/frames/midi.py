"""MIDI files as onsets, and onsets as MIDI files."""

import io
from typing import Any
from unittest import mock

import numpy as np

from raymill import storage
from raymill.errors import InputError, blame, needs_extra
from raymill.sources.frames.notes import FRAME_RATE, KEYS, LOWEST_PITCH

SUFFIXES = (".mid", ".midi")
MAX_BYTES = 16 << 20
_DRUMS = 9
# At the default of two beats a second, a tick is a millisecond.
_TICKS_PER_BEAT = 500
_SET_TEMPO = 0x51


def _parse(mido: Any, content: bytes) -> Any:
    """mido refuses unknown chunks and odd key signatures, and loses the time before an unknown meta event."""
    chunks, at = [], 0
    while at < len(content):
        start, at = at, at + 8 + int.from_bytes(content[at + 4 : at + 8])
        chunks += [content[start:at]] * (not start or content.startswith(b"MTrk", start))
    build = mido.midifiles.meta.build_meta_message

    def only_tempo(kind: int, data: list[int], delta: int = 0) -> Any:
        return build(kind, data, delta) if kind == _SET_TEMPO else mido.MetaMessage("text", time=delta)

    with mock.patch("mido.midifiles.midifiles.build_meta_message", only_tempo):
        return mido.MidiFile(file=io.BytesIO(b"".join(chunks)), clip=True)


def read_onsets(location: str) -> tuple[np.ndarray, int]:
    """Pairs of (frame, pitch) over all tracks, and the count of drum notes, which are left out."""
    with needs_extra("audio"):
        import mido
    if (size := storage.stat(location).size) > MAX_BYTES:
        raise InputError(f"{location}: has {size:,} bytes, and a MIDI file may have {MAX_BYTES:,}")
    content, onsets, drums, seconds = storage.read_bytes(location), [], 0, 0.0
    causes = (OSError, ValueError, LookupError, TypeError, OverflowError)
    with blame(f"{location}: not readable as MIDI", *causes):
        try:
            song = _parse(mido, content)
        except EOFError:
            raise InputError("it ends too early") from None
        if song.ticks_per_beat <= 0:
            raise InputError("its time is not counted in beats")
        for message in song:
            seconds += message.time
            if message.type == "note_on" and message.velocity:
                drums += message.channel == _DRUMS
                onsets += [(seconds, message.note)] * (message.channel != _DRUMS)
    for seconds, pitch in onsets:
        if not LOWEST_PITCH <= pitch < LOWEST_PITCH + KEYS:
            raise InputError(f"{location}: the note at {seconds:.2f} s has pitch {pitch}, and a piano has 21 to 108")
    frames = [(min(round(seconds * FRAME_RATE), 1 << 60), pitch) for seconds, pitch in onsets]
    return np.array(frames, np.int64).reshape(-1, 2), drums


def to_midi(onsets: np.ndarray, note_seconds: float, velocity: int, frame_rate: float = FRAME_RATE) -> bytes:
    """A note for each pair of (frame, pitch). It ends early where its key is struck again."""
    with needs_extra("audio"):
        import mido
    events, next_strike = [], dict[int, int]()
    for frame, pitch in sorted(set(map(tuple, onsets.tolist())), reverse=True):
        start = round(frame * 1000 / frame_rate)
        stop = start + round(note_seconds * 1000)
        events += [(start, velocity, pitch), (min(stop, next_strike.get(pitch, stop)), 0, pitch)]
        next_strike[pitch] = start
    track, now = mido.MidiTrack(), 0
    for tick, strength, pitch in sorted(events):
        track.append(
            mido.Message("note_on" if strength else "note_off", note=pitch, velocity=strength, time=tick - now)
        )
        now = tick
    content = io.BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=_TICKS_PER_BEAT, tracks=[track]).save(file=content)
    return content.getvalue()
