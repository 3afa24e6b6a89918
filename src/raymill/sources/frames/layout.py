"""What a record holds, and one record decoded."""

import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from raymill.config.seq2seq import MAX_LABELS
from raymill.errors import InputError
from raymill.formats import tfexample
from raymill.sources.frames import events, notes

FORMAT = 2
# The feature in which `prepare` describes a record, so that a shard means the same wherever it is copied.
DESCRIPTION = "raymill"
# The feature in which `prepare` says how many records the recording has.
SEGMENTS = "segments"
# The feature that stands for the files and options from which `prepare` made the recording.
SOURCE = "source"
# A record's number in its recording, and in the first record all the notes, against which a transcription is scored.
NUMBER, NOTES = "segment", "notes"
# Power and magnitude are put on a log scale, as log(value + FLOOR).
FLOOR = 1e-6

Scaled = Literal["log_mel", "log_cqt", "plain"]


@dataclass(frozen=True)
class FrameLayout:
    frames: int
    bins: int
    features: Scaled  # as the model is given them
    vocab_size: int | None = None  # None for piano notes
    whole_notes: bool = False  # the tokens are those of `events`, and not onsets alone

    @property
    def tokens(self) -> int:
        return self.vocab_size or (events if self.whole_notes else notes).vocab_size(self.frames)

    @property
    def pad(self) -> int:
        """Also the token with which the decoder starts."""
        return self.tokens - 1

    @property
    def max_tokens(self) -> int:
        """The default limit on a decoded segment. Lifting the pedal can end a note on each key that it has held."""
        return 2 * self.frames + (2 * notes.KEYS if self.whole_notes else 0)

    def onsets(self, tokens: events.Tokens) -> np.ndarray:
        return (events.onsets if self.whole_notes else notes.from_tokens)(tokens, self.frames)

    def __str__(self) -> str:
        labels = "" if self.vocab_size else " of whole notes" if self.whole_notes else " of onsets"
        return f"{self.frames} frames of {self.bins} {self.features} bins, for {self.tokens:,} tokens{labels}"

    def as_json(self, **more: Any) -> bytes:
        """It uses the oldest format that holds it, since `prepare` redoes a shard whose description differs."""
        values = {"format": FORMAT if self.whole_notes else 1, **asdict(self), **more}
        if not self.whole_notes:
            del values["whole_notes"]
        return json.dumps(values).encode()


_LAYOUT = TypeAdapter(FrameLayout)


def read_layout(text: bytes) -> tuple[FrameLayout, dict[str, Any]]:
    """The layout in a JSON object that raymill wrote, and the whole object."""
    try:
        values = json.loads(text)
        if values["format"] > FORMAT:
            raise InputError(f"has format {values['format']}; it needs a newer raymill")
        return _LAYOUT.validate_python(values), values
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError("raymill's description of the features is damaged") from error


class Place(NamedTuple):
    """Where a record of `prepare` lies in its recording."""

    recording: tuple[bytes, ...]  # its name and its source: two folders may each have a `take1`
    number: int
    total: int
    notes: bytes  # in the first record


def _place(features: dict[str, Any]) -> Place | None:
    match [list(features.get(name, ())) for name in (DESCRIPTION, "recording", NUMBER, SEGMENTS, NOTES)]:
        case [[_], [bytes(recording)], [np.integer() as number], [np.integer() as total], played] if number < total:
            return Place((recording, *features.get(SOURCE, ())), int(number), int(total), b"".join(played))
    return None


class Segment(NamedTuple):
    frames: np.ndarray  # [frames, bins], on a log scale if the record holds power or magnitude
    labels: np.ndarray  # up to and with the end token
    place: Place | None = None


def _feature(features: dict[str, Any], name: str, key: str) -> Any:
    if name not in features:
        raise InputError(f"has no feature {name!r} ({key}); it has {', '.join(map(repr, sorted(features))) or 'none'}")
    return features[name]


def input_bytes(features: dict[str, Any], name: str) -> bytes:
    values = _feature(features, name, "data.inputs_feature")
    if isinstance(values, list) and len(values) == 1:
        return values[0]
    if isinstance(values, list) or values.dtype.kind != "f":
        raise InputError(f"{name!r} should be one string of float32 bytes, or a list of floats")
    return values.astype("<f4").tobytes()


@dataclass(frozen=True)
class Decoder:
    layout: FrameLayout
    inputs_feature: str
    labels_feature: str
    raw: bool  # whether records that do not describe themselves hold power or magnitude

    def __call__(self, content: memoryview) -> Segment:
        return self.segment(tfexample.decode(content))

    def segment(self, features: dict[str, Any]) -> Segment:
        return Segment(self.frames(features), self._labels(features), _place(features))

    def frames(self, features: dict[str, Any]) -> np.ndarray:
        layout, name = self.layout, self.inputs_feature
        content, own = input_bytes(features, name), described(features)
        if own and own != layout:
            raise InputError(f"was prepared as {own}, and should be {layout}")
        if len(content) != 4 * layout.frames * layout.bins:
            raise InputError(
                f"{name!r} has {len(content):,} bytes, and {layout.frames} frames (data.frames) of {layout.bins} "
                f"float32 bins (data.bins) take {4 * layout.frames * layout.bins:,}"
            )
        frames = np.frombuffer(content, "<f4").reshape(layout.frames, layout.bins)
        lowest = frames.min()
        if not (np.isfinite(lowest) and np.isfinite(frames.max())):
            raise InputError(f"{name!r} holds values that are not finite")
        if own or not self.raw:
            return frames
        if lowest < 0:
            raise InputError(
                f"{name!r} holds negative values, which are no power or magnitude; data.features=plain takes any values"
            )
        return np.log(frames + np.float32(FLOOR))

    def _labels(self, features: dict[str, Any]) -> np.ndarray:
        name, pad = self.labels_feature, self.layout.pad
        labels = _feature(features, name, "data.labels_feature")
        if isinstance(labels, list) or labels.dtype.kind != "i":
            raise InputError(f"{name!r} should be a list of integers")
        tokens = labels.tolist()
        if tokens and not 0 <= min(tokens) <= max(tokens) <= pad:
            outside = min(tokens) if min(tokens) < 0 else max(tokens)
            raise InputError(f"{name!r} holds {outside}, which is outside the vocabulary of 0 to {pad:,}")
        if notes.EOS not in tokens:
            raise InputError(f"{name!r} should end with {notes.EOS}")
        count = tokens.index(notes.EOS) + 1
        if pad in tokens[:count] or not set(tokens[count:]) <= {pad, notes.EOS}:
            raise InputError(f"{name!r} should be tokens and then {notes.EOS}, followed by nothing but padding")
        if count > MAX_LABELS:
            raise InputError(f"{name!r} has {count:,} tokens, and a record may have {MAX_LABELS:,}")
        return labels[:count]


@lru_cache(256)
def _described(text: bytes) -> FrameLayout:
    return read_layout(text)[0]


def described(features: dict[str, Any]) -> FrameLayout | None:
    """What a record of `prepare` says that it holds."""
    texts = features.get(DESCRIPTION)
    return _described(texts[0]) if isinstance(texts, list) and texts else None
