"""Files of prompts for a model of text, in any container and shape that it trains on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from raymill import storage
from raymill.data import archives
from raymill.data.files import DataFile, list_files, nothing_at, with_suffix
from raymill.data.index import Indexer
from raymill.errors import InputError, blame
from raymill.formats import tables
from raymill.sources import preferences
from raymill.sources.discovery import NOTES
from raymill.sources.messages import Chat
from raymill.sources.shapes import Columns, Pair, first_record

SUFFIXES = (".txt", *tables.SUFFIXES)


def columns_of(columns: Columns) -> list[str]:
    return [*columns.names, *Columns().names, *preferences.COLUMNS]


def prompt_of(record: dict[str, Any], columns: Columns) -> str | Chat:
    """A chat loses the answer with which it may end."""
    item: str | Pair | Chat
    if preferences.is_preference(record):
        item = preferences.answers(record, columns)[0]
        item = replace(item, messages=item.messages[: item.learnt[0]]) if isinstance(item, Chat) else item
    elif columns.shape(record, answered=False):
        item = columns.parse(record, answered=False)
    elif Columns().shape(record, answered=False):  # the model was trained on columns of other names
        item = Columns(chat=columns.chat).parse(record, answered=False)
    else:
        raise InputError(
            f"has no `{columns.prompt}` and no chat; {tables.keys_of(record)}. Name one as data.prompt_column"
        )
    if not isinstance(item, Chat):
        return item.prompt if isinstance(item, Pair) else item
    while item.messages and item.messages[-1]["role"] == "assistant":
        item.messages.pop()
    if not item.messages:
        raise InputError("has no message to answer")
    return replace(item, learnt=[])


def _lines(location: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with blame(f"{location}: not UTF-8 text; save the file as UTF-8", UnicodeDecodeError):
        text = storage.read_bytes(location).decode("utf-8-sig")
        if "\0" in text:
            raise InputError("it has zero bytes, as UTF-16 does")
    lines = enumerate(map(str.strip, re.split(r"\r\n|[\r\n]", text)), 1)
    return ((f"{location}: line {number}", {"prompt": line}) for number, line in lines if line)


def _whole(file: DataFile, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    # With all names known, a spreadsheet that has one twice is refused, and loses no column.
    names = [*columns, *filter(None, first_record([file], columns))]
    for piece in tables.slices(file.location, file.size, names):
        for number, record in piece.whole_records(columns):
            if isinstance(record, InputError):
                raise InputError(f"{tables.number_lines([piece.where(number)])[0]}: {record}")
            yield piece.where(number), record


class Records:
    """Each whole record at a location, after its `Slice.where`. Archives are unpacked into `scratch`."""

    def __init__(
        self, location: str, scratch: str, columns: Sequence[str], but: str | None = None, kind: str = "prompts"
    ) -> None:
        """No file in the folder `but` is read."""
        self._indexer, self._columns = Indexer(scratch), columns
        found = [file for file in list_files(location) if not (but and file.location.startswith(f"{but}/"))]
        self.sources = with_suffix(found, (*SUFFIXES, *archives.SUFFIXES))
        if not self.sources:
            raise nothing_at(location, SUFFIXES)
        self.left_out = sorted(file.name for file in set(found) - set(self.sources))
        packed = with_suffix(found, archives.SUFFIXES)
        with self._indexer.naming_originals():
            files = [*with_suffix(found, SUFFIXES), *archives.unpacked(self._indexer, packed, SUFFIXES)]
        files = [file for file in files if len(files) == 1 or storage.name(file.name).lower() not in NOTES]
        self._files = sorted(files, key=lambda file: file.name)
        if not next(iter(self), None):
            raise InputError(f"{location} holds no {kind}; they are read from {', '.join(SUFFIXES)} files")

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._indexer.naming_originals():
            for file in self._files:
                yield from _lines(file.location) if file.name.lower().endswith(".txt") else _whole(file, self._columns)

    def map[T](self, parse: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """What `parse` makes of each record. Its `InputError` gets the record's place."""
        with self._indexer.naming_originals():
            for where, record in self:
                try:
                    yield parse(record)
                except InputError as error:
                    raise InputError(f"{tables.number_lines([where])[0]}: {error}") from error
