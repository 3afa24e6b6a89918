"""One recording, as sound and onsets, to one TFRecord shard."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from raymill import storage
from raymill.data.files import DataFile
from raymill.data.fingerprints import digest, fingerprint
from raymill.errors import InputError
from raymill.formats import tfexample, tfrecord
from raymill.formats.tfrecord_index import locate_records
from raymill.recipes.seq2seq import audio, midi, notes
from raymill.recipes.seq2seq.layout import DESCRIPTION, SEGMENTS, SOURCE, Layout

_DRUM_NOTES = "drum_notes"


@dataclass(frozen=True)
class Recording:
    name: str
    sound: DataFile
    score: DataFile


@dataclass(frozen=True)
class Outcome:
    segments: int = 0
    reused: bool = False
    drum_notes: int = 0
    problem: str | None = None


def examples(
    name: str, samples: np.ndarray, onsets: np.ndarray, layout: Layout, **more: tfexample.Value
) -> Iterator[bytes]:
    """A record for each segment, the silent ones too."""
    onsets = onsets[np.argsort(onsets[:, 0], kind="stable")]
    count = max(audio.count_segments(samples, layout.frames), onsets[:, 0].max(initial=0) // layout.frames + 1)
    parts = np.split(onsets, np.searchsorted(onsets[:, 0], np.arange(1, count) * layout.frames))
    shared: dict[str, tfexample.Value] = {DESCRIPTION: layout.as_json(), SEGMENTS: np.array([count]), **more}
    frames = (segment for block in audio.segments(samples, layout, count) for segment in block)
    for number, (segment, part) in enumerate(zip(frames, parts, strict=True)):
        labels = notes.to_tokens(part - (number * layout.frames, 0))
        own = {"inputs_embeds": segment.astype("<f4").tobytes(), "labels": labels, "recording": name}
        yield tfexample.encode(shared | own)


def _finished(shard: str, source: str) -> Outcome | None:
    """What a shard holds, if it was made from this source and all of it is there and undamaged."""
    with suppress(InputError, StopIteration, LookupError), closing(tfrecord.read_records(shard)) as records:
        first = tfexample.decode(next(records))
        if first[SOURCE][0] == source.encode() and first[SEGMENTS][0] == (count := 1 + sum(1 for _ in records)):
            return Outcome(count, reused=True, drum_notes=int(first[_DRUM_NOTES][0]))
    return None


def is_foreign(shard: str) -> bool:
    """Whether a file begins with a sound record that `prepare` did not write."""
    with suppress(InputError, StopIteration), closing(tfrecord.read_records(shard)) as records:
        content = next(records)
        with suppress(InputError):
            return DESCRIPTION not in tfexample.decode(content)
        return True
    return False


def _write(recording: Recording, layout: Layout, shard: str) -> Outcome:
    source = digest((fingerprint([recording.sound, recording.score]), layout.as_json()))
    if outcome := _finished(shard, source):
        return outcome
    (onsets, drums), samples = midi.read_onsets(recording.score.location), audio.read_sound(recording.sound.location)
    last, seconds = onsets[:, 0].max(initial=0) / audio.FRAME_RATE, len(samples) / audio.RATE
    if last > seconds + notes.TOLERANCE / audio.FRAME_RATE:
        raise InputError(
            f"{recording.score.location}: has a note at {last:.2f} s, and {recording.sound.name} has {seconds:.2f} s"
        )
    origin: dict[str, tfexample.Value] = {SOURCE: source, _DRUM_NOTES: np.array([drums])}
    with storage.open_output(shard) as file:
        tfrecord.write_records(file, examples(recording.name, samples, onsets, layout, **origin))
    return Outcome(len(locate_records(shard)[1]), drum_notes=drums)


def write_shard(recording: Recording, layout: Layout, shard: str) -> Outcome:
    """A bad recording does not stop the others."""
    try:
        return _write(recording, layout, shard)
    except InputError as error:
        return Outcome(problem=str(error))
