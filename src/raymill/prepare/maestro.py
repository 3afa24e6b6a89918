"""MAESTRO's split file, which says whether each recording is for training, validation or testing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats import tables

_NAME = re.compile(r"maestro-v\d.*\.(csv|json)", re.IGNORECASE)
_COLUMNS = ("audio_filename", "split")
_SPLITS = ("train", "validation", "test")


def stem(name: str) -> str:
    """A name without its ending, and without regard to case or to how the file system spells an accent."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0]).casefold()


def _rows(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Version 3's JSON file is one object of columns, each by the numbers of its rows."""
    names, splits = (record.get(column) for column in _COLUMNS)
    if isinstance(names, dict) and isinstance(splits, dict):
        yield from ({_COLUMNS[0]: name, _COLUMNS[1]: splits.get(row)} for row, name in names.items())
    else:
        yield record


def _read(location: str) -> dict[str, str]:
    listed: dict[str, str] = {}
    for part in tables.slices(location, storage.stat(location).size, _COLUMNS):
        for number, record in part.records(_COLUMNS):
            with blame(part.where(number)):
                if isinstance(record, InputError):
                    raise record
                for row in _rows(record):
                    name, split = (tables.text_field(row, column).strip() for column in _COLUMNS)
                    if (split := split.lower()) not in _SPLITS:
                        raise InputError(f"`split` should be one of {', '.join(_SPLITS)}, not {split!r:.40}")
                    if listed.setdefault(stem(name.replace("\\", "/")), split) != split:
                        raise InputError(f"{name} is in two splits")
    if not listed:
        raise InputError(f"{location}: lists no recordings")
    return listed


@dataclass(frozen=True)
class SplitFile:
    location: str
    listed: dict[str, str]  # the split, by the stem of a recording's relative path

    @classmethod
    def near(cls, files: Sequence[str]) -> "SplitFile | None":
        """The split file beside these recordings, or above their folders, which in MAESTRO are years."""
        folders = set(map(storage.parent, files))
        found = [
            cls(storage.join(folder, name), _read(storage.join(folder, name)))
            for folder in sorted(folders | set(map(storage.parent, folders)))
            for name in sorted(_names(folder))
            if _NAME.fullmatch(name)
        ]
        for other in found[1:]:
            if other.listed != found[0].listed:
                raise InputError(f"{found[0].location} and {other.location} give different splits; keep one")
        return found[0] if found else None

    def names_of(self, recordings: Sequence[str]) -> list[str | None]:
        """Each recording's listed name. Its file may have another ending, or lie outside its year's folder."""
        years, by_file = {name.rpartition("/")[0] for name in self.listed}, defaultdict[str, list[str]](list)
        for name in self.listed:
            by_file[name.rpartition("/")[2]].append(name)

        def listed_as(location: str) -> str | None:
            *_, folder, file = stem(location).split("/")
            if (name := f"{folder}/{file}") in self.listed:
                return name
            return by_file[file][0] if len(by_file[file]) == 1 and folder not in years else None

        return list(map(listed_as, recordings))


def _names(folder: str) -> list[str]:
    try:
        return [] if folder.endswith(":/") else storage.list_names(folder)  # nothing lies above a bucket
    except PermissionError:  # a folder above the user's own
        return []
