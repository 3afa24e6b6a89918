"""Which records are for training and which for validation. No recording is on both sides."""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from raymill import storage
from raymill.data.examples import Examples, held_out, split
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.records import index_records, record_files
from raymill.errors import InputError
from raymill.formats import tfexample
from raymill.recipes.causal.splits import own_split
from raymill.recipes.seq2seq.layout import DESCRIPTION, SEGMENTS, Layout
from raymill.recipes.seq2seq.segments import Segments, find_decoder, in_reads
from raymill.recipes.seq2seq.settings import Data

# `prepare` keeps this file in its output until every recording is done.
UNFINISHED = "UNFINISHED"
_MOST_TASKS = 128
_TASK_BYTES = 64 << 20


def _inspect(segments: Segments, recording_feature: str | None, content: memoryview) -> tuple[int, int]:
    """A number that stands for the record's recording, and that recording's count of records if `prepare` wrote it."""
    features = tfexample.decode(content)
    segments.decoder.segment(features)
    if recording_feature is None:
        return 0, 0
    if recording_feature not in features:
        raise InputError(f"has no feature {recording_feature!r} (data.recording_feature), which other records have")
    values = features[recording_feature]
    name = ascii(values if isinstance(values, list) else values.tolist())
    counts = features.get(SEGMENTS) if DESCRIPTION in features else None
    count = int(counts[0]) if isinstance(counts, np.ndarray) and counts.dtype.kind == "i" and len(counts) else 0
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]), count


def _inspect_all(segments: Segments, recording_feature: str | None, ids: np.ndarray, _: str) -> Part:
    inspect = partial(_inspect, segments, recording_feature)
    found = [result for run in in_reads(ids) for result in segments.records.attempt(run, inspect)]
    good = np.array([result for result in found if isinstance(result, tuple)], np.int64).reshape(-1, 2)
    columns = {"id": ids[[isinstance(result, tuple) for result in found]], "recording": good[:, 0], "count": good[:, 1]}
    return Part(columns, [str(result) for result in found if isinstance(result, InputError)])


def _survey(indexer: Indexer, segments: Segments, recording_feature: str | None, ids: np.ndarray) -> Index:
    """Reads these records whole: all of them, or the first of each file."""
    count = int(np.clip(segments.records.spans.size[ids].sum() // _TASK_BYTES, 1, min(len(ids), _MOST_TASKS)))
    tasks = [partial(_inspect_all, segments, recording_feature, part) for part in np.array_split(ids, count)]
    return indexer.scan(segments.records.files, (segments.decoder, recording_feature, len(ids)), lambda: tasks)


def _names_recordings(segments: Segments, name: str) -> bool:
    ends = np.unique([0, len(segments) - 1])
    return any(found is True for found in segments.records.attempt(ends, lambda item: name in tfexample.decode(item)))


def _usable(indexer: Indexer, segments: Segments, data: Data, grouped: bool) -> tuple[Examples, np.ndarray | None]:
    """The segments that are not skipped, and if `grouped` their recordings, where records name them."""
    feature = data.recording_feature if grouped and _names_recordings(segments, data.recording_feature) else None
    if not data.skip_bad:
        if feature is None:
            return segments, None
        # A shard of `prepare` is one recording, which spares reading the rest of it.
        bounds = np.unique(segments.records.firsts)
        firsts = _survey(indexer, segments, feature, bounds[:-1])
        if np.array_equal(firsts["count"], np.diff(bounds)):
            return segments, np.repeat(firsts["recording"], np.diff(bounds))
    every = _survey(indexer, segments, feature, np.arange(len(segments)))
    return segments.subset(every["id"]), every["recording"] if feature else None


def _files(indexer: Indexer, key: str, location: str) -> list[DataFile]:
    files = record_files(indexer, key, location)
    for folder in {storage.parent(file.location) for file in files}:
        if storage.exists(storage.join(folder, UNFINISHED)):
            raise InputError(f"{key}: `raymill prepare seq2seq` has not finished {folder}; run it again")
    return files


def _segments(indexer: Indexer, files: Sequence[DataFile], data: Data, known: Layout | None) -> Segments:
    records = index_records(indexer, files)
    if not len(records):
        raise InputError(f"{files[0].location}: holds no records" + ", nor do the other files" * (len(files) > 1))
    return Segments(records, find_decoder(records, data, known))


def _validation(indexer: Indexer, files: Sequence[DataFile], data: Data, layout: Layout) -> Examples:
    return _usable(indexer, _segments(indexer, files, data, layout), data, grouped=False)[0]


def _validation_files(indexer: Indexer, key: str, location: str) -> list[DataFile]:
    others, val = own_split(indexer, _files(indexer, key, location))
    return val or others


def validation_at(indexer: Indexer, location: str, data: Data, layout: Layout) -> Examples:
    return _validation(indexer, _validation_files(indexer, "--data", location), data, layout)


def index(indexer: Indexer, data: Data, known: Layout | None) -> tuple[Examples, Examples | None, Layout]:
    """The training and validation examples, and what they hold. `known` is what an earlier model was trained on."""
    files, val_files = own_split(indexer, _files(indexer, "data.path", data.path))
    if data.val_path:
        val_files = _validation_files(indexer, "data.val_path", data.val_path)
        held = {file.location for file in val_files}
        files = [file for file in files if file.location not in held] or files
    segments = _segments(indexer, files, data, known)
    layout = segments.decoder.layout
    examples, recordings = _usable(indexer, segments, data, grouped=bool(data.val_fraction and not val_files))
    indexer.notices.append(f"each segment is {layout}")
    if val_files:
        return examples, _validation(indexer, val_files, data, layout), layout
    if recordings is not None:
        train, val = split(examples, data.val_fraction, recordings)
        if val is None:
            indexer.notices.append("there is only one recording, so nothing is held out; see data.val_path")
        return train, val, layout
    # Neighbouring records come from the same recording, so a tail shares one recording at most.
    ids = np.arange(len(examples))
    cut = len(ids) - int(held_out(len(ids), data.val_fraction).sum())
    return examples.subset(ids[:cut]), examples.subset(ids[cut:]) if cut < len(ids) else None, layout
