"""Made-up recordings of a plucked scale, prepared as real ones are."""

import wave
from pathlib import Path
from typing import Any

import numpy as np

from raymill.formats import tfrecord
from raymill.prepare import seq2seq as shards
from raymill.sources.frames import audio, notes
from raymill.sources.frames.layout import FrameLayout

PITCHES = (60, 62, 64, 65, 67, 69, 71, 72)
LAYOUT = FrameLayout(frames=16, bins=96, features="log_mel", whole_notes=True)


def play(seed: int, seconds: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples of a random tune with some chords, and its notes."""
    random, time = np.random.default_rng(seed), np.arange(audio.RATE // 2) / audio.RATE
    samples, played = random.normal(0, 1e-3, seconds * audio.RATE), []
    frames = np.cumsum(random.integers(10, 22, seconds * 10))
    for frame in frames[frames < (seconds - 0.5) * audio.FRAME_RATE].tolist():
        for pitch in random.choice(PITCHES, random.integers(1, 3), replace=False).tolist():
            phase = 2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * time
            tone = sum(np.sin(partial * phase) / partial**2 for partial in (1, 2, 3)) * np.exp(-14 * time)
            samples[frame * audio.HOP :][: len(time)] += (loudness := random.uniform(0.1, 0.25)) * tone
            played.append((frame / audio.FRAME_RATE, (frame + 9) / audio.FRAME_RATE, pitch, round(400 * loudness)))
    return samples.astype(np.float32), notes.as_notes(played)


def write_sound(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, audio.RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


def write_shards(folder: Path, count: int, seconds: int) -> None:
    for number in range(count):
        with open(folder / f"tune-{number:02d}.tfrecord", "wb") as file:
            tfrecord.write_records(file, shards.examples(f"tune-{number:02d}", *play(number, seconds), LAYOUT))


def write(folder: Path) -> dict[str, Any]:
    write_shards(folder, count=30, seconds=30)
    write_sound(folder / "unheard.wav", play(100, 10)[0])
    return {
        "data": {"path": str(folder)},
        "model": {"hidden": 64, "heads": 4, "head_size": 16, "feed_forward": 128, "layers": 2, "dropout": 0.0},
        "train": {"epochs": 4, "batch_size": 48, "optimizer": "muon", "lr": 1e-2, "schedule": "linear"},
        "generate": {"beams": 4},
        "scale": {"workers": 2, "device": "cpu"},
    }
