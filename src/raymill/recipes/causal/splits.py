"""A data set's own split, by the names of its files and folders."""

import re
from collections.abc import Sequence

from raymill.data.files import DataFile
from raymill.data.index import Indexer


def _named(files: Sequence[DataFile], words: str) -> list[DataFile]:
    return [file for file in files if re.search(rf"(^|[/_.-])({words})[/_.\d-]", file.name.lower())]


def own_split(indexer: Indexer, files: Sequence[DataFile]) -> tuple[list[DataFile], list[DataFile]]:
    """Training and validation files. Names count only beside one that says `train`; test files are never trained on."""
    if not (train := set(_named(files, "train|training"))):
        return list(files), []
    others = [file for file in files if file not in train]
    val, test = _named(others, "val|valid|validation|dev|eval"), _named(others, "test")
    if val and (unused := set(test) - set(val)):
        indexer.notices.append(f"{min(file.name for file in unused)} is test data, and is left out")
    held_out = {*val, *test}
    return [file for file in files if file not in held_out], val or test
