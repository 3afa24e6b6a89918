"""`raymill generate`: audio files to MIDI files, or records to tokens."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, chain

import numpy as np

from raymill import storage
from raymill.config.seq2seq import Generate
from raymill.data.files import DataFile, find_files
from raymill.data.records import find_record_files
from raymill.errors import InputError, blame, notify
from raymill.formats import tfexample, tfrecord
from raymill.models.t5 import decoding
from raymill.models.t5.model import Transcriber
from raymill.sources.frames import audio, events, midi, notes
from raymill.sources.frames.layout import Decoder, FrameLayout


def _in_groups(model: Transcriber, segments: Iterator[np.ndarray], settings: Generate) -> Iterator[list[int]]:
    for group in batched(segments, decoding.group_size(settings)):
        yield from decoding.transcribe(model, np.stack(group), settings)


def sound_settings(known: audio.Spectrogram | None, layout: FrameLayout, keys: Generate) -> audio.Spectrogram | None:
    """How to compute the model's frames from sound: as the keys say, or else as is known."""
    fft = keys.n_fft or (audio.FFT if layout.features == "log_cqt" else None)
    if keys.sample_rate and keys.hop_length and fft:
        return audio.Spectrogram(keys.sample_rate, keys.hop_length, fft)
    return known


def transcribe(
    model: Transcriber, segments: Iterator[np.ndarray], settings: Generate, frame_rate: float = notes.FRAME_RATE
) -> np.ndarray:
    """The notes of a whole recording."""
    frames, found = model.layout.frames, _in_groups(model, segments, settings)
    if model.layout.whole_notes:
        return events.to_notes(found, frames, frame_rate)
    onsets = [np.add(notes.from_tokens(tokens, frames), (number * frames, 0)) for number, tokens in enumerate(found)]
    return notes.from_onsets(np.concatenate(onsets), settings.note_seconds, settings.velocity, frame_rate)


def _targets(files: Sequence[DataFile], output: str | None) -> list[str]:
    if output and output.lower().endswith(midi.SUFFIXES):
        if len(files) > 1:
            raise InputError(f"--output: for {len(files)} recordings, name a folder")
        return [output]
    if output and storage.is_file(output):
        raise InputError(f"--output: {output} is neither a folder nor a MIDI file")
    targets = [storage.join(output or storage.resolve("."), f"{file.name.rpartition('.')[0]}.mid") for file in files]
    for target, count in Counter(targets).items():
        if count > 1:
            raise InputError(f"{count} recordings would be written to {target}; transcribe them into different folders")
        # A recording's own MIDI file has the same name.
        if storage.exists(target):
            raise InputError(f"{target} exists; choose another --output")
    return targets


def takes_audio(model: Transcriber) -> bool:
    """Whether its frames can be computed from sound, and its tokens are notes."""
    return model.layout.features != "plain" and not model.layout.vocab_size


def to_midi_files(model: Transcriber, inputs: Sequence[str], output: str | None, settings: Generate) -> Iterator[str]:
    if not takes_audio(model):
        raise InputError("this model is not for sound and piano notes; name TFRecord files, and it prints their tokens")
    partly = (settings.sample_rate or settings.hop_length or settings.n_fft) is not None
    if not (sound := sound_settings(None if partly else model.sound, model.layout, settings)):
        raise InputError(
            "say how the frames of this model's records were computed, with all of generate.sample_rate, "
            f"generate.hop_length and generate.n_fft; `prepare` uses {audio.RATE}, {audio.HOP} and {audio.FFT}"
        )
    files = [file for path in inputs for file in find_files(storage.resolve(path), audio.SUFFIXES)]
    for file, target in zip(files, _targets(files, output), strict=True):
        samples = audio.read_sound(file.location, sound.sample_rate, notify)
        segments = chain.from_iterable(audio.segments(samples, model.layout, settings=sound))
        heard = transcribe(model, segments, settings, sound.sample_rate / sound.hop)
        storage.write_bytes(target, midi.to_midi(heard))
        yield f"{target}: {len(heard):,} notes"


def _frames(location: str, decoder: Decoder) -> Iterator[np.ndarray]:
    for number, content in enumerate(tfrecord.read_records(location), 1):
        with blame(f"{location}: record {number}"):
            frames = decoder.frames(tfexample.decode(content))
        yield frames


def to_tokens(model: Transcriber, inputs: Sequence[str], decoder: Decoder, settings: Generate) -> Iterator[str]:
    """A line of JSON for each record."""
    for file in [file for path in inputs for file in find_record_files(storage.resolve(path))]:
        for number, tokens in enumerate(_in_groups(model, _frames(file.location, decoder), settings), 1):
            yield json.dumps({"file": file.name, "record": number, "tokens": tokens})
