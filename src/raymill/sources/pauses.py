"""Cuts a long recording at its pauses."""

from collections.abc import Iterator

import numpy as np

_FRAME_RATE = 100
_BEFORE, _AFTER = 3, 30  # frames of a pause that stay with the speech beside it
_SILENCE_DB = -90


def _quiet(levels: np.ndarray) -> np.ndarray:
    """The frames that are near the noise floor, and far below speech."""
    floor, loud = np.percentile(levels, [5, 99])
    return levels < max(min(max(floor + 6, loud - 50), loud - 20), _SILENCE_DB)


def spans(samples: np.ndarray, rate: int, seconds: float) -> Iterator[tuple[int, int]]:
    """Ranges of samples, none longer than `seconds`. Each ends in the longest pause within reach, which is left out."""
    hop, most = rate // _FRAME_RATE, max(int(seconds * _FRAME_RATE), 2 * _BEFORE + 2)
    frames = np.pad(samples, (0, -len(samples) % hop)).reshape(-1, hop)
    levels = 10 * np.log10(np.einsum("ij,ij->i", frames, frames) / hop + 1e-12)
    # The recording's end is a last pause.
    begins, ends = np.flatnonzero(np.diff(np.r_[False, _quiet(levels), True, False])).reshape(-1, 2).T
    speech, stop = 0 if begins[0] else ends[0], 0
    while speech < len(levels):
        start = max(speech - _BEFORE, stop)
        first, last = np.searchsorted(begins, [speech, start + most], "right")
        if first == last:  # no pause, so at the quietest frame
            speech = stop = start + most // 2 + int(levels[start + most // 2 : start + most].argmin())
        else:
            lengths = (ends - begins)[first:last]
            pause = last - 1 if last == len(begins) else last - 1 - int(lengths[::-1].argmax())
            speech = ends[pause]
            stop = min(begins[pause] + _AFTER, start + most, max(begins[pause], speech - _BEFORE))
        yield start * hop, stop * hop
