"""Whole recordings among the validation segments, and their scores as mir_eval gives them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.sources.frames.layout import Place
from raymill.sources.frames.segments import in_reads

SCORES = ("onset_f1", "offset_f1", "velocity_f1")
_VELOCITY_TOLERANCE = 0.1  # of the range of the recording's velocities


@dataclass(frozen=True)
class Recording:
    segments: Examples
    first: int
    count: int

    def notes(self) -> np.ndarray:
        """As its MIDI file has them, not rounded to frames."""
        place = _place(self.segments, self.first)
        assert place
        return np.frombuffer(place.notes, "<f8").reshape(-1, 4)

    def frames(self) -> Iterator[np.ndarray]:
        for ids in in_reads(np.arange(self.first, self.first + self.count)):
            yield from (segment.frames for segment in self.segments.read(ids, 0))


def _place(segments: Examples, number: int) -> Place | None:
    place: Place | None = segments.read(np.array([number]), 0)[0].place
    return place


class Recordings(Examples):
    """Those of `prepare` whose segments are all there, in order. Finding a whole one takes two reads."""

    def __init__(self, segments: Examples) -> None:
        self.found: list[Recording] = []
        at = 0 if _place(segments, 0) or _place(segments, len(segments) - 1) else len(segments)
        while at < len(segments):
            first = _place(segments, at)
            if first and first.number == 0 and at + first.total <= len(segments):
                last = _place(segments, at + first.total - 1)
                if last and (last.recording, last.number) == (first.recording, first.total - 1):
                    self.found.append(Recording(segments, at, first.total))
                    at += first.total - 1
            at += 1
        self.lengths = np.array([recording.count for recording in self.found], np.int64)

    def read(self, ids: np.ndarray, salt: int) -> list[Recording]:
        return [self.found[number] for number in ids]

    def collate(self, examples: list[Recording]) -> Arrays:
        raise NotImplementedError("recordings are scored, and never trained on")


def _matches(played: np.ndarray, heard: np.ndarray, offset_ratio: float | None) -> np.ndarray:
    """Pairs of row numbers. mir_eval compares all notes with all, which for a long recital takes over 10 GB."""
    from mir_eval.transcription import match_notes

    pairs = []
    for pitch in np.intersect1d(played[:, 2], heard[:, 2]):
        ours, theirs = (np.flatnonzero(side[:, 2] == pitch) for side in (played, heard))
        sides = played[ours, :2], np.ones(len(ours)), heard[theirs, :2], np.ones(len(theirs))
        pairs += [(ours[one], theirs[other]) for one, other in match_notes(*sides, offset_ratio=offset_ratio)]
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def _count_like_velocities(played: np.ndarray, heard: np.ndarray, pairs: np.ndarray) -> int:
    """A recording's loudness is unknown, so the heard velocities are first fitted to the played ones by a line."""
    if not len(pairs):
        return 0
    wanted = ((played - played.min()) / max(1, np.ptp(played)))[pairs[:, 0]]
    given = heard[pairs[:, 1]]
    slope, intercept = np.linalg.lstsq(np.stack([given, np.ones(len(given))], 1), wanted)[0]
    return int(np.count_nonzero(np.abs(slope * given + intercept - wanted) < _VELOCITY_TOLERANCE))


def score(played: np.ndarray, heard: np.ndarray) -> dict[str, float]:
    """One recording's F1 by onset; by onset and offset; and by onset, offset and velocity. As sums for `means`."""
    whole = _matches(played, heard, offset_ratio=0.2)
    counts = len(_matches(played, heard, None)), len(whole), _count_like_velocities(played[:, 3], heard[:, 3], whole)
    notes = max(1, len(played) + len(heard))
    return {"recordings": 1, **{name: 2 * count / notes for name, count in zip(SCORES, counts, strict=True)}}


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Each recording counts the same, as in published figures."""
    if not (count := sums.get("recordings")):
        return {}
    return {**{name: sums[name] / count for name in SCORES}, "recordings": count}
