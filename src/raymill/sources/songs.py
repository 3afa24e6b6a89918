"""Finds songs and reads their events: DadaGP's files and metadata, and JSON lists of records with text."""

import codecs
import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ijson

from raymill import storage
from raymill.data.files import DataFile, in_runs, with_suffix
from raymill.errors import InputError, blame
from raymill.formats import tables

METADATA, EVENT_LIST = "_dadagp_all_metadata.json", "_dadagp_all_tokens.json"
MEASURE, END = "new_measure", "end"
MAX_SONG_BYTES = 64 << 20
_GROUP_BYTES = 8 << 20


def read_events(location: str) -> list[str]:
    """A file with one event a line."""
    (content,) = storage.read_ranges(location, [(0, MAX_SONG_BYTES + 1)])
    if len(content) > MAX_SONG_BYTES:
        raise InputError(f"{location}: a song may have {MAX_SONG_BYTES:,} bytes")
    with blame(f"{location}: not UTF-8", UnicodeDecodeError):
        text = content.decode("utf-8-sig")
    if "\0" in text:
        raise InputError(f"{location}: not UTF-8 text (it has zero bytes, as UTF-16 does)")
    return list(filter(None, map(str.strip, text.splitlines())))


@contextmanager
def _json(location: str, opening: bytes) -> Iterator[Any]:
    """A JSON file, to be parsed as it is read."""
    with storage.open_input(location) as file:
        head = file.read(1 << 12)
        file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
        if not head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(opening) or b"\0" in head:
            kind = "list" if opening == b"[" else "object"
            raise InputError(f"{location}: should be UTF-8, and hold one JSON {kind}")
        try:
            yield file
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise InputError(f"{location}: not valid JSON: {cause.splitlines()[0]}") from error


@dataclass(frozen=True)
class SongFiles:
    """Files that one task reads."""

    locations: list[str]

    def songs(self, problems: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Where each song is, and its events."""
        for location in self.locations:
            try:
                events = read_events(location)
                if events[-1:] != [END]:
                    raise InputError(
                        f"{location}: a song has one event a line and ends with `{END}`, and this does not; "
                        "plain text belongs in a .jsonl or .parquet file"
                    )
            except InputError as error:
                problems.append(str(error))
                continue
            yield location, events


@dataclass(frozen=True)
class SongList:
    """Part of a JSON list of records, each with a song or a part of one, its events joined by spaces."""

    piece: tables.Slice
    column: str

    @property
    def locations(self) -> list[str]:
        return [self.piece.location]

    def songs(self, problems: list[str]) -> Iterator[tuple[str, list[str]]]:
        records, text_of = self.piece.records([self.column]), partial(tables.text_field, column=self.column)
        for number, text in self.piece.parsed(records, text_of, problems):
            yield self.piece.where(number), text.split()


type Songs = SongFiles | SongList


def in_groups(files: Sequence[DataFile], column: str) -> list[Songs]:
    lists = {file: tables.slices(file.location, file.size) for file in with_suffix(files, (".json",))}
    runs = in_runs([file for file in files if file not in lists], _GROUP_BYTES)
    return [
        *(SongList(piece, column) for pieces in lists.values() for piece in pieces),
        *(SongFiles([file.location for file in run]) for run in runs),
    ]


def listed_events(file: DataFile) -> list[str]:
    with _json(file.location, b"[") as content:
        events = list(ijson.items(content, "item"))
    if not all(isinstance(event, str) for event in events):
        raise InputError(f"{file.location}: should be a list of events, each a string")
    return [event.strip() for event in events if event.strip()]


def _genre(name: str) -> str:
    return name.strip().lower().removeprefix("genre:").replace(" ", "_")


def _described(metadata: DataFile) -> Iterator[tuple[str, set[str], bool]]:
    """Each song's path, its genres, and whether it is for validation."""
    with _json(metadata.location, b"{") as file:
        for path, record in ijson.kvitems(file, ""):
            genres = record.get("genre_tokens") or [] if isinstance(record, dict) else None
            if not isinstance(genres, list) or not all(isinstance(genre, str) for genre in genres):
                raise InputError(f"{metadata.location}: {path} should be a record whose `genre_tokens` is a list")
            if (held_out := record.get("validation_set")) not in (True, False, None):
                raise InputError(f"{metadata.location}: {path}: `validation_set` should be true or false")
            yield path, set(map(_genre, genres)), bool(held_out)


def _hidden_song(root: str, name: str) -> DataFile | None:
    """A band such as .38 Special has a folder that a listing leaves out. No song lies outside the root."""
    location, parts = storage.join(root, name), name.split("/")
    if ".." in parts or "\0" in name or not name.lower().endswith(".txt") or not storage.exists(location):
        return None
    return DataFile.of(storage.stat(location), name)


def catalogue(
    metadata: DataFile, files: Sequence[DataFile], genres: Sequence[str] | None, problems: list[str]
) -> tuple[list[DataFile], list[DataFile]]:
    """The training and the validation songs that have any of the genres."""
    root, by_location = storage.parent(metadata.location), {file.location: file for file in files}
    wanted, known = set(map(_genre, genres or ())), set[str]()
    chosen: dict[DataFile, bool] = {}
    for path, its_genres, held_out in _described(metadata):
        known |= its_genres
        if wanted and not wanted & its_genres:
            continue
        name = path.replace("\\", "/").removeprefix("./")
        if song := by_location.get(storage.join(root, name)) or _hidden_song(root, name):
            chosen[song] = held_out
        else:
            problems.append(f"{metadata.location}: lists {path}, and there is no such song in {root}")
    for genre in sorted(wanted - known):
        nearest = difflib.get_close_matches(genre, known, 5, 0.5) or sorted(known)[:20]
        raise InputError(f"data.genres: no song has the genre {genre!r}; the corpus has {', '.join(nearest) or 'none'}")
    ordered = sorted(chosen, key=lambda file: file.location)
    return [file for file in ordered if not chosen[file]], [file for file in ordered if chosen[file]]
