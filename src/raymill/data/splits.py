"""A data set's own split, by the names of its files and folders."""

import re
from collections.abc import Callable, Sequence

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


def validation_files(indexer: Indexer, files: Sequence[DataFile]) -> list[DataFile]:
    """Of files that were named for validation: their validation part, if they have a split."""
    others, val = own_split(indexer, files)
    return val or others


def apart_from(train: list[DataFile], val: Sequence[DataFile]) -> list[DataFile]:
    """What lies at `data.val_path` is not trained on, unless it is all there is."""
    held_out = {file.location for file in val}
    return [file for file in train if file.location not in held_out] or train


def split_files(
    indexer: Indexer, files: Sequence[DataFile], val_path: str | None, find: Callable[[str, str], Sequence[DataFile]]
) -> tuple[list[DataFile], list[DataFile]]:
    """Training and validation files. `find` takes a key and a location."""
    train, val = own_split(indexer, files)
    if val_path:
        val = validation_files(indexer, find("data.val_path", val_path))
        train = apart_from(train, val)
    return train, val
