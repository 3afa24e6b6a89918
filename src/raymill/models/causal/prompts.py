"""What the inputs of `raymill generate` mean for a model of text: prompts, or files of them."""

import re
from collections.abc import Iterator, Sequence

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats import tables

_LITERAL = "to use this text as the prompt, pass it as generate.prompt"
_READ = (".txt", *tables.SUFFIXES)


def file_named(text: str) -> str | None:
    """The file that an input names, if it has an ending and exists, or is one word with the ending of a data file."""
    if len(text) > 1024 or not re.fullmatch(r"[^\n\0]*\.[A-Za-z]\w{1,7}", text):
        return None
    if storage.is_remote(text) and not text.lower().endswith(_READ):
        return None
    location = storage.resolve(text)
    if all(len(part.encode()) < 256 for part in text.split("/")) and storage.exists(location):
        return None if storage.is_folder(location) else location
    if " " not in text and text.lower().endswith((*_READ, ".csv", ".json")):
        raise InputError(f"{location} does not exist; {_LITERAL}")
    return None


def _in_file(location: str) -> Iterator[str]:
    if location.lower().endswith(".txt"):
        with blame(f"{location}: not UTF-8 text; save the file as UTF-8", UnicodeDecodeError):
            text = storage.read_bytes(location).decode("utf-8-sig")
            if "\0" in text:
                raise InputError("it has zero bytes, as UTF-16 does")
        yield from filter(None, map(str.strip, re.split(r"[\r\n]", text)))
        return
    if not location.lower().endswith(tables.SUFFIXES):
        raise InputError(f"{location}: prompts are read from {', '.join(_READ)} files; {_LITERAL}")
    for piece in tables.slices(location, storage.stat(location).size):
        for number, record in piece.records(["prompt", "text"]):
            try:
                if isinstance(record, InputError):
                    raise record
                yield tables.text_field(record, "text" if "text" in record and "prompt" not in record else "prompt")
            except InputError as error:
                raise InputError(f"{tables.number_lines([piece.where(number)])[0]}: {error}") from error


def read(inputs: Sequence[str]) -> list[str]:
    prompts: list[str] = []
    for text in inputs:
        if not (found := list(_in_file(location)) if (location := file_named(text)) else [text]):
            raise InputError(f"{location} holds no prompts")
        prompts += found
    return prompts
