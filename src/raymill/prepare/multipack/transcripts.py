"""Reads tables of transcripts, and finds the recording of each row."""

import os
import posixpath
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raymill import storage
from raymill.data import archives, splits
from raymill.data.files import DataFile, find_files, list_files, nothing_at, with_suffix
from raymill.data.index import Indexer
from raymill.errors import InputError, blame, notify
from raymill.formats import tables
from raymill.sources.frames import audio
from raymill.sources.prompt_files import Records

_PATHS, _TEXTS = ("file_name", "path"), ("sentence", "text", "transcription")


@dataclass(frozen=True, slots=True)
class Utterance:
    sound: DataFile
    text: str
    split: str
    where: str


def _parts(path: str) -> list[str]:
    """Without regard to how the file system spells an accent."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")).split("/")


class _Recordings:
    """Finds the file that a path means. A table may have been written beside the files, above them or elsewhere."""

    def __init__(self, location: str) -> None:
        self._location, self._by_name = location, defaultdict[str, list[DataFile]](list)
        with blame("--audio", PermissionError):
            self.files = find_files(location, audio.SUFFIXES)
        self._by_path = {"/".join(_parts(file.location)): file for file in self.files}
        self._root = self.files[0].location.removesuffix(self.files[0].name)
        for file in self.files:
            name = _parts(file.name)[-1]
            self._by_name[name].append(file)
            self._by_name[name.rpartition(".")[0]].append(file)

    def find(self, path: str, table: DataFile) -> DataFile:
        for start in (f"{storage.parent(table.location)}/", self._root, ""):
            if file := self._by_path.get("/".join(_parts(start + path))):
                return file
        parts = _parts(path)

        def agrees(file: DataFile) -> bool:
            """`anna/1.wav` is never `ben/1.wav`."""
            return all(a == b for a, b in zip(parts[-2::-1], _parts(file.name)[-2::-1], strict=False))

        matches = list(filter(agrees, self._by_name.get(parts[-1], ())))
        if len(matches) > 1:
            raise InputError(f"{path} is ambiguous: it matches {matches[0].name} and {matches[1].name}")
        if not matches:
            raise InputError(f"{path!r} is none of the recordings in {self._location}")
        return matches[0]


def find_tables(locations: Sequence[str]) -> list[DataFile]:
    """Named from the folder that they have in common."""
    found = set[DataFile]()
    for location in locations:
        if not (files := with_suffix(list_files(location), (*tables.SUFFIXES, *archives.SUFFIXES))):
            raise InputError(f"--transcripts: {nothing_at(location, tables.SUFFIXES)}")
        found.update(files)
    start = os.path.commonprefix([file.location for file in found]).rfind("/") + 1  # noqa: RUF071
    return sorted({replace(file, name=file.location[start:]) for file in found}, key=lambda file: file.name)


def _column(record: dict[str, Any], names: Sequence[str]) -> str:
    for name in names:
        if name in record:
            return name
    raise InputError(f"has no {' or '.join(f'`{name}`' for name in names)}; {tables.keys_of(record)}")


def _rows(table: DataFile, scratch: str, problems: list[str]) -> Iterator[tuple[str, str, str]]:
    """Where each row is, its path and its text."""
    for number, (where, record) in enumerate(Records(table.location, scratch, (*_PATHS, *_TEXTS), kind="transcripts")):
        try:
            path, text = (tables.text_field(record, _column(record, names)).strip() for names in (_PATHS, _TEXTS))
            if not text:
                raise InputError(f"{path} has no transcript")
        except InputError as error:
            if not number and not all(set(names) & set(record) for names in (_PATHS, _TEXTS)):
                raise InputError(f"{where}: {error}") from error
            problems.append(f"{where}: {error}")
            continue
        yield where, path, text


def read(audio_location: str, files: Sequence[DataFile]) -> tuple[list[Utterance], list[str]]:
    """The utterances by the names of their recordings, and a message for each row that gives none."""
    recordings, found, problems = _Recordings(audio_location), dict[DataFile, Utterance](), list[str]()
    with tempfile.TemporaryDirectory(prefix="raymill-") as scratch:
        train, dev = splits.by_name(Indexer(scratch), files)
        for table in files:
            split = "train" if table in train else "dev" if table in dev else "test"
            for where, path, text in _rows(table, scratch, problems):
                try:
                    sound = recordings.find(path, table)
                    if sound in found:
                        raise InputError(f"{path} is also in {found[sound].where}")
                    found[sound] = Utterance(sound, text, split, where)
                except InputError as error:
                    problems.append(f"{where}: {error}")
    if unlisted := [file.name for file in recordings.files if file not in found]:
        notify(f"{len(unlisted):,} recordings have no transcript and are not used, as {unlisted[0]} is not")
    return sorted(found.values(), key=lambda each: each.sound.name), tables.number_lines(problems)
