"""Which records are for training and which for validation. No recording is on both sides."""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from raymill.config.seq2seq import Data
from raymill.data import splits
from raymill.data.examples import Examples, held_out, held_out_groups
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.records import Records, index_records, record_files
from raymill.errors import InputError, blame
from raymill.formats import tfexample
from raymill.sources.frames import inventory
from raymill.sources.frames.layout import DESCRIPTION, SEGMENTS, SOURCE, FrameLayout
from raymill.sources.frames.segments import Segments, find_decoder, in_reads

_MOST_TASKS = 128
_TASK_BYTES = 64 << 20


def _number(*features: list[bytes] | np.ndarray | None) -> int:
    name = ", ".join(ascii(values.tolist() if isinstance(values, np.ndarray) else values) for values in features)
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def _inspect(segments: Segments, recording_feature: str | None, content: memoryview) -> tuple[int, int, int]:
    """Hashes of the record's recording and of the shard in which `prepare` wrote it, and that shard's records."""
    features = tfexample.decode(content)
    segments.decoder.segment(features)
    if recording_feature is not None and recording_feature not in features:
        raise InputError(f"has no feature {recording_feature!r} (data.recording_feature), which other records have")
    counts = features.get(SEGMENTS) if DESCRIPTION in features else None
    count = int(counts[0]) if isinstance(counts, np.ndarray) and counts.dtype.kind == "i" and len(counts) else 0
    recording = 0 if recording_feature is None else _number(features[recording_feature])
    return recording, _number(features.get("recording"), features.get(SOURCE)) if count else 0, count


def _inspect_all(segments: Segments, recording_feature: str | None, ids: np.ndarray, _: str) -> Part:
    inspect = partial(_inspect, segments, recording_feature)
    found = [result for run in in_reads(ids) for result in segments.records.attempt(run, inspect)]
    good = np.array([result for result in found if isinstance(result, tuple)], np.int64).reshape(-1, 3)
    columns = dict(zip(("recording", "shard", "count"), good.T, strict=True))
    columns["id"] = ids[[isinstance(result, tuple) for result in found]]
    return Part(columns, [str(result) for result in found if isinstance(result, InputError)])


def _survey(indexer: Indexer, segments: Segments, recording_feature: str | None, ids: np.ndarray) -> Index:
    """Reads and checks these records, and notes what `_inspect` says of each."""
    count = int(np.clip(segments.records.spans.size[ids].sum() // _TASK_BYTES, 1, min(len(ids), _MOST_TASKS)))
    tasks = [partial(_inspect_all, segments, recording_feature, part) for part in np.array_split(ids, count)]
    settings = segments.decoder, recording_feature, hashlib.sha256(ids.tobytes()).hexdigest()
    return indexer.scan(segments.records.files, settings, lambda: tasks)


def _names_recordings(segments: Segments, name: str) -> bool:
    ends = np.unique([0, len(segments) - 1])
    named = segments.records.attempt(ends, lambda content: name in tfexample.decode(content))
    if not any(named) and name != Data.model_fields["recording_feature"].default:
        raise InputError(f"{segments.records.where(0)}: has no feature {name!r} (data.recording_feature)")
    return any(found is True for found in named)


def _refuse_cut(records: Records, found: Index, bad: int = 0) -> None:
    """A file that is cut between two records is valid TFRecord, but `prepare`'s records state their count."""
    own = found["count"] > 0
    _, firsts, present = np.unique(found["shard"][own], return_index=True, return_counts=True)
    written = found["count"][own][firsts]
    lost = -present % written  # a shard may be there more than once
    if lost.sum() > bad:
        worst = lost.argmax()
        file = records.files[records.spans.file[found["id"][own][firsts[worst]]]]
        raise InputError(
            f"{file.location}: truncated: a recording lacks {lost[worst]:,} of its {written[worst]:,} records; "
            "run `raymill prepare seq2seq` again"
        )


def _refuse_emptied(records: Records, found: Index) -> None:
    if found["count"].any() and len(empty := np.flatnonzero(np.diff(records.firsts) == 0)):
        raise InputError(
            f"{records.files[empty[0]].location}: truncated: it holds no records; run `raymill prepare seq2seq` again"
        )


def _usable(indexer: Indexer, segments: Segments, data: Data, grouped: bool) -> tuple[Examples, np.ndarray | None]:
    """The segments that are not skipped, and if `grouped` their recordings, where records name them."""
    feature = data.recording_feature if grouped and _names_recordings(segments, data.recording_feature) else None
    records, survey = segments.records, partial(_survey, indexer, segments, feature)
    if not data.skip_bad:
        # A complete shard of `prepare` is one recording, so its first record says all that is needed.
        bounds = np.unique(records.firsts)
        firsts, sizes = survey(bounds[:-1]), np.diff(bounds)
        _refuse_emptied(records, firsts)
        odd = firsts["count"] != sizes
        if len(doubtful := np.flatnonzero(np.repeat(odd & (firsts["count"] > 0), sizes))):
            _refuse_cut(records, survey(doubtful))
        if feature is None or not odd.any():
            return segments, np.repeat(firsts["recording"], sizes) if feature else None
    every = survey(np.arange(len(segments)))
    _refuse_emptied(records, every)
    _refuse_cut(records, every, bad=len(segments) - len(every["id"]))
    return segments.subset(every["id"]), every["recording"] if feature else None


def _files(indexer: Indexer, key: str, location: str) -> tuple[splits.Files, splits.Files]:
    files = record_files(indexer, key, location)
    with blame(key):
        inventory.check(location, files)
    return splits.by_name(indexer, files)


def _segments(indexer: Indexer, files: Sequence[DataFile], data: Data, known: FrameLayout | None) -> Segments:
    records = index_records(indexer, files)
    if not len(records):
        raise InputError(f"{files[0].location}: holds no records" + ", nor do the other files" * (len(files) > 1))
    return Segments(records, find_decoder(records, data, known))


def _validation(indexer: Indexer, files: Sequence[DataFile], data: Data, layout: FrameLayout) -> Examples:
    segments = _segments(indexer, files, data, layout)
    examples = _usable(indexer, segments, data, grouped=False)[0]
    if not data.skip_bad:  # the final evaluation must not be the first to meet a bad record
        _survey(indexer, segments, None, np.arange(len(segments)))
    return examples


def validation_at(indexer: Indexer, location: str, data: Data, layout: FrameLayout) -> Examples:
    files = splits.validation_files(indexer, partial(_files, indexer), "--data", location)
    return _validation(indexer, files, data, layout)


def _held_out(indexer: Indexer, count: int, fraction: float, recordings: np.ndarray | None) -> np.ndarray:
    if recordings is None:  # the last records: neighbours share a recording, so at most one is on both sides
        return np.sort(held_out(count, fraction))
    if not (val := held_out_groups(recordings, fraction)).any():
        indexer.notices.append("there is only one recording, so nothing is held out; see data.val_path")
    return val


def index(
    indexer: Indexer, data: Data, known: FrameLayout | None
) -> tuple[Examples, Examples | None, FrameLayout, bool]:
    """The training and validation examples, what they hold, and whether `prepare` wrote them.

    `known` is what an earlier model was trained on.
    """
    files, val_files = splits.choose(indexer, data, partial(_files, indexer))
    if not files:
        raise InputError(f"data.path: {data.path} holds no training files")
    segments = _segments(indexer, files, data, known)
    layout, records = segments.decoder.layout, segments.records
    examples, recordings = _usable(indexer, segments, data, grouped=bool(data.val_fraction and not val_files))
    indexer.notices.append(f"each segment is {layout}")
    ends = np.unique([0, len(records) - 1])
    prepared = False not in records.attempt(ends, lambda content: DESCRIPTION in tfexample.decode(content))
    if val_files:
        return examples, _validation(indexer, val_files, data, layout), layout, prepared
    if not (val := _held_out(indexer, len(examples), data.val_fraction, recordings)).any():
        return examples, None, layout, prepared
    if not data.skip_bad:
        _survey(indexer, segments, None, np.flatnonzero(val))
    return examples.subset(np.flatnonzero(~val)), examples.subset(np.flatnonzero(val)), layout, prepared
