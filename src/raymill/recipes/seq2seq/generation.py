"""`raymill generate`: audio files to MIDI files, or records to tokens."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, chain

import numpy as np

from raymill import storage
from raymill.data.files import DataFile, find_files
from raymill.data.records import find_record_files
from raymill.errors import InputError, blame
from raymill.formats import tfexample, tfrecord
from raymill.recipes.seq2seq import audio, decoding, midi, notes
from raymill.recipes.seq2seq.layout import Decoder
from raymill.recipes.seq2seq.model import Transcriber
from raymill.recipes.seq2seq.settings import Generate


def _in_groups(model: Transcriber, segments: Iterator[np.ndarray], settings: Generate) -> Iterator[list[int]]:
    for group in batched(segments, decoding.group_size(settings)):
        yield from decoding.transcribe(model, np.stack(group), settings)


def transcribe_sound(model: Transcriber, samples: np.ndarray, settings: Generate) -> np.ndarray:
    """Rows of (frame, pitch)."""
    frames, segments = model.layout.frames, chain.from_iterable(audio.segments(samples, model.layout))
    found = enumerate(_in_groups(model, segments, settings))
    return np.concatenate([np.add(notes.from_tokens(tokens, frames), (number * frames, 0)) for number, tokens in found])


def _targets(files: Sequence[DataFile], output: str | None) -> list[str]:
    if output and output.lower().endswith(midi.SUFFIXES):
        if len(files) > 1:
            raise InputError(f"--output: for {len(files)} recordings, name a folder")
        return [output]
    if output and storage.exists(output) and not storage.is_folder(output):
        raise InputError(f"--output: {output} is neither a folder nor a MIDI file")
    targets = [storage.join(output or storage.resolve("."), f"{file.name.rpartition('.')[0]}.mid") for file in files]
    for target, count in Counter(targets).items():
        if count > 1:
            raise InputError(f"{count} recordings would be written to {target}; transcribe them into different folders")
        # A recording's own MIDI file has the same name.
        if storage.exists(target):
            raise InputError(f"{target} exists; choose another --output")
    return targets


def hears(model: Transcriber) -> bool:
    """Whether its frames can be computed from sound, and its tokens are notes."""
    return model.layout.features != "plain" and not model.layout.vocab_size


def to_midi_files(model: Transcriber, inputs: Sequence[str], output: str | None, settings: Generate) -> Iterator[str]:
    if not hears(model):
        raise InputError("this model is not for sound and piano notes; name TFRecord files, and it prints their tokens")
    files = [file for path in inputs for file in find_files(storage.resolve(path), audio.SUFFIXES)]
    for file, target in zip(files, _targets(files, output), strict=True):
        onsets = transcribe_sound(model, audio.read_sound(file.location), settings)
        storage.write_bytes(target, midi.to_midi(onsets, settings.note_seconds, settings.velocity))
        yield f"{target}: {len(onsets):,} notes"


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
