"""`raymill prepare seq2seq`: pairs of audio and MIDI files to TFRecord shards, one for each recording."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from raymill import storage
from raymill.data import files as data_files
from raymill.data.files import DataFile
from raymill.data.index import PARALLEL_FROM_BYTES, map_in_processes
from raymill.errors import BadRecords, InputError, blame, needs_extra
from raymill.formats.tfrecord import has_record_name
from raymill.recipes.seq2seq import audio, midi, shards
from raymill.recipes.seq2seq.corpus import UNFINISHED
from raymill.recipes.seq2seq.layout import Layout
from raymill.recipes.seq2seq.segments import DEFAULT_FRAMES
from raymill.recipes.seq2seq.settings import MAX_FRAMES
from raymill.recipes.seq2seq.shards import Recording

Location = str | os.PathLike[str]

_DEFAULT_BINS = {"log_mel": 512, "log_cqt": 264}


def _by_name(option: str, location: str, suffixes: tuple[str, ...]) -> dict[str, DataFile]:
    """The files by relative name, without extension or regard to case."""
    named: dict[str, list[DataFile]] = defaultdict(list)
    with blame(option):
        for file in data_files.find_files(location, suffixes):
            named[file.name.rpartition(".")[0].casefold()].append(file)
    for first, *others in named.values():
        if others:
            raise InputError(f"{first.location} and {others[0].location} are the same recording; keep one")
    return {name: first for name, (first,) in named.items()}


def _pairs(sounds_at: str, scores_at: str | None) -> list[Recording]:
    sounds = _by_name("--audio", sounds_at, audio.SUFFIXES)
    scores = _by_name("--midi" if scores_at else "--audio", scores_at or sounds_at, midi.SUFFIXES)
    lonely = [f"{file.location}: has no MIDI file of its name" for name, file in sounds.items() if name not in scores]
    lonely += [f"{file.location}: has no audio file of its name" for name, file in scores.items() if name not in sounds]
    if lonely:
        raise BadRecords(lonely)
    return [Recording(sound.name.rpartition(".")[0], sound, scores[name]) for name, sound in sounds.items()]


def _layout(features: str, frames: int, bins: int | None) -> Layout:
    if features not in _DEFAULT_BINS:
        raise InputError(f"--features: choose {' or '.join(_DEFAULT_BINS)}, not {features!r}")
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"--frames: should be 1 to {MAX_FRAMES:,}, not {frames}")
    layout = Layout(frames, _DEFAULT_BINS[features] if bins is None else bins, features)  # type: ignore[arg-type]
    with blame("--bins"):
        audio.check_layout(layout)
    return layout


def prepare_seq2seq(
    audio: Location,
    output: Location,
    midi: Location | None = None,
    *,
    features: str = "log_mel",
    frames: int = DEFAULT_FRAMES,
    bins: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, int]:
    """Writes the shards that are missing or out of date, and returns counts of what the folder then holds."""
    with needs_extra("audio"):
        import mido  # noqa: F401
        import soundfile  # noqa: F401
    layout, folder = _layout(features, frames, bins), storage.resolve(output)
    recordings = _pairs(storage.resolve(audio), None if midi is None else storage.resolve(midi))
    targets = [storage.join(folder, f"{recording.name}.tfrecord") for recording in recordings]
    if storage.exists(folder) and not storage.is_folder(folder):
        raise InputError(f"--output: {folder} is a file")
    present = {file.location for file in storage.list_files(folder) if has_record_name(file.location)}
    if strays := present - set(targets):
        raise InputError(f"--output: {min(strays)} is from none of these recordings, and would be trained on with them")
    marks = [storage.join(place, UNFINISHED) for place in {storage.parent(target) for target in targets}]
    for mark in marks:
        storage.write_bytes(mark, b"Run `raymill prepare seq2seq` again to finish this folder.\n")
    calls = [
        partial(shards.write_shard, item, layout, target) for item, target in zip(recordings, targets, strict=True)
    ]
    parallel = len(calls) > 1 and sum(recording.sound.size for recording in recordings) >= PARALLEL_FROM_BYTES
    outcomes = []
    for outcome in map_in_processes(calls) if parallel else (call() for call in calls):
        outcomes.append(outcome)
        on_progress(len(outcomes), len(calls))
    if problems := [outcome.problem for outcome in outcomes if outcome.problem]:
        raise BadRecords(problems)
    for mark in marks:
        storage.delete(mark)
    totals = {
        name: sum(getattr(outcome, name) for outcome in outcomes) for name in ("segments", "reused", "drum_notes")
    }
    return {"recordings": len(outcomes), **totals}
