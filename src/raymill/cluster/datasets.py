"""Ray Datasets from calls, and the public readers."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data.block import BlockMetadata

from raymill import storage
from raymill.data.files import find_files
from raymill.errors import blame
from raymill.formats import zips

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
type Read = Callable[[], Iterable[pa.Table]]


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


def locations(paths: Paths, suffixes: tuple[str, ...]) -> list[str]:
    named = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [file.location for path in named for file in find_files(storage.resolve(path), suffixes)]


def _read_entries(location: str, entries: list[zips.Entry]) -> Iterator[pa.Table]:
    contents = []
    for entry, raw in zip(entries, zips.read_raw(location, entries), strict=True):
        with blame(f"{location}: {entry.name}"):
            contents.append(zips.unpack_entry(raw, entry))
    names = [entry.name for entry in entries]
    yield pa.table({"path": [location] * len(entries), "name": names, "bytes": pa.array(contents, pa.binary())})


def read_zips(paths: Paths) -> "ray.data.Dataset":
    """A row for each file in the archives at a path, folder, glob or URI: `path`, `name` and its checked `bytes`."""
    archives = locations(paths, (".zip",))
    return from_calls(
        [partial(_read_entries, at, run) for at in archives for run in zips.batches(zips.list_entries(at))]
    )
