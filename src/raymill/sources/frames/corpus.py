"""Which records are for training and which for validation. No recording is on both sides."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from raymill.config.seq2seq import Data
from raymill.data import splits
from raymill.data.examples import Examples
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.index_windows import Indexed, over_windows
from raymill.data.parts import Piece
from raymill.data.records import RecordFiles, Records, index_records, record_files
from raymill.errors import InputError, blame
from raymill.formats import tfexample
from raymill.sources.frames import inventory
from raymill.sources.frames.layout import DESCRIPTION, SEGMENTS, SOURCE, Decoder, FrameLayout
from raymill.sources.frames.segments import Segments, decoder_for, find_layout, in_reads

_SAMPLE = 32
_TASK_BYTES = 256 << 20
_NO_EFFECT = {"path", "val_path", "val_fraction", "max_train_examples", "max_val_examples", "cache"}


@dataclass(frozen=True)
class _Survey:
    decoder: Decoder
    recording_feature: str | None
    thorough: bool  # every record is checked


def _number(*features: list[bytes] | np.ndarray | None) -> int:
    name = ", ".join(ascii(values.tolist() if isinstance(values, np.ndarray) else values) for values in features)
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def _inspect(survey: _Survey, content: memoryview) -> tuple[int, int, int]:
    """Hashes of the record's recording and of the shard in which `prepare` wrote it, and that shard's records."""
    features, name = tfexample.decode(content), survey.recording_feature
    survey.decoder.segment(features)
    if name is not None and name not in features:
        raise InputError(f"has no feature {name!r} (data.recording_feature), which other records have")
    counts = features.get(SEGMENTS) if DESCRIPTION in features else None
    count = int(counts[0]) if isinstance(counts, np.ndarray) and counts.dtype.kind == "i" and len(counts) else 0
    recording = 0 if name is None else _number(features[name])
    return recording, _number(features.get("recording"), features.get(SOURCE)) if count else 0, count


def _inspect_run(survey: _Survey, file: RecordFiles, located: Index, run: tuple[int, int], _: str) -> Part:
    """The usable ones among some of a file's records. It notes how many there are of each of `prepare`'s shards."""
    index = located.with_rows(located.read([run]))
    records, inspect = file.records(index), partial(_inspect, survey)
    ids = np.arange(len(records))
    (first,) = records.attempt(ids[:1], inspect)
    # A complete shard of `prepare` is one recording, so its first record says all that is needed.
    says_all = isinstance(first, tuple) and (first[2] == len(located) or not (first[2] or survey.recording_feature))
    if says_all and not survey.thorough:
        found = [first] * len(ids)
    else:
        found = [result for some in in_reads(ids) for result in records.attempt(some, inspect)]
    good = [result for result in found if isinstance(result, tuple)]
    usable = np.array([isinstance(result, tuple) for result in found])
    columns = {name: values[usable] for name, values in index.columns.items() if name != "part"}
    columns["recording"] = np.array([result[0] for result in good], np.int64)
    shards = Counter(result[1:] for result in good if result[2])
    problems = [str(result) for result in found if isinstance(result, InputError)]
    return Part(columns, problems, [[*shard, present] for shard, present in shards.items()])


def _refuse_cut(surveyed: Index, files: RecordFiles, bad: int) -> None:
    """A file that is cut between two records is valid TFRecord, but `prepare`'s records state their count."""
    present, firsts = Counter[int](), dict[int, tuple[int, str]]()
    for name, notes in zip(files.names, surveyed.notes, strict=True):
        for shard, written, count in notes:
            present[shard] += count
            firsts.setdefault(shard, (written, name))
    lost = Counter({shard: -present[shard] % firsts[shard][0] for shard in present})  # a shard may be there twice
    if lost.total() > bad:
        ((shard, count),) = lost.most_common(1)
        raise InputError(
            f"{firsts[shard][1]}: truncated: a recording lacks {count:,} of its {firsts[shard][0]:,} records; "
            "run `raymill prepare seq2seq` again"
        )


def _sampled(records: Records, data: Data, known: FrameLayout | None) -> dict[str, Any]:
    """What a few records say of all: their layout, whether they name recordings, and whether `prepare` wrote them."""
    ends = records.attempt(np.unique([0, len(records) - 1]), lambda content: set(tfexample.decode(content)))
    return {
        "layout": asdict(find_layout(records, data, known)),
        "named": any(isinstance(features, set) and data.recording_feature in features for features in ends),
        "prepared": all(DESCRIPTION in features for features in ends if isinstance(features, set)),
    }


def _segments(files: RecordFiles, decoder: Decoder, index: Index) -> Segments:
    return Segments(files.records(index), decoder)


def _indexed(
    indexer: Indexer, files: Sequence[DataFile], data: Data, known: FrameLayout | None, grouped: bool, thorough: bool
) -> tuple[Indexed, FrameLayout, bool]:
    """The segments that are not skipped, and if `grouped` by their recordings, where records name them."""
    located, where = index_records(indexer, files)
    if not len(located):
        raise InputError(f"{files[0].location}: holds no records" + ", nor do the other files" * (len(files) > 1))
    sample = np.unique(np.linspace(0, len(located) - 1, _SAMPLE).astype(np.int64))
    settings = "sample", located.key, data.model_dump(exclude=_NO_EFFECT), known
    facts = indexer.remembered(settings, lambda: _sampled(where.records(located.some(sample)), data, known))
    layout, feature = FrameLayout(**facts["layout"]), data.recording_feature
    if grouped and not facts["named"] and feature != Data.model_fields["recording_feature"].default:
        raise InputError(f"{files[0].location}: record 1: has no feature {feature!r} (data.recording_feature)")
    survey = _Survey(
        decoder_for(layout, data), feature if grouped and facts["named"] else None, thorough or data.skip_bad
    )
    counts = np.diff(located.firsts).tolist()
    steps = [max(1, -(-count // (file.size // _TASK_BYTES + 1))) for file, count in zip(files, counts, strict=True)]
    runs = [
        (at, start, min(start + steps[at], count))
        for at, count in enumerate(counts)
        for start in range(0, count, steps[at])
    ]

    def tasks() -> Iterator[Piece]:
        for at, start, stop in runs:
            run = start, stop
            yield Piece(partial(_inspect_run, survey, where.of([at]), located.part(at), run), [where.names[at]], run)

    surveyed, of_runs = indexer.look_at(files, survey, tasks), where.of([at for at, *_ in runs])
    if any(surveyed.notes) and 0 in counts:
        raise InputError(
            f"{where.names[counts.index(0)]}: truncated: it holds no records; run `raymill prepare seq2seq` again"
        )
    _refuse_cut(surveyed, of_runs, bad=len(located) - len(surveyed))
    # Without recordings, the last records are held out: neighbours share one, so at most one is on both sides.
    groups = itemgetter("recording") if survey.recording_feature else None
    return Indexed(surveyed, partial(_segments, of_runs, survey.decoder), groups), layout, facts["prepared"]


def _files(indexer: Indexer, key: str, location: str) -> tuple[splits.Files, splits.Files]:
    files = record_files(indexer, key, location)
    with blame(key):
        inventory.check(location, files)
    return splits.by_name(indexer, files)


def _validation(indexer: Indexer, files: Sequence[DataFile], data: Data, layout: FrameLayout) -> Examples:
    # The final evaluation must not be the first to meet a bad record.
    return _indexed(indexer, files, data, layout, grouped=False, thorough=True)[0].split(indexer, 0)[0]


def validation_at(indexer: Indexer, location: str, data: Data, layout: FrameLayout) -> Examples:
    files = splits.validation_files(indexer, partial(_files, indexer), "--data", location)
    return _validation(indexer, files, data, layout)


def _read_all(examples: Examples) -> int:
    return sum(len(examples.read(ids, 0)) for ids in in_reads(np.arange(len(examples))))


def index(
    indexer: Indexer, data: Data, known: FrameLayout | None
) -> tuple[Examples, Examples | None, FrameLayout, bool]:
    """The training and validation examples, what they hold, and whether `prepare` wrote them.

    `known` is what an earlier model was trained on.
    """
    files, val_files = splits.choose(indexer, data, partial(_files, indexer))
    if not files:
        raise InputError(f"data.path: {data.path} holds no training files")
    fraction = 0 if val_files else data.val_fraction
    indexed, layout, prepared = _indexed(indexer, files, data, known, grouped=bool(fraction), thorough=False)
    indexer.notices.append(f"each segment is {layout}")
    train, val = indexed.split(indexer, fraction)
    if val and not data.skip_bad:
        over_windows(indexer, val, ("checked", indexed.index.key, fraction), _read_all)
    if fraction and indexed.groups and not val:
        indexer.notices.append("there is only one recording, or very few, so nothing is held out; see data.val_path")
    return train, _validation(indexer, val_files, data, layout) if val_files else val, layout, prepared
