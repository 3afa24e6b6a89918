"""`raymill prepare seq2seq`: pairs of audio and MIDI files to TFRecord shards, one for each recording."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raymill import storage
from raymill.config.seq2seq import MAX_FRAMES
from raymill.data import files as data_files
from raymill.data.cache import PARALLEL_FROM_BYTES
from raymill.data.files import DataFile
from raymill.data.fingerprints import digest, fingerprint
from raymill.data.index import map_in_processes
from raymill.errors import InputError, blame, needs_extra, notify
from raymill.formats import tfexample, tfrecord
from raymill.prepare.framework import Preparation, refuse_problems
from raymill.prepare.maestro import SplitFile, stem
from raymill.sources.frames import audio, events, inventory, midi, notes
from raymill.sources.frames.layout import DESCRIPTION, NOTES, NUMBER, SEGMENTS, SOURCE, FrameLayout, described
from raymill.sources.frames.segments import DEFAULT_FRAMES
from raymill.storage import Location

_DRUM_NOTES = "drum_notes"
_DEFAULT_BINS = {"log_mel": 512, "log_cqt": 264}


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


def _labels(played: np.ndarray, layout: FrameLayout, count: int) -> list[np.ndarray]:
    if layout.whole_notes:
        return events.to_labels(played, layout.frames, count)
    onsets = notes.onsets_of(played)
    parts = np.split(onsets, np.searchsorted(onsets[:, 0], np.arange(1, count) * layout.frames))
    return [notes.to_tokens(part - (number * layout.frames, 0)) for number, part in enumerate(parts)]


def examples(
    name: str, samples: np.ndarray, played: np.ndarray, layout: FrameLayout, **more: tfexample.Value
) -> Iterator[bytes]:
    """A record for each segment, the silent ones too."""
    last = notes.onsets_of(played)[:, 0].max(initial=0)
    count = max(audio.count_segments(samples, layout.frames), last // layout.frames + 1)
    shared: dict[str, tfexample.Value] = {DESCRIPTION: layout.as_json(), SEGMENTS: np.array([count]), **more}
    frames = (segment for block in audio.segments(samples, layout, count) for segment in block)
    for number, (segment, labels) in enumerate(zip(frames, _labels(played, layout, count), strict=True)):
        own = {"inputs_embeds": segment.astype("<f4").tobytes(), "labels": labels, "recording": name}
        whole = {} if number else {NOTES: played.astype("<f8").tobytes()}
        yield tfexample.encode(shared | own | {NUMBER: np.array([number])} | whole)


def _finished(shard: str, source: str) -> Outcome | None:
    """What a shard holds, if it was made from this source and all of it is there and undamaged."""
    with suppress(InputError, StopIteration, LookupError), closing(tfrecord.read_records(shard)) as records:
        first = tfexample.decode(next(records))
        if first[SOURCE][0] == source.encode() and first[SEGMENTS][0] == (count := 1 + sum(1 for _ in records)):
            return Outcome(count, reused=True, drum_notes=int(first[_DRUM_NOTES][0]))
    return None


def _is_foreign(shard: str) -> bool:
    """Whether a file begins with an undamaged record that `prepare` did not write."""
    with suppress(InputError, StopIteration), closing(tfrecord.read_records(shard)) as records:
        content = next(records)
        with suppress(InputError):
            return DESCRIPTION not in tfexample.decode(content)
        return True
    return False


def write_shard(recording: Recording, layout: FrameLayout, shard: str) -> Outcome:
    """A bad recording does not stop the others."""
    try:
        return _write(recording, layout, shard)
    except InputError as error:
        return Outcome(problem=str(error))


def _write(recording: Recording, layout: FrameLayout, shard: str) -> Outcome:
    source = digest((fingerprint([recording.sound, recording.score]), layout.as_json()))
    if outcome := _finished(shard, source):
        return outcome
    (played, drums), samples = midi.read_notes(recording.score.location), audio.read_sound(recording.sound.location)
    last, seconds = played[:, 0].max(initial=0), len(samples) / audio.RATE
    if last > seconds + notes.TOLERANCE / notes.FRAME_RATE:
        raise InputError(
            f"{recording.score.location}: has a note at {last:.2f} s, and {recording.sound.name} has {seconds:.2f} s"
        )
    origin: dict[str, tfexample.Value] = {SOURCE: source, _DRUM_NOTES: np.array([drums])}
    with storage.open_output(shard) as file:
        tfrecord.write_records(file, examples(recording.name, samples, played, layout, **origin))
    return Outcome(len(tfrecord.locate_records(shard)[1]), drum_notes=drums)


def _find(option: str, location: str, suffixes: tuple[str, ...]) -> list[DataFile]:
    with blame(option, PermissionError):
        return data_files.find_files(location, suffixes)


def _beside(sounds: Sequence[DataFile]) -> list[DataFile]:
    """The MIDI files of the recordings that a file's name or a glob has chosen."""
    start = len(sounds[0].location) - len(sounds[0].name)
    wanted = {stem(sound.location) for sound in sounds}
    near = [
        DataFile.of(file, file.location[start:])
        for folder in sorted({storage.parent(sound.location) for sound in sounds})
        for file in storage.list_files(folder, recursive=False)
        if stem(file.location) in wanted
    ]
    return data_files.with_suffix(near, midi.SUFFIXES)


def _by_name(files: Sequence[DataFile]) -> dict[str, DataFile]:
    named: dict[str, list[DataFile]] = defaultdict(list)
    for file in files:
        named[stem(file.name)].append(file)
    for first, *others in named.values():
        if others:
            raise InputError(f"{first.location} and {others[0].location} are the same recording; keep one")
    return {name: first for name, (first,) in named.items()}


def _pairs(sounds_at: str, scores_at: str | None) -> tuple[list[Recording], list[str]]:
    """The recordings, and a message for each file that has no partner."""
    found = _find("--audio", sounds_at, audio.SUFFIXES)
    sounds = _by_name(found)
    if scores_at or storage.is_folder(sounds_at):
        scores = _by_name(_find("--midi" if scores_at else "--audio", scores_at or sounds_at, midi.SUFFIXES))
    else:
        scores = _by_name(_beside(found))
    lonely = [f"{file.location}: has no MIDI file of its name" for name, file in sounds.items() if name not in scores]
    lonely += [f"{file.location}: has no audio file of its name" for name, file in scores.items() if name not in sounds]
    paired = {name: sound for name, sound in sounds.items() if name in scores}
    return [Recording(sound.name.rpartition(".")[0], sound, scores[name]) for name, sound in paired.items()], lonely


def _shards_in(output: str) -> list[DataFile]:
    files = data_files.list_files(output) if storage.is_folder(output) else []
    return [file for file in files if tfrecord.has_record_name(file.name)]


def _in_splits(recordings: list[Recording], split_file: SplitFile, output: str) -> tuple[list[Recording], list[str]]:
    """The recordings under the name of their split, and a message for each that has none."""
    location, names = split_file.location, split_file.names_of([item.sound.location for item in recordings])
    if not any(names):
        notify(f"{location} is not followed: it lists none of these recordings")
        return recordings, []
    present = {file.name for file in _shards_in(output)}
    if any(f"{item.name}.tfrecord" in present for item in recordings):  # runs may rest on them
        notify(f"{location} is not followed: {output} holds unsplit shards; name a new --output to follow it")
        return recordings, []
    absent = len(split_file.listed.keys() - set(names))
    notify(f"the split is that of {location}" + f"; {absent:,} of its recordings are not here" * bool(absent))
    pairs = list(zip(recordings, names, strict=True))
    unlisted = [f"{item.sound.location}: {location} gives it no split" for item, name in pairs if not name]
    return [replace(item, name=f"{split_file.listed[name]}/{item.name}") for item, name in pairs if name], unlisted


def _has_onset_shards(output: str) -> bool:
    """Runs may rest on them, so they are not replaced unless that is asked for."""
    for file in _shards_in(output):
        with suppress(InputError, StopIteration), closing(tfrecord.read_records(file.location)) as records:
            if layout := described(tfexample.decode(next(records))):
                return not layout.whole_notes
    return False


def _layout(features: str, frames: int, bins: int | None, whole_notes: bool) -> FrameLayout:
    if features not in _DEFAULT_BINS:
        raise InputError(f"--features: choose {' or '.join(_DEFAULT_BINS)}, not {features!r}")
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"--frames: should be 1 to {MAX_FRAMES:,}, not {frames}")
    layout = FrameLayout(frames, _DEFAULT_BINS[features] if bins is None else bins, features, None, whole_notes)  # type: ignore[arg-type]
    with blame("--bins"):
        audio.check_layout(layout)
    return layout


class _Seq2Seq(Preparation):
    unit = "recordings"

    def __init__(
        self, recordings: list[Recording], problems: list[str], layout: FrameLayout, output: str, skip_bad: bool
    ) -> None:
        self.recordings, self.problems, self.layout, self.skip_bad = recordings, problems, layout, skip_bad
        refuse_problems(problems, skip=skip_bad and bool(recordings))
        self.output, self.total = output, len(recordings)
        self.shards = [storage.join(output, f"{recording.name}.tfrecord") for recording in recordings]
        self.outcomes: list[Outcome] = []

    def check_output(self) -> None:
        if storage.is_file(self.output):
            raise InputError(f"--output: {self.output} is a file")
        self.present = {file.location for file in _shards_in(self.output)}
        if stray := min(self.present - set(self.shards), default=None):
            raise InputError(f"--output: {stray} is from none of these recordings, and would be trained on with them")
        if foreign := next(filter(_is_foreign, sorted(self.present)), None):
            raise InputError(f"--output: {foreign} is in the way, and raymill did not write it; choose another folder")

    def begin(self) -> int:
        inventory.write_lists(self.output, self.shards, finished=False)
        return 0  # whether a shard is up to date shows only in reading it, which `write_shard` does in parallel

    def make_shards(self) -> Generator[int]:
        pairs = zip(self.recordings, self.shards, strict=True)
        calls = [partial(write_shard, recording, self.layout, shard) for recording, shard in pairs]
        parallel = len(calls) > 1 and sum(item.sound.size for item in self.recordings) >= PARALLEL_FROM_BYTES
        for outcome in map_in_processes(calls) if parallel else (call() for call in calls):
            self.outcomes.append(outcome)
            yield 1

    def finish(self) -> dict[str, int]:
        self.problems += [outcome.problem for outcome in self.outcomes if outcome.problem]
        made = [shard for shard, outcome in zip(self.shards, self.outcomes, strict=True) if not outcome.problem]
        refuse_problems(self.problems, skip=self.skip_bad and bool(made))
        if stale := self.present - set(made):
            raise InputError(f"--output: {min(stale)} was made from files that are bad now; mend them, or remove it")
        for problem in self.problems:
            notify(f"left out: {problem}")
        inventory.write_lists(self.output, made, finished=True)
        counted = ("segments", "reused", "drum_notes")
        totals = {name: sum(getattr(outcome, name) for outcome in self.outcomes) for name in counted}
        return {"recordings": len(made), **totals} | ({"left_out": len(self.problems)} if self.problems else {})


def prepare_seq2seq(
    audio: Location,
    output: Location,
    midi: Location | None = None,
    *,
    features: str = "log_mel",
    frames: int = DEFAULT_FRAMES,
    bins: int | None = None,
    onsets_only: bool | None = None,
    skip_bad: bool = False,
) -> dict[str, int]:
    """Writes the shards that are missing or out of date, and returns counts of what the folder then holds."""
    with needs_extra("audio"):
        import mido  # noqa: F401
        import soundfile  # noqa: F401
    output = storage.resolve(output)
    layout = _layout(features, frames, bins, not (_has_onset_shards(output) if onsets_only is None else onsets_only))
    recordings, problems = _pairs(storage.resolve(audio), None if midi is None else storage.resolve(midi))
    if split_file := SplitFile.near([file.location for item in recordings for file in (item.sound, item.score)]):
        recordings, unlisted = _in_splits(recordings, split_file, output)
        problems += unlisted
    return _Seq2Seq(recordings, problems, layout, output, skip_bad).run()
