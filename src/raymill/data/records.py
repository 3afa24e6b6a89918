"""TFRecord files as numbered records that can be read in any order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from raymill import storage
from raymill.data import files as data_files
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.parts import Piece
from raymill.data.spans import Spans
from raymill.errors import InputError, blame
from raymill.formats import tfrecord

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
    names: Sequence[str]  # of the files, as the user knows them
    spans: Spans  # in the files, or in their unpacked copies
    crcs: np.ndarray
    numbers: np.ndarray  # within each file

    def __len__(self) -> int:
        return len(self.spans.file)

    def where(self, record: int) -> str:
        return f"{self.names[self.spans.file[record]]}: record {self.numbers[record] + 1}"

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


@dataclass(frozen=True)
class RecordFiles:
    """The file behind each part of an index: its name, and where it or its unpacked copy can be read."""

    names: list[str]
    locations: list[str]

    def records(self, index: Index) -> Records:
        spans = Spans(self.locations, index["part"], index["offset"], index["size"], version=index.key)
        return Records(self.names, spans, index["crc"], index["number"])

    def of(self, parts: Sequence[int]) -> "RecordFiles":
        return RecordFiles([self.names[part] for part in parts], [self.locations[part] for part in parts])


def _locate(location: str, copy: str) -> Part:
    if packed := bool(tfrecord.compression(location)):
        with storage.open_output(copy) as file:
            tfrecord.write_records(file, tfrecord.read_records(location))
    bounds, crcs = tfrecord.locate_records(copy if packed else location)
    columns = {"offset": bounds[:-1], "size": np.diff(bounds).astype(np.int32), "crc": crcs}
    return Part(columns | {"number": np.arange(len(crcs), dtype=np.uint32)}, notes=packed)


def record_files(indexer: Indexer, key: str, location: str) -> list[DataFile]:
    """The TFRecord files at the location that config key `key` names."""
    with blame(key, PermissionError):
        find_record_files(location)  # for its message
    files = indexer.find(key, location, ("",))
    with blame(key):
        return _only_records(location, files)


def index_records(indexer: Indexer, files: Sequence[DataFile]) -> tuple[Index, RecordFiles]:
    """A part for each file. Compressed ones are unpacked into the cache."""
    names = [file.location for file in files]
    index = indexer.scan(files, "tfrecord", lambda: [Piece(partial(_locate, name), [name]) for name in names])
    copies = zip(names, index.written, index.notes, strict=True)
    return index, RecordFiles(names, [copy if packed else name for name, copy, packed in copies])
