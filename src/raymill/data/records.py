"""TFRecord files as numbered records that can be read in any order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from raymill import storage
from raymill.data import files as data_files
from raymill.data.files import DataFile
from raymill.data.index import Indexer, Part
from raymill.data.spans import Spans
from raymill.errors import InputError, blame
from raymill.formats import tfrecord
from raymill.formats.tfrecord import locate_records

_KIND = (".tfrecord",)


def _only_records(location: str, files: Sequence[DataFile]) -> list[DataFile]:
    """A file that is named by itself may have any name."""
    if not (chosen := [file for file in files if file.location == location or tfrecord.has_record_name(file.name)]):
        raise data_files.nothing_at(location, _KIND)
    return chosen


def find_record_files(location: str) -> list[DataFile]:
    return _only_records(location, data_files.list_files(location))


@dataclass(frozen=True)
class Records:
    files: Sequence[DataFile]
    spans: Spans  # in the files, or in their unpacked copies
    crcs: np.ndarray

    def __len__(self) -> int:
        return len(self.spans.file)

    @property
    def firsts(self) -> np.ndarray:
        """Where each file's records begin, and then the count of all."""
        return np.searchsorted(self.spans.file, np.arange(len(self.files) + 1))

    def where(self, record: int) -> str:
        file = self.spans.file[record]
        return f"{self.files[file].location}: record {record - np.searchsorted(self.spans.file, file) + 1}"

    def attempt[T](self, ids: np.ndarray, decode: Callable[[memoryview], T]) -> list[T | InputError]:
        """Each record's checked content, decoded, or else what is wrong with it."""
        results: list[T | InputError] = []
        for record, framed in zip(ids.tolist(), self.spans.read(ids), strict=True):
            try:
                results.append(decode(tfrecord.content_of(framed, self.crcs[record])))
            except InputError as error:
                results.append(InputError(f"{self.where(record)}: {error}"))
        return results

    def read[T](self, ids: np.ndarray, decode: Callable[[memoryview], T]) -> list[T]:
        results = self.attempt(ids, decode)
        for result in results:
            if isinstance(result, InputError):
                raise result
        return results  # type: ignore[return-value]


def _locate(location: str, copy: str) -> Part:
    if packed := bool(tfrecord.compression(location)):
        with storage.open_output(copy) as file:
            tfrecord.write_records(file, tfrecord.read_records(location))
    bounds, crcs = locate_records(copy if packed else location)
    sizes = np.diff(bounds).astype(np.int32)
    return Part({"offset": bounds[:-1], "size": sizes, "crc": crcs, "unpacked": np.full(len(sizes), packed)})


def record_files(indexer: Indexer, key: str, location: str) -> list[DataFile]:
    """The TFRecord files at the location that config key `key` names."""
    with blame(key, PermissionError):
        find_record_files(location)  # for its message
    files = indexer.find(key, location, ("",))
    with blame(key):
        return _only_records(location, files)


def index_records(indexer: Indexer, files: Sequence[DataFile]) -> Records:
    """Compressed files are unpacked into the cache."""
    index = indexer.scan(files, "tfrecord", lambda: [partial(_locate, file.location) for file in files])
    unpacked = set(np.unique(index["part"][index["unpacked"].astype(bool)]).tolist())
    locations = [index.written[number] if number in unpacked else file.location for number, file in enumerate(files)]
    return Records(files, Spans(locations, index["part"], index["offset"], index["size"]), index["crc"])
