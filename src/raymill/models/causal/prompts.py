"""What the inputs of `raymill generate` mean for a model of text: prompts, or files of them."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raymill import storage
from raymill.data import archives
from raymill.data.files import DataFile, list_files
from raymill.data.index import Indexer
from raymill.errors import InputError, blame
from raymill.formats import tables
from raymill.sources.messages import Chat
from raymill.sources.shapes import Columns, Pair

_LITERAL = "to use this text as the prompt, pass it as generate.prompt"
_READ = (".txt", *tables.SUFFIXES)


def file_named(text: str) -> str | None:
    """The file that an input names, if it has an ending and exists, or is one word with the ending of a data file."""
    if len(text) > 1024 or not re.fullmatch(r"[^\n\0]*\.[A-Za-z]\w{1,7}", text):
        return None
    is_data = text.lower().endswith((*_READ, *archives.SUFFIXES))
    if storage.is_remote(text) and not is_data:
        return None
    location = storage.resolve(text)
    if all(len(part.encode()) < 256 for part in text.split("/")) and storage.exists(location):
        return None if storage.is_folder(location) else location
    if " " not in text and is_data:
        raise InputError(f"{location} does not exist; {_LITERAL}")
    return None


def _asked(record: tables.Record, columns: Columns) -> str | Chat:
    """The record's prompt. A chat loses the answer with which it may end."""
    if isinstance(record, InputError):
        raise record
    if not columns.shape(record, answered=False) and Columns().shape(record, answered=False):
        columns = Columns(chat=columns.chat)  # the model was trained on columns of other names
    if not isinstance(item := columns.parse(record, answered=False), Chat):
        return item.prompt if isinstance(item, Pair) else item
    while item.messages and item.messages[-1]["role"] == "assistant":
        item.messages.pop()
    if not item.messages:
        raise InputError("has no message to answer")
    return replace(item, learnt=[])


def _in_file(file: DataFile, columns: Columns) -> Iterator[str | Chat]:
    location = file.location
    if location.lower().endswith(".txt"):
        with blame(f"{location}: not UTF-8 text; save the file as UTF-8", UnicodeDecodeError):
            text = storage.read_bytes(location).decode("utf-8-sig")
            if "\0" in text:
                raise InputError("it has zero bytes, as UTF-16 does")
        yield from filter(None, map(str.strip, re.split(r"[\r\n]", text)))
        return
    if not location.lower().endswith(tables.SUFFIXES):
        raise InputError(f"{location}: prompts are read from {', '.join(_READ)} files; {_LITERAL}")
    names = [*columns.names, "prompt", "text"]
    for piece in tables.slices(location, file.size, names):
        for number, record in piece.records(names):
            try:
                yield _asked(record, columns)
            except InputError as error:
                raise InputError(f"{tables.number_lines([piece.where(number)])[0]}: {error}") from error


def _in_files(location: str, columns: Columns) -> list[str | Chat]:
    with tempfile.TemporaryDirectory() as scratch, (indexer := Indexer(scratch)).naming_originals():
        files = list_files(location)
        if location.lower().endswith(archives.SUFFIXES):
            files = archives.unpacked(indexer, files, _READ)
        return [prompt for file in files for prompt in _in_file(file, columns)]


def read(inputs: Sequence[str], columns: Columns) -> list[str | Chat]:
    prompts: list[str | Chat] = []
    for text in inputs:
        if not (found := _in_files(location, columns) if (location := file_named(text)) else [text]):
            raise InputError(f"{location} holds no prompts; {_LITERAL}")
        prompts += found
    return prompts
