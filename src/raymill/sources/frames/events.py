"""Whole notes as tokens: when each key is struck, how hard, and when it falls silent.

A segment's labels list the keys that still sound at its start. Then, for each frame in which something happens, come
the frame, the keys that fall silent, and each struck key with its velocity. Listing the sounding keys keeps one missed
offset from holding a note to the recording's end (the "ties" of Gardner et al., MT3, 2022).
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from raymill.sources.frames.notes import EOS, FRAME_RATE, KEYS, LOWEST_PITCH, as_notes

_VELOCITY_STEP = 4  # mir_eval allows a tenth of a recording's range, which is about 10
# The first token of each kind.
_HELD = EOS + 1
_OFFSET = _HELD + KEYS
_ONSET = _OFFSET + KEYS
_VELOCITY = _ONSET + KEYS
_FRAME = _VELOCITY + 128 // _VELOCITY_STEP
_USUAL_VELOCITY = 64

type Tokens = Sequence[int] | np.ndarray


def vocab_size(frames: int) -> int:
    return _FRAME + frames + 1


def to_labels(notes: np.ndarray, frames: int, count: int) -> list[np.ndarray]:
    """The tokens of each of `count` segments. A note that ends as its key is struck again has no offset token."""
    strikes = {
        (round(start * FRAME_RATE), int(pitch) - LOWEST_PITCH): (round(end * FRAME_RATE), int(velocity))
        for start, end, pitch, velocity in notes[np.argsort(notes[:, 1], kind="stable")].tolist()
    }
    held: list[list[int]] = [[] for _ in range(count)]
    timed: list[list[tuple[int, ...]]] = [[] for _ in range(count)]
    next_strike = dict[int, int]()
    for (start, key), (end, velocity) in sorted(strikes.items(), reverse=True):
        limit, next_strike[key] = next_strike.get(key, count * frames), start
        end = min(max(end, start + 1), limit)
        timed[start // frames].append((start % frames, _ONSET + key, _VELOCITY + velocity // _VELOCITY_STEP))
        if end < limit:
            timed[end // frames].append((end % frames, _OFFSET + key))
        for segment in range(start // frames + 1, min(end // frames + 1, count)):
            held[segment].append(_HELD + key)
    labels = []
    for sounding, happenings in zip(held, timed, strict=True):
        tokens, now = sorted(sounding), None
        for frame, *own in sorted(happenings):
            tokens += [_FRAME + frame] * (frame != now) + own
            now = frame
        labels.append(np.array([*tokens, EOS]))
    return labels


def _events(tokens: Tokens, frames: int) -> Iterator[tuple[int, int, int]]:
    """(frame, velocity, pitch), with velocity 0 for an offset. A model's tokens may be in any order."""
    frame, listed = 0, list(map(int, tokens))
    for token, following in zip(listed, [*listed[1:], EOS], strict=False):
        if _FRAME <= token < _FRAME + frames:
            frame = token - _FRAME
        elif _OFFSET <= token < _ONSET:
            yield frame, 0, token - _OFFSET + LOWEST_PITCH
        elif _ONSET <= token < _VELOCITY:
            middle = (following - _VELOCITY) * _VELOCITY_STEP + _VELOCITY_STEP // 2
            yield frame, middle if _VELOCITY <= following < _FRAME else _USUAL_VELOCITY, token - _ONSET + LOWEST_PITCH


def onsets(tokens: Tokens, frames: int) -> np.ndarray:
    """Pairs of (frame, pitch) in one segment."""
    struck = {(frame, pitch) for frame, velocity, pitch in _events(tokens, frames) if velocity}
    return np.array(sorted(struck), np.int64).reshape(-1, 2)


def to_notes(segments: Iterable[Tokens], frames: int, frame_rate: float = FRAME_RATE) -> np.ndarray:
    """A recording's notes. One ends at its offset, at the next strike, or before a segment that does not hold it."""
    found: list[tuple[float, ...]] = []
    sounding: dict[int, tuple[int, int]] = {}  # the start and the velocity, by pitch

    def end(pitches: Iterable[int], frame: int) -> None:
        for pitch in sounding.keys() & pitches:
            start, velocity = sounding.pop(pitch)
            if frame > start:  # else the same strike was written twice
                found.append((start / frame_rate, frame / frame_rate, pitch, velocity))

    first = 0
    for tokens in segments:
        end(sounding.keys() - {int(token) - _HELD + LOWEST_PITCH for token in tokens}, first)
        for frame, velocity, pitch in sorted(_events(tokens, frames)):
            end([pitch], first + frame)
            if velocity:
                sounding[pitch] = first + frame, velocity
        first += frames
    end(sounding, first)
    return as_notes(found)
