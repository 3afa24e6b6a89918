"""Whole recordings among the validation segments, and their scores as mir_eval gives them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.data.mixture import sources_of
from raymill.sources.frames.layout import Place
from raymill.sources.frames.segments import in_reads

SCORES = ("onset_f1", "offset_f1", "velocity_f1")
_VELOCITY_TOLERANCE = 0.1  # of the range of the recording's velocities


@dataclass(frozen=True)
class Recording:
    segments: Examples
    ids: np.ndarray
    weight: float  # its share of its source's recordings

    def notes(self) -> np.ndarray:
        """Its notes as its MIDI file has them, not rounded to frames."""
        place = _place(self.segments, self.ids[0])
        assert place
        return np.frombuffer(place.notes, "<f8").reshape(-1, 4)

    def frames(self) -> Iterator[np.ndarray]:
        for ids in in_reads(self.ids):
            yield from (segment.frames for segment in self.segments.read(ids, 0))


def _place(segments: Examples, number: int) -> Place | None:
    place: Place | None = segments.read(np.array([number]), 0)[0].place
    return place


def _is_astray(window: Examples, at: int, first: Place, later: int) -> bool:
    """Whether the segment so many places after `at` is not the one that comes so much later in the recording."""
    place = _place(window, at + later)
    return not place or (place.recording, place.number) != (first.recording, first.number + later)


def _stretches(window: Examples) -> Iterator[tuple[Place, int, int]]:
    """The first place, the start and the end of each run of neighbours. An unbroken one takes two reads to find."""
    at = 0 if _place(window, 0) or _place(window, len(window) - 1) else len(window)
    while at < len(window):
        count = 1
        if first := _place(window, at):
            count, is_astray = min(first.total - first.number, len(window) - at), partial(_is_astray, window, at, first)
            if is_astray(count - 1):
                count = 1 if is_astray(1) else bisect_left(range(count), True, key=is_astray)
            yield first, at, at + count
        at += count


def _whole(segments: Examples) -> list[Recording]:
    """A large index deals its examples to windows in blocks, so a recording may lie in several."""
    pieces = defaultdict[tuple[object, int], dict[int, range]](dict)
    for before, window in segments.windows():
        for place, start, stop in _stretches(window):
            pieces[place.recording, place.total][place.number] = range(before + start, before + stop)
    found = []
    for (_, total), own in pieces.items():
        ids: list[int] = []
        while len(ids) in own:
            ids += own[len(ids)]
        found += [np.array(ids)] * (len(ids) == total)
    return [Recording(segments, ids, 1 / len(found)) for ids in found]


class Recordings(Examples):
    """The recordings that `prepare` wrote, as far as all their segments are among the given ones."""

    def __init__(self, segments: Examples) -> None:
        self.found = [recording for source in sources_of(segments).values() for recording in _whole(source)]
        self.lengths = np.array([len(recording.ids) for recording in self.found], np.int64)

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


def score(played: np.ndarray, heard: np.ndarray, weight: float = 1) -> dict[str, float]:
    """One recording's F1 by onset; by onset and offset; and by onset, offset and velocity. As sums for `means`."""
    whole = _matches(played, heard, offset_ratio=0.2)
    counts = len(_matches(played, heard, None)), len(whole), _count_like_velocities(played[:, 3], heard[:, 3], whole)
    notes = max(1, len(played) + len(heard))
    scores = {name: weight * 2 * count / notes for name, count in zip(SCORES, counts, strict=True)}
    return {"recordings": 1, "recordings_weight": weight, **scores}


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Each recording counts the same, as in published figures. In a mixture, each source does."""
    if not (count := sums.get("recordings")):
        return {}
    return {**{name: sums[name] / sums["recordings_weight"] for name in SCORES}, "recordings": count}
