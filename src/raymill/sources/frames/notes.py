"""Piano notes, their onsets as tokens, and how many onsets a transcription gets right.

`notes` are rows of (start, end, pitch, velocity), in seconds, and `onsets` are rows of (frame, pitch).
"""

from collections.abc import Iterable, Sequence

import numpy as np

EOS = 0
KEYS = 88
LOWEST_PITCH = 21
FRAME_RATE = 100  # frames a second in what `prepare` writes
TOLERANCE = 5  # frames, either way


def as_notes(rows: Iterable[tuple[float, ...]]) -> np.ndarray:
    return np.array(sorted(rows), np.float64).reshape(-1, 4)


def onsets_of(notes: np.ndarray) -> np.ndarray:
    return np.rint(notes[:, [0, 2]] * (FRAME_RATE, 1)).astype(np.int64)


def from_onsets(onsets: np.ndarray, seconds: float, velocity: int, frame_rate: float = FRAME_RATE) -> np.ndarray:
    """Notes of one length and velocity. One ends early where its key is struck again."""
    rows, next_strike = [], dict[int, float]()
    for frame, pitch in sorted(set(map(tuple, onsets.tolist())), reverse=True):
        start = frame / frame_rate
        rows.append((start, min(start + seconds, next_strike.get(pitch, np.inf)), pitch, velocity))
        next_strike[pitch] = start
    return as_notes(rows)


def vocab_size(frames: int) -> int:
    return frames * KEYS + 2


def to_tokens(onsets: np.ndarray) -> np.ndarray:
    """The labels for pairs of (frame, pitch) within one segment."""
    return np.append(np.unique(onsets[:, 0] * KEYS + onsets[:, 1] - LOWEST_PITCH + 1), EOS)


def from_tokens(tokens: Sequence[int] | np.ndarray, frames: int) -> np.ndarray:
    """Pairs of (frame, pitch). The end and padding are no notes, and a repeated token is one note."""
    distinct = np.unique(np.asarray(tokens, np.int64))
    frame, key = np.divmod(distinct[(distinct > EOS) & (distinct <= frames * KEYS)] - 1, KEYS)
    return np.stack([frame, key + LOWEST_PITCH], 1)


def count_matches(reference: np.ndarray, estimate: np.ndarray) -> int:
    """The most pairs of notes, each note in one, that have the same pitch and onsets within the tolerance.

    Within a pitch the notes lie on a line, where pairing the latest two that can be paired is never worse.
    """
    wanted, found = (sorted((pitch, frame) for frame, pitch in notes.tolist()) for notes in (reference, estimate))
    matches = 0
    while wanted and found:
        if wanted[-1][0] == found[-1][0] and abs(wanted[-1][1] - found[-1][1]) <= TOLERANCE:
            matches += 1
            wanted.pop()
            found.pop()
        else:
            (wanted if wanted[-1] > found[-1] else found).pop()
    return matches


def scores(matches: float, reference: float, estimate: float) -> dict[str, float]:
    """F1, precision and recall from counts of notes. As in mir_eval, a share of no notes is 0."""
    return {
        "note_f1": 2 * matches / max(1, reference + estimate),
        "precision": matches / max(1, estimate),
        "recall": matches / max(1, reference),
    }


def spell(onsets: np.ndarray) -> str:
    """Such as `C4@12 E4@13`, where 12 is the frame."""
    names = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")
    return " ".join(f"{names[pitch % 12]}{pitch // 12 - 1}@{frame}" for frame, pitch in onsets.tolist()) or "(no notes)"
