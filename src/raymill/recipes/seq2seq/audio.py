"""Sound to spectrogram frames. Frame n is centred on second n / 100."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from raymill import storage
from raymill.errors import InputError, blame, needs_extra
from raymill.recipes.seq2seq.layout import FLOOR, Layout
from raymill.recipes.seq2seq.notes import KEYS

RATE, HOP, FFT = 12_800, 128, 2048
FRAME_RATE = RATE // HOP
SETTINGS = {"sample_rate": RATE, "hop": HOP, "fft": FFT, "log_floor": FLOOR}
SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
MAX_SECONDS = 6 * 3600
MAX_MELS = 768
_READ_SAMPLES = 1 << 20
_MP3_SYNC, _MP3_SLACK = 0x7FF, 4096  # how a frame begins, and the bytes of a few frames
_BLOCK_FRAMES = 1024
_CQT_BLOCK_FRAMES = 12_000
# For each bin per key, the lowest key has a window of 63 frames. Blocks overlap by twice that.
_CQT_MARGIN = 128
_LOWEST_HERTZ = 27.5


def _blocks(sound: Any) -> Iterator[np.ndarray]:
    while len(block := sound.read(_READ_SAMPLES // sound.channels, "float32", always_2d=True)):
        yield block @ np.full(sound.channels, 1 / sound.channels, np.float32)


def _frames_are_left(file: Any) -> bool:
    """libsndfile guesses the length of an MP3 file that does not state it from its first frame, and stops there."""
    left = file.size() - file.tell()
    return bool(left > max(_MP3_SLACK, file.size() // 1000) and int.from_bytes(file.read(2)) >> 5 == _MP3_SYNC)


def read_sound(location: str) -> np.ndarray:
    """An audio file's samples, mixed to one channel, at `RATE`."""
    with needs_extra("audio"):
        import soundfile
        import soxr
    with (
        storage.open_input(location) as file,
        blame(f"{location}: not readable as audio", soundfile.SoundFileError, OSError),
        soundfile.SoundFile(file, "r") as sound,
    ):
        stream, parts, count = soxr.ResampleStream(sound.samplerate, RATE, 1), [], 0
        for block in _blocks(sound):
            if (count := count + len(block)) > MAX_SECONDS * sound.samplerate:
                raise InputError(f"it is longer than {MAX_SECONDS // 3600} hours")
            parts.append(stream.resample_chunk(block))
        if sound.format == "MP3" and _frames_are_left(file):
            raise InputError(
                f"decoding stops after {count / sound.samplerate:.1f} s, as it does not state its whole length; "
                "convert it to FLAC or WAV"
            )
        samples = np.concatenate([*parts, stream.resample_chunk(np.zeros(0, np.float32), last=True)])
        if not len(samples) or not np.isfinite(samples).all():
            raise InputError("it holds samples that are not finite" if len(samples) else "it holds no samples")
    return samples


@cache
def _mel_filters(bins: int) -> np.ndarray:
    """librosa's default filters. These need no extra, so the demo runs without it."""
    from transformers.audio_utils import mel_filter_bank

    return np.asarray(mel_filter_bank(FFT // 2 + 1, bins, 0, RATE / 2, RATE, "slaney", "slaney"), np.float32)


def _window(samples: np.ndarray, start: int, stop: int) -> np.ndarray:
    """With silence before and after the recording."""
    window = np.zeros(stop - start, np.float32)
    inside = samples[max(start, 0) : stop]
    window[max(-start, 0) :][: len(inside)] = inside
    return window


def _mel_power(samples: np.ndarray, first: int, count: int, bins: int) -> np.ndarray:
    sound = _window(samples, first * HOP - FFT // 2, (first + count - 1) * HOP + FFT // 2)
    frames = np.lib.stride_tricks.sliding_window_view(sound, FFT)[::HOP] * np.hanning(FFT + 1)[:-1].astype(np.float32)
    spectrum = np.fft.rfft(frames)
    return (spectrum.real**2 + spectrum.imag**2) @ _mel_filters(bins)


def _cqt(samples: np.ndarray, first: int, count: int, bins: int) -> np.ndarray:
    with needs_extra("audio"):
        import librosa
    margin = _CQT_MARGIN * (bins // KEYS)
    sound = _window(samples, (first - margin) * HOP, (first + count + margin) * HOP)
    options: dict[str, Any] = {"fmin": _LOWEST_HERTZ, "n_bins": bins, "bins_per_octave": 12 * bins // KEYS}
    return np.abs(librosa.cqt(sound, sr=RATE, hop_length=HOP, **options)).T[margin : margin + count]


def check_layout(layout: Layout) -> None:
    if layout.features == "log_cqt" and layout.bins not in range(KEYS, 9 * KEYS, KEYS):
        raise InputError(f"a CQT has 1 to 8 bins for each of the {KEYS} keys, and {layout.bins} bins are not that")
    if layout.features == "log_mel" and not 1 <= layout.bins <= MAX_MELS:
        raise InputError(f"an FFT of {FFT} fills 1 to {MAX_MELS} mel bins, and not {layout.bins}")


def count_segments(samples: np.ndarray, frames: int) -> int:
    return -(-(len(samples) // HOP + 1) // frames)


def segments(samples: np.ndarray, layout: Layout, count: int | None = None) -> Iterator[np.ndarray]:
    """Blocks `[segments, frames, bins]` that do not overlap and cover the sound. Silence fills the last segment."""
    check_layout(layout)
    transform, block = (_cqt, _CQT_BLOCK_FRAMES) if layout.features == "log_cqt" else (_mel_power, _BLOCK_FRAMES)
    count, step = count or count_segments(samples, layout.frames), max(1, block // layout.frames)
    for at in range(0, count, step):
        values = transform(samples, at * layout.frames, min(step, count - at) * layout.frames, layout.bins)
        yield np.log(values + np.float32(FLOOR)).reshape(-1, layout.frames, layout.bins)
