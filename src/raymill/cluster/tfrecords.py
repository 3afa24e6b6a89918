"""`raymill.read_tfrecords`."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import ray

from raymill import storage
from raymill.cluster.datasets import Paths, from_calls
from raymill.data.records import find_record_files
from raymill.errors import InputError
from raymill.formats import tfexample, tfrecord
from raymill.formats.tfrecord_index import locate_records

TASK_BYTES = 64 << 20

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


def _read(location: str, part: _Range, raw: bool) -> Iterator[pa.Table]:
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
    named = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in named for file in find_record_files(storage.resolve(path))]
    large = [file.location for file in files if file.size > 2 * TASK_BYTES]
    found = ray.get([ray.remote(_ranges).remote(location, TASK_BYTES) for location in large]) if large else []
    if problem := next((ranges for ranges in found if isinstance(ranges, InputError)), None):
        raise problem
    parts = dict(zip(large, found, strict=True))
    return from_calls(
        [partial(_read, file.location, part, raw) for file in files for part in parts.get(file.location, _WHOLE)]
    )
