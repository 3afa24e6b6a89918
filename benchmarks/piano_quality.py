"""The piano figures of docs/seq2seq.md: makes their data, and checks a run's scores against mir_eval's own.

`render` plays the Vienna 4x22 corpus's MIDI files with FluidSynth, and writes a split file as MAESTRO's: pianists 19
and 20 are for validation, 21 and 22 for testing. `compare` scores the MIDI files that `raymill generate` writes for the
test recordings, with pretty_midi, a pedal of its own and mir_eval, and prints `raymill eval`'s scores beside them.
"""

import argparse
import csv
import shutil
import subprocess
import tempfile
from pathlib import Path

import mir_eval
import numpy as np
import pretty_midi

import raymill

SPLIT_FILE = "maestro-v3.0.0.csv"
SPLITS = {"p19": "validation", "p20": "validation", "p21": "test", "p22": "test"}
PEDAL_DOWN, PEDAL_UP, STRIKE, RELEASE = range(4)  # the order of events at one time, as in Magenta's note_seq


def render(scores: Path, sound_font: Path, recordings: Path) -> None:
    recordings.mkdir(exist_ok=True)
    rows = [("split", "midi_filename", "audio_filename")]
    for score in sorted(scores.glob("*.mid")):
        shutil.copy(score, recordings)
        if not (sound := recordings / f"{score.stem}.wav").exists():
            subprocess.run(["fluidsynth", "-niq", "-r16000", "-g0.6", "-F", sound, sound_font, score], check=True)
        rows.append((SPLITS.get(score.stem[-3:], "train"), score.name, sound.name))
    with open(recordings / SPLIT_FILE, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def notes_of(file: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Intervals, frequencies and velocities, with the sustain pedal applied."""
    (piano,) = pretty_midi.PrettyMIDI(str(file)).instruments
    notes = sorted(piano.notes, key=lambda note: note.start)
    events = [
        (c.time, PEDAL_DOWN if c.value >= 64 else PEDAL_UP, None) for c in piano.control_changes if c.number == 64
    ]
    events += [event for note in notes for event in ((note.start, STRIKE, note), (note.end, RELEASE, note))]
    sounding, pressed = [], False
    for time, kind, note in sorted(events, key=lambda event: event[:2]):
        pressed = {PEDAL_DOWN: True, PEDAL_UP: False}.get(kind, pressed)
        for other in list(sounding):
            struck_again = kind == STRIKE and pressed and other.pitch == note.pitch
            if struck_again or (kind == PEDAL_UP and other.end < time) or (other is note and not pressed):
                other.end = time
                sounding.remove(other)
        sounding += [note] * (kind == STRIKE)
    for note in sounding:
        note.end = time
    rows = np.array([(note.start, note.end, note.pitch, note.velocity) for note in notes])
    return rows[:, :2], mir_eval.util.midi_to_hz(rows[:, 2]), rows[:, 3]


def mir_eval_scores(played: tuple[np.ndarray, ...], heard: tuple[np.ndarray, ...]) -> list[float]:
    return [
        mir_eval.transcription.precision_recall_f1_overlap(*played[:2], *heard[:2], offset_ratio=None)[2],
        mir_eval.transcription.precision_recall_f1_overlap(*played[:2], *heard[:2])[2],
        mir_eval.transcription_velocity.precision_recall_f1_overlap(*played, *heard)[2],
    ]


def compare(run: Path, recordings: Path, shards: Path) -> None:
    with open(recordings / SPLIT_FILE, newline="") as file:
        sounds = [recordings / row["audio_filename"] for row in csv.DictReader(file) if row["split"] == "test"]
    with tempfile.TemporaryDirectory() as folder:
        raymill.generate(run, list(map(str, sounds)), output=folder)
        names = [f"{sound.stem}.mid" for sound in sounds]
        each = [mir_eval_scores(notes_of(recordings / name), notes_of(Path(folder, name))) for name in names]
    ours = raymill.evaluate(run, data=shards / "test")
    print(f"| F1 of {len(each)} recordings | mir_eval | raymill |\n|---|---|---|")
    for name, theirs in zip(("val_onset_f1", "val_offset_f1", "val_velocity_f1"), np.mean(each, 0), strict=True):
        print(f"| {name} | {theirs:.10f} | {ours[name]:.10f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.piano_quality", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for work, names in ((render, ("scores", "sound_font", "recordings")), (compare, ("run", "recordings", "shards"))):
        (command := commands.add_parser(work.__name__)).set_defaults(work=work)
        for name in names:
            command.add_argument(name, type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("work")(**arguments)


if __name__ == "__main__":
    main()
