"""Sound to spectrogram frames. Frame n is centred on sample `n * hop`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

import numpy as np

from raymill import storage
from raymill.errors import InputError, blame, needs_extra
from raymill.sources.frames.layout import FLOOR, FrameLayout
from raymill.sources.frames.notes import FRAME_RATE, KEYS

RATE, HOP, FFT = 12_800, 128, 2048
SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
MAX_SECONDS = 6 * 3600
MAX_MELS = 768
_READ_SAMPLES = 1 << 20
_MP3_SYNC, _MP3_SLACK = 0x7FF, 4096  # how a frame begins, and the bytes of a few frames
_BLOCK_FRAMES = 1024
_CQT_BLOCK_FRAMES = 12_000
# The CQT's longest window, at the lowest key, has 63 frames times the bins per key. Blocks overlap by twice that.
_CQT_MARGIN = 128
_LOWEST_HERTZ = 27.5
# What libsndfile notes of a file that ends before its stated length. A WAV file from a pipe states 2 GiB or more.
_SHORT_CHUNK = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_CUT_NOTES = ("lacks an end-of-stream bit", "does not match value from 'ds64'")
_UNSTATED_BYTES = 0x7FFF0000


@dataclass(frozen=True)
class Spectrogram:
    sample_rate: int
    hop: int
    fft: int


PREPARED = Spectrogram(RATE, HOP, FFT)


def _blocks(sound: Any) -> Iterator[np.ndarray]:
    while len(block := sound.read(_READ_SAMPLES // sound.channels, "float32", always_2d=True)):
        yield block @ np.full(sound.channels, 1 / sound.channels, np.float32)


def _frames_are_left(file: Any) -> bool:
    """libsndfile guesses the length of an MP3 file that does not state it from its first frame, and stops there."""
    left = file.size() - file.tell()
    return bool(left > max(_MP3_SLACK, file.size() // 1000) and int.from_bytes(file.read(2)) >> 5 == _MP3_SYNC)


def _is_cut_short(sound: Any, decoded: int, head: bytes) -> bool:
    if sound.format == "MP3":  # without one of these headers, its length is only libsndfile's guess
        return decoded < sound.frames - _MP3_SLACK and any(tag in head for tag in (b"Xing", b"Info", b"VBRI"))
    chunk = _SHORT_CHUNK.search(sound.extra_info)
    return bool(chunk and int(chunk[2]) < int(chunk[1]) < _UNSTATED_BYTES) or any(
        note in sound.extra_info for note in _CUT_NOTES
    )


def _refuse(problem: str) -> None:
    raise InputError(problem)


def _opened(file: Any) -> Any:
    import soundfile

    try:
        return soundfile.SoundFile(file, "r")
    except soundfile.LibsndfileError as error:  # its message begins with the file object's `repr`
        raise InputError(error.error_string) from error


def read_sound(location: str, rate: int = RATE, if_cut_short: Callable[[str], None] = _refuse) -> np.ndarray:
    """An audio file's samples, mixed to one channel, at this rate."""
    with needs_extra("audio"):
        import soundfile
        import soxr
    with (
        storage.open_input(location) as file,
        blame(f"{location}: not readable as audio", soundfile.SoundFileError, OSError),
        _opened(file) as sound,
    ):
        stream, parts, count = soxr.ResampleStream(sound.samplerate, rate, 1), [], 0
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
        cut = _is_cut_short(sound, count, file.read_at(min(file.size(), 1 << 20), 0))
    if cut:
        if_cut_short(f"{location}: was cut short, and ends after {len(samples) / rate:.1f} s")
    return samples


@cache
def _mel_filters(bins: int, rate: int, fft: int) -> np.ndarray:
    """librosa's default filters. These need no extra, so the demo runs without it."""
    from transformers.audio_utils import mel_filter_bank

    return np.asarray(mel_filter_bank(fft // 2 + 1, bins, 0, rate / 2, rate, "slaney", "slaney"), np.float32)


def _window(samples: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The samples from `start` to `stop`, with silence before and after the recording."""
    window = np.zeros(stop - start, np.float32)
    inside = samples[max(start, 0) : stop]
    window[max(-start, 0) :][: len(inside)] = inside
    return window


def _mel_power(samples: np.ndarray, first: int, count: int, bins: int, settings: Spectrogram) -> np.ndarray:
    rate, hop, fft = astuple(settings)
    sound = _window(samples, first * hop - fft // 2, (first + count - 1) * hop - fft // 2 + fft)
    frames = np.lib.stride_tricks.sliding_window_view(sound, fft)[::hop] * np.hanning(fft + 1)[:-1].astype(np.float32)
    spectrum = np.fft.rfft(frames)
    return (spectrum.real**2 + spectrum.imag**2) @ _mel_filters(bins, rate, fft)


def _cqt(samples: np.ndarray, first: int, count: int, bins: int, settings: Spectrogram) -> np.ndarray:
    with needs_extra("audio"):
        import librosa

    rate, hop, _ = astuple(settings)
    margin = _CQT_MARGIN * (bins // KEYS) * -(-rate // (hop * FRAME_RATE))
    sound = _window(samples, (first - margin) * hop, (first + count + margin) * hop)
    options: dict[str, Any] = {"fmin": _LOWEST_HERTZ, "n_bins": bins, "bins_per_octave": 12 * bins // KEYS}
    with blame("generate.sample_rate", librosa.ParameterError):
        return np.abs(librosa.cqt(sound, sr=rate, hop_length=hop, **options)).T[margin : margin + count]


def check_layout(layout: FrameLayout) -> None:
    if layout.features == "log_cqt" and layout.bins not in range(KEYS, 9 * KEYS, KEYS):
        raise InputError(f"a CQT has 1 to 8 bins for each of the {KEYS} keys, and {layout.bins} bins are not that")
    if layout.features == "log_mel" and not 1 <= layout.bins <= MAX_MELS:
        raise InputError(f"an FFT of {FFT} fills 1 to {MAX_MELS} mel bins, and not {layout.bins}")


def count_segments(samples: np.ndarray, frames: int, hop: int = HOP) -> int:
    return -(-(len(samples) // hop + 1) // frames)


def segments(
    samples: np.ndarray, layout: FrameLayout, count: int | None = None, settings: Spectrogram = PREPARED
) -> Iterator[np.ndarray]:
    """Blocks `[segments, frames, bins]` that do not overlap and cover the sound. Silence fills the last segment."""
    check_layout(layout)
    transform, block = (_cqt, _CQT_BLOCK_FRAMES) if layout.features == "log_cqt" else (_mel_power, _BLOCK_FRAMES)
    count, step = count or count_segments(samples, layout.frames, settings.hop), max(1, block // layout.frames)
    for at in range(0, count, step):
        values = transform(samples, at * layout.frames, min(step, count - at) * layout.frames, layout.bins, settings)
        yield np.log(values + np.float32(FLOOR)).reshape(-1, layout.frames, layout.bins)
