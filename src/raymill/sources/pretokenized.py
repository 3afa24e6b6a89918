"""Folders that Hugging Face `datasets` saved, with `input_ids`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raymill import storage
from raymill.data.files import DataFile, with_suffix
from raymill.data.index import Indexer, Part
from raymill.errors import InputError, blame
from raymill.sources.text import TokenWriter, stored_tokens, too_long
from raymill.sources.tokens import StoredTokens

_COLUMNS = ("input_ids", "attention_mask", "labels")
_IGNORED = -100


@dataclass(frozen=True)
class IdSettings:
    vocabulary: int
    max_length: int
    context: int | None
    version: int


def shards(files: Sequence[DataFile]) -> list[DataFile]:
    """In a folder with a state.json, only those that it names: `datasets` leaves its own caches beside them."""
    states = [file.location for file in files if storage.name(file.name) == "state.json"]
    described = set(map(storage.parent, states))
    named = {
        file.location for file in with_suffix(files, (".arrow",)) if storage.parent(file.location) not in described
    }
    for state in states:
        with blame(f"{state}: lists no `_data_files`", KeyError, TypeError):
            listed = storage.read_json(state)["_data_files"]
            named |= {storage.join(storage.parent(state), shard["filename"]) for shard in listed}
    for missing in sorted(named - {file.location for file in files}):
        raise InputError(f"{missing}: is listed in state.json, and is missing")
    return [file for file in files if file.location in named]


def _rows(location: str) -> Iterator[dict[str, Any]]:
    with (
        storage.open_input(location) as file,
        blame(f"{location}: not a readable data set", pa.ArrowException, OSError),
    ):
        reader = pa.ipc.open_stream(file)
        if "input_ids" not in reader.schema.names:
            raise InputError(f"it has no `input_ids`, only {', '.join(reader.schema.names)}")
        for batch in reader:
            batch.validate(full=True)
            present = [name for name in _COLUMNS if name in batch.schema.names]
            yield from ({name: batch[name][row] for name in present} for row in range(len(batch)))


def _integers(cell: Any, name: str) -> np.ndarray:
    values = getattr(cell, "values", None)
    if values is None or values.null_count or not (pa.types.is_integer(values.type) or len(values) == 0):
        raise InputError(f"`{name}` should be a list of whole numbers")
    return np.asarray(values, np.int64)


def _example(row: dict[str, Any], vocabulary: int) -> np.ndarray:
    columns = {name: _integers(cell, name) for name, cell in row.items()}
    ids = columns["input_ids"]
    labels, real = columns.get("labels", ids), columns.get("attention_mask", np.ones_like(ids)) != 0
    if not len(ids) == len(labels) == len(real):
        raise InputError(f"{' and '.join(columns)} differ in length")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise InputError(f"has the id {outside[0]}, and the model's tokenizer has {vocabulary:,} tokens")
    if ((labels != ids) & (labels != _IGNORED)).any():
        raise InputError(f"`labels` should repeat `input_ids`, unshifted, with {_IGNORED} where there is no label")
    return np.where(labels == _IGNORED, ~ids, ids)[real]


def _copy(location: str, settings: IdSettings, target: str) -> Part:
    stride = settings.max_length - 1
    with storage.open_output(target) as file:
        writer = TokenWriter(file)
        for number, row in enumerate(_rows(location)):
            try:
                tokens = _example(row, settings.vocabulary)
                # An answer is not cut off from its prompt.
                whole = settings.version > 1 and (tokens[1:] < 0).any()
                if whole and settings.context and len(tokens) > settings.context:
                    raise InputError(too_long(len(tokens), settings.context))
            except InputError as error:
                writer.problems.append(f"{location}: row {number + 1}: {error}")
                continue
            blocks = [tokens] if whole else [tokens[at : at + stride + 1] for at in range(0, len(tokens) - 1, stride)]
            if not (labelled := [block for block in blocks if (block[1:] >= 0).any()]):
                writer.leave_out(number)
            for block in labelled:
                writer.add(block, number)
    return writer.part()


def index_ids(indexer: Indexer, files: Sequence[DataFile], settings: IdSettings) -> tuple[StoredTokens, np.ndarray]:
    tasks = [partial(_copy, file.location, settings) for file in files]
    return stored_tokens(indexer, indexer.scan(files, settings, lambda: tasks), None)
