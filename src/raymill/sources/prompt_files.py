"""Files of prompts for a model of text, in any container and shape that it trains on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from raymill import storage
from raymill.data import archives
from raymill.data.files import DataFile, list_files, with_suffix
from raymill.data.index import Indexer
from raymill.errors import InputError, blame
from raymill.formats import tables
from raymill.sources import preferences
from raymill.sources.messages import Chat
from raymill.sources.shapes import Columns, Pair

SUFFIXES = (".txt", *tables.SUFFIXES)


def columns_of(columns: Columns) -> list[str]:
    return [*columns.names, *Columns().names, *preferences.COLUMNS]


def prompt_of(record: dict[str, Any], columns: Columns) -> str | Chat:
    """A chat loses the answer with which it may end."""
    item: str | Pair | Chat
    if preferences.is_preference(record):
        item = preferences.answers(record, columns)[0]
        item = replace(item, messages=item.messages[: item.learnt[0]]) if isinstance(item, Chat) else item
    elif columns.shape(record, answered=False) or not Columns().shape(record, answered=False):
        item = columns.parse(record, answered=False)
    else:  # the model was trained on columns of other names
        item = Columns(chat=columns.chat).parse(record, answered=False)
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
    for piece in tables.slices(file.location, file.size, columns):
        # A table names all of its columns in each record, and reads only those that it is asked for.
        first = next((record for _, record in piece.records(columns) if isinstance(record, dict)), {})
        for number, record in piece.records([*first, *columns]):
            if isinstance(record, InputError):
                raise InputError(f"{tables.number_lines([piece.where(number)])[0]}: {record}")
            yield piece.where(number), record


class Records:
    """Each whole record at a location, after its `Slice.where`. Archives are unpacked into `scratch`."""

    def __init__(self, location: str, scratch: str, columns: Sequence[str]) -> None:
        self._indexer, self._columns, files = Indexer(scratch), columns, list_files(location)
        packed = with_suffix(files, archives.SUFFIXES)
        with self._indexer.naming_originals():
            files = [*with_suffix(files, SUFFIXES), *archives.unpacked(self._indexer, packed, SUFFIXES)]
        self._files = sorted(files, key=lambda file: file.name)
        if not next(iter(self), None):
            raise InputError(f"{location} holds no prompts; they are read from {', '.join(SUFFIXES)} files")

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
