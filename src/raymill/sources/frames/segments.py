"""Records as segments to train on: what they hold, and how they are scaled."""

from collections import Counter
from functools import partial

import numpy as np

from raymill.config.seq2seq import MAX_BINS, Data
from raymill.data.examples import Arrays, Examples
from raymill.data.records import Records
from raymill.errors import InputError
from raymill.formats import tfexample
from raymill.sources.frames.layout import Decoder, FrameLayout, Scaled, Segment, described, input_bytes

DEFAULT_FRAMES = 127
_CQT_BINS = 264
_SCALED: dict[str, Scaled] = {"mel_power": "log_mel", "cqt": "log_cqt"}
_SCALING_SAMPLE = 1024
_RECORDS_PER_READ = 16
# A bin that hardly varies in training, such as one above a low-pass filter, must not be blown up when it does.
_LEAST_SHARE_OF_SPREAD = 0.1


class Segments(Examples):
    def __init__(self, records: Records, decoder: Decoder) -> None:
        self.records, self.decoder = records, decoder
        self.lengths = np.full(len(records), decoder.layout.frames, np.int32)

    def read(self, ids: np.ndarray, salt: int) -> list[Segment]:
        return self.records.read(ids, self.decoder)

    def fetch(self, ids: np.ndarray) -> None:
        self.records.spans.fetch(ids)

    def collate(self, examples: list[Segment]) -> Arrays:
        """The labels are one flat run, longest first, so that attention pads little and nothing else pads at all."""
        ordered = sorted(examples, key=lambda segment: -len(segment.labels))
        labels = np.concatenate([segment.labels for segment in ordered])
        lengths = np.array([len(segment.labels) for segment in ordered])
        before = np.roll(labels, 1)
        before[np.cumsum(lengths) - lengths] = self.decoder.layout.pad
        frames = np.stack([segment.frames for segment in ordered])
        return {"frames": frames, "tokens": before, "labels": labels, "label_lengths": lengths}


def in_reads(ids: np.ndarray) -> list[np.ndarray]:
    """Runs that are small enough to be held decoded."""
    return np.split(ids, range(_RECORDS_PER_READ, len(ids), _RECORDS_PER_READ))


def _implied(data: Data, known: FrameLayout | None, content: memoryview) -> FrameLayout:
    """The layout by one record. Keys come first, then what the record says, then the model's, then the defaults."""
    features = tfexample.decode(content)
    size, own = len(input_bytes(features, data.inputs_feature)), described(features)
    frames = data.frames or getattr(own or known, "frames", DEFAULT_FRAMES)
    bins, rest = (data.bins, 0) if data.bins else divmod(size, 4 * frames)
    if rest or not 0 < bins <= MAX_BINS:
        raise InputError(
            f"{data.inputs_feature!r} has {size:,} bytes, which do not make {frames} frames (data.frames) "
            f"of 1 to {MAX_BINS:,} float32 values"
        )
    kind = data.features or (own.features if own else "cqt" if bins == _CQT_BINS else "mel_power")
    vocab_size = data.vocab_size or (known and known.vocab_size)
    return FrameLayout(frames, bins, _SCALED.get(kind) or kind, vocab_size, bool(own and own.whole_notes))  # type: ignore[arg-type]


def decoder_for(layout: FrameLayout, data: Data) -> Decoder:
    return Decoder(layout, data.inputs_feature, data.labels_feature, raw=data.features in (None, *_SCALED))


def find_layout(records: Records, data: Data, known: FrameLayout | None) -> FrameLayout:
    """The layout that most of these records have, so that an error names the odd one and not the others."""
    sample = np.arange(len(records))
    found = [layout for ids in in_reads(sample) for layout in records.attempt(ids, partial(_implied, data, known))]
    layouts = Counter(layout for layout in found if isinstance(layout, FrameLayout))
    if not layouts:
        raise InputError(found[0])
    layout = layouts.most_common(1)[0][0]
    if known and layout != known:
        option = "--whole-notes" if known.whole_notes else "--onsets-only"
        advice = f"; `raymill prepare seq2seq {option}` writes such labels" * (layout.whole_notes != known.whole_notes)
        raise InputError(f"{records.names[0]}: holds {layout}, and the model is for {known}{advice}")
    for ids in () if data.skip_bad else in_reads(sample):
        records.read(ids, decoder_for(layout, data))
    return layout


def scaling(examples: Examples) -> dict[str, list[float]]:
    """Each bin's mean and standard deviation, over a fixed sample."""
    sample = examples.sample(_SCALING_SAMPLE)
    sums, count = np.zeros((2, 1)), 0
    for ids in in_reads(np.arange(len(sample))):
        frames = np.concatenate([segment.frames for segment in sample.read(ids, 0)], dtype=np.float64)
        sums, count = sums + np.stack([frames.sum(0), np.square(frames).sum(0)]), count + len(frames)
    mean, squares = sums / count
    spread = np.sqrt(np.maximum(squares - mean**2, 0))
    spread = np.maximum(spread, _LEAST_SHARE_OF_SPREAD * spread.mean())
    # A constant bin's deviation is only rounding error, which must not be divided by.
    return {"mean": mean.tolist(), "std": np.where(spread > 1e-6 * np.abs(mean), spread, 1.0).tolist()}
