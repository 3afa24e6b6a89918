"""What the inputs of `raymill generate` mean for a model of text: prompts, or files of them."""

import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from raymill import storage
from raymill.data import archives
from raymill.data.files import downloaded
from raymill.errors import InputError
from raymill.sources.messages import Chat
from raymill.sources.prompt_files import SUFFIXES, Records, columns_of, prompt_of
from raymill.sources.shapes import Columns

_LITERAL = "to use this text as the prompt, pass it as generate.prompt"


def file_named(text: str) -> str | None:
    """The file that an input names, if it has an ending and exists, or is one word with the ending of a data file."""
    if len(text) > 1024 or not re.fullmatch(r"[^\n\0]*\.[A-Za-z]\w{1,7}", text):
        return None
    is_data = text.lower().endswith((*SUFFIXES, *archives.SUFFIXES))
    if storage.is_remote(text) and not is_data:
        return None
    location = downloaded(storage.resolve(text))
    if all(len(part.encode()) < 256 for part in text.split("/")) and storage.exists(location):
        return None if storage.is_folder(location) else location
    if " " not in text and is_data:
        raise InputError(f"{location} does not exist; {_LITERAL}")
    return None


def output_files(output: str, count: int) -> list[str]:
    """New files for that many results. Several are numbered, as in `song-1.mid`."""
    ending = PurePath(output).suffix
    numbered = [f"{output.removesuffix(ending)}-{at:0{len(str(count))}}{ending}" for at in range(1, count + 1)]
    files = numbered if count > 1 else [output]
    for file in filter(storage.exists, files):
        raise InputError(f"--output: {file} exists")
    return files


def read(inputs: Sequence[str], columns: Columns) -> list[str | Chat]:
    prompts: list[str | Chat] = []
    for text in inputs:
        if not (location := file_named(text)):
            prompts.append(text)
            continue
        with tempfile.TemporaryDirectory(prefix="raymill-") as scratch:
            try:
                records = Records(location, scratch, columns_of(columns))
            except InputError as error:
                raise InputError(f"{error}; {_LITERAL}") from error
            prompts += records.map(partial(prompt_of, columns=columns))
    return prompts
