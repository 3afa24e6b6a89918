"""Reads tables of transcripts, and finds the recording of each row."""

import os
import posixpath
import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from raymill import storage
from raymill.data import archives, splits
from raymill.data.files import DataFile, find_files, list_files, nothing_at, with_suffix
from raymill.data.index import Indexer
from raymill.errors import InputError, blame, notify
from raymill.formats import tables
from raymill.sources.discovery import NOTES
from raymill.sources.frames import audio
from raymill.sources.prompt_files import Records

_PATHS, _TEXTS = ("file_name", "path"), ("sentence", "text", "transcription")
# Common Voice's other tables: clips that its listeners rejected or have not heard, and lists with no transcripts.
_NOT_VALIDATED = re.compile(r"(invalidated|other|reported|clip_durations|(un)?validated_sentences)\.tsv")


@dataclass(frozen=True, slots=True)
class Utterance:
    sound: DataFile
    text: str
    split: str
    where: str
    fit: tuple[int, int]  # how well the row's path names the recording


def _parts(path: str) -> list[str]:
    """A path's folders and name, without regard to how the file system spells an accent."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")).split("/")


class _Recordings:
    """Finds the file that a path means. A table may have been written beside the files, above them or elsewhere."""

    def __init__(self, location: str) -> None:
        self._location, self._by_name = location, defaultdict[str, list[DataFile]](list)
        with blame("--audio", PermissionError):
            self.files = find_files(location, audio.SUFFIXES)
        self._by_path = {"/".join(_parts(file.location)): file for file in self.files}
        self._root = self.files[0].location.removesuffix(self.files[0].name)
        self._folders = {"/".join(_parts(file.location)[:-1]) for file in self.files}
        for file in self.files:
            name = _parts(file.name)[-1]
            self._by_name[name].append(file)
            self._by_name[name.rpartition(".")[0]].append(file)

    def find(self, path: str, table: DataFile) -> tuple[DataFile, tuple[int, int]]:
        """The recording that a row's path means, and how well the path fits it, in case two rows claim it.

        An exact path fits best. Others rank by how many of their folders are right.
        """
        folder, parts = "/".join(_parts(table.location)[:-1]), _parts(path)
        for rank, start in ((2, f"{folder}/"), (2, ""), (1, self._root)):
            if file := self._by_path.get("/".join(_parts(start + path))):
                return file, (rank, 0)

        def folders(location: str) -> list[bool]:
            return [a.casefold() == b.casefold() for a, b in zip(parts[-2::-1], _parts(location)[-2::-1], strict=False)]

        # `anna/1.wav` is never `ben/1.wav`, and nor is the `1.wav` of a table among Anna's recordings.
        within = f"{folder}/" if folder in self._folders else ""
        named = self._by_name.get(parts[-1], ())
        matches = [f for f in named if all(folders(f.name)) and "/".join(_parts(f.location)).startswith(within)]
        if len(matches) > 1:
            raise InputError(f"{path} is ambiguous: it matches {matches[0].name} and {matches[1].name}")
        if not matches:
            is_known = path.lower().endswith(audio.SUFFIXES) or "." not in parts[-1]
            kinds = "" if is_known else f"; they are read from {', '.join(audio.SUFFIXES)} files"
            raise InputError(f"{path!r} is none of the recordings in {self._location}{kinds}")
        return matches[0], (0, sum(takewhile(bool, folders(matches[0].location))))


def _transcripts_among(files: Sequence[DataFile]) -> list[DataFile]:
    """Leaves out the notes on a data set. Of Common Voice's tables it keeps the splits, or else validated.tsv."""
    locations = {file.location for file in files}

    def is_other(file: DataFile) -> bool:
        name, folder = storage.name(file.location), storage.parent(file.location)
        if storage.join(folder, "validated.tsv") not in locations:
            return name.lower() in NOTES
        is_split = name == "validated.tsv" and storage.join(folder, "train.tsv") in locations
        return is_split or bool(_NOT_VALIDATED.fullmatch(name))

    if others := [file.name for file in files if is_other(file)]:
        notify(f"--transcripts: not read: {', '.join(others):.300}")
    return [file for file in files if not is_other(file)]


def find_tables(locations: Sequence[str], output: str) -> list[DataFile]:
    """The tables at these locations, named from their common folder. Those under `output` are left out."""
    found = set[DataFile]()
    for location in locations:
        listed = list_files(location)
        listed = [file for file in listed if not file.location.startswith(f"{output}/")] or listed
        if not (files := _transcripts_among(with_suffix(listed, (*tables.SUFFIXES, *archives.SUFFIXES)))):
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


def _unpacked(indexer: Indexer, files: Sequence[DataFile]) -> dict[DataFile, DataFile]:
    """Each table, which may be one of several in an archive, and the file that it came as."""
    found = {file: file for file in with_suffix(files, tables.SUFFIXES)}
    for file in with_suffix(files, archives.SUFFIXES):
        inside = with_suffix(archives.unpacked(indexer, [file], tables.SUFFIXES), tables.SUFFIXES)
        found |= dict.fromkeys(_transcripts_among(inside), file)
    if not found:
        raise InputError(f"--transcripts: {files[0].location} holds no {' or '.join(tables.SUFFIXES)} file")
    return found


def _splits(indexer: Indexer, files: Sequence[DataFile]) -> dict[DataFile, str]:
    train, dev = splits.by_name(indexer, files)
    return dict.fromkeys(files, "test") | dict.fromkeys(train, "train") | dict.fromkeys(dev, "dev")


def _split_by_folders(indexer: Indexer, utterances: Sequence[Utterance], table: str) -> list[Utterance]:
    """An audio folder may have one table above `train/` and `test/`. It is split as if each had a copy."""
    copies = [DataFile("", 0, 0, posixpath.join(posixpath.dirname(each.sound.name), table)) for each in utterances]
    chosen = _splits(indexer, list(set(copies)))
    return [replace(each, split=chosen[copy]) for each, copy in zip(utterances, copies, strict=True)]


def read(audio_location: str, files: Sequence[DataFile]) -> tuple[list[Utterance], list[str]]:
    """The utterances by the names of their recordings, and a message for each row that gives none."""
    recordings, found, problems = _Recordings(audio_location), dict[DataFile, Utterance](), list[str]()
    with tempfile.TemporaryDirectory(prefix="raymill-") as scratch, (indexer := Indexer(scratch)).naming_originals():
        originals = _unpacked(indexer, files)
        chosen = _splits(indexer, list(originals))
        # Held-out tables come first, so that a recording that two name is not trained on.
        for table in sorted(chosen, key=lambda table: (chosen[table] == "train", table.name)):
            for where, path, text in _rows(table, scratch, problems):
                try:
                    sound, fit = recordings.find(path, originals[table])
                except InputError as error:
                    problems.append(f"{where}: {error}")
                    continue
                new = Utterance(sound, text, chosen[table], where, fit)
                if (old := found.setdefault(sound, new)) is not new:
                    found[sound], other = (new, old) if new.fit > old.fit else (old, new)
                    problems.append(f"{other.where}: {sound.name} is also in {found[sound].where}")
        utterances = sorted(found.values(), key=lambda each: each.sound.name)
        if set(chosen.values()) == {"train"}:
            utterances = _split_by_folders(indexer, utterances, min(storage.name(table.name) for table in chosen))
        problems = list(map(indexer.original, tables.number_lines(problems)))
    if unlisted := [file.name for file in recordings.files if file not in found]:
        notify(f"{len(unlisted):,} recordings have no transcript and are not used, as {unlisted[0]} is not")
    return utterances, problems
