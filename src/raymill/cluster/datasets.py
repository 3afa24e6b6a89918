"""Ray Datasets from calls, and the public readers."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data.block import BlockAccessor, BlockMetadata

from raymill import storage
from raymill.data.files import find_files
from raymill.data.records import find_record_files
from raymill.errors import InputError, blame
from raymill.formats import npz, tfexample, tfrecord, zips
from raymill.formats.tfrecord import locate_records

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
type Read = Callable[[], Iterable[pa.Table]]

TASK_BYTES = 64 << 20  # of a large TFRecord file


class _Calls(ray.data.Datasource):
    def __init__(self, reads: Sequence[Read]) -> None:
        super().__init__()
        self._reads = reads

    def get_name(self) -> str:
        return "Raymill"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown) for read in self._reads]


def from_calls(reads: Sequence[Read], **options: Any) -> "ray.data.Dataset":
    """A Dataset with a task for each call."""
    return ray.data.read_datasource(_Calls(reads), override_num_blocks=max(1, len(reads)), **options)


def _resolved(paths: Paths) -> list[str]:
    return list(map(storage.resolve, [paths] if isinstance(paths, str | os.PathLike) else paths))


def _read_entries(location: str, entries: list[zips.Entry]) -> Iterator[pa.Table]:
    contents = []
    for entry, raw in zip(entries, zips.read_raw(location, entries), strict=True):
        with blame(f"{location}: {entry.name}"):
            contents.append(zips.unpack_entry(raw, entry))
    names = [entry.name for entry in entries]
    yield pa.table({"path": [location] * len(entries), "name": names, "bytes": pa.array(contents, pa.binary())})


def read_zips(paths: Paths) -> "ray.data.Dataset":
    """A row for each file in the archives at a path, folder, glob or URI: `path`, `name` and its checked `bytes`."""
    archives = [file.location for path in _resolved(paths) for file in find_files(path, (".zip",))]
    batches = [(archive, entries) for archive in archives for entries in zips.batches(zips.list_entries(archive))]
    return from_calls([partial(_read_entries, *batch) for batch in batches])


def _read_arrays(location: str, per_file: bool) -> Iterator[pa.Table]:
    arrays = {
        name: member.array[None] if per_file else member.array for name, member in npz.read_members(location).items()
    }
    lengths = {array.shape[:1] for array in arrays.values()}
    if "path" in arrays:
        raise InputError(f"{location}: holds an array named `path`, which is the column of the file's location")
    if len(lengths) != 1 or lengths == {()}:
        shapes = ", ".join(f"`{name}` {array.shape}" for name, array in arrays.items()) or "none"
        raise InputError(f"{location}: its arrays ({shapes}) share no first axis; per_file=True gives a row a file")
    if count := lengths.pop()[0]:
        yield BlockAccessor.batch_to_block({"path": [location] * count, **arrays})


def read_npz(paths: Paths, *, per_file: bool = False) -> "ray.data.Dataset":
    """The npz files at a path, folder, glob or URI, with the column `path` and a column for each checked array.

    A row is one index along the arrays' first axis, or with `per_file` a whole file.
    """
    files = [file.location for path in _resolved(paths) for file in find_files(path, (".npz",))]
    return from_calls([partial(_read_arrays, file, per_file) for file in files])


# The offsets at which a task starts and stops, and the number of its first record.
_Range = tuple[int, int | None, int]
_WHOLE: list[_Range] = [(0, None, 1)]


def _ranges(location: str, size: int) -> list[_Range] | InputError:
    try:
        if tfrecord.compression(location):
            return _WHOLE
        bounds, _ = locate_records(location)
    except InputError as error:
        return error  # raised here, Ray would bury its message in a traceback
    cuts = np.unique([*np.searchsorted(bounds, np.arange(0, bounds[-1], size)), len(bounds) - 1]).tolist()
    return [(int(bounds[first]), int(bounds[last]), first + 1) for first, last in pairwise(cuts)]


def _read_records(location: str, part: _Range, raw: bool) -> Iterator[pa.Table]:
    contents, first = tfrecord.read_records(location, *part), part[2]
    if not raw:
        yield from tfexample.to_tables(contents, location, first)
        return
    rows, size = [], 0
    for number, content in enumerate(contents, first):
        rows.append({"path": location, "record": number, "bytes": bytes(content)})
        if (size := size + len(content) + len(location)) > tfexample.TABLE_BYTES:
            yield pa.Table.from_pylist(rows)
            rows, size = [], 0
    if rows:
        yield pa.Table.from_pylist(rows)


def read_tfrecords(paths: Paths, *, raw: bool = False) -> "ray.data.Dataset":
    """A row for each record of the TFRecord files at a path, folder, glob or URI, with both its CRCs checked.

    Each feature of an `Example` is a column of lists, and each feature list of a `SequenceExample` a column of lists
    of lists. With `raw`, records of any kind give `path`, `record` and `bytes`. A large plain file is read in parallel.
    """
    files = [file for path in _resolved(paths) for file in find_record_files(path)]
    large = [file.location for file in files if file.size > 2 * TASK_BYTES]
    found = ray.get([ray.remote(_ranges).remote(location, TASK_BYTES) for location in large]) if large else []
    if problem := next((ranges for ranges in found if isinstance(ranges, InputError)), None):
        raise problem
    ranges = dict(zip(large, found, strict=True))
    parts = [(file.location, part) for file in files for part in ranges.get(file.location, _WHOLE)]
    return from_calls([partial(_read_records, *part, raw) for part in parts])
