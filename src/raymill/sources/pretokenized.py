"""Records with `input_ids`, as in folders that Hugging Face `datasets` saved."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raymill import storage
from raymill.data.files import DataFile, with_suffix
from raymill.data.index import Indexer, Part
from raymill.data.index_windows import Indexed
from raymill.data.slicing import for_slices
from raymill.errors import InputError, blame
from raymill.formats import tables
from raymill.sources.encoding import too_long
from raymill.sources.text import TokenWriter, written_tokens

_COLUMNS = ("input_ids", "attention_mask", "labels")
_IGNORED = -100


@dataclass(frozen=True)
class IdSettings:
    vocabulary: int
    max_length: int
    context: int | None
    version: int


def shards(files: Sequence[DataFile]) -> list[DataFile]:
    """The Arrow files. Beside a state.json only those that it names, as `datasets` leaves its own caches there."""
    states = [file.location for file in files if storage.name(file.name) == "state.json"]
    states = states if with_suffix(files, (".arrow",)) else []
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


def _integers(cell: Any, name: str) -> np.ndarray:
    with suppress(ValueError):
        if (values := np.array(cell)).ndim == 1 and (values.dtype.kind == "i" or len(values) == 0):
            return values.astype(np.int64)
    raise InputError(f"`{name}` should be a list of whole numbers")


def _example(row: dict[str, Any], vocabulary: int) -> np.ndarray:
    columns = {name: _integers(row.get(name), name) for name in _COLUMNS if name in row or name == "input_ids"}
    ids = columns["input_ids"]
    labels, real = columns.get("labels", ids), columns.get("attention_mask", np.ones_like(ids)) != 0
    if not len(ids) == len(labels) == len(real):
        raise InputError(f"{' and '.join(columns)} differ in length")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise InputError(f"has the id {outside[0]}, and the model's tokenizer has {vocabulary:,} tokens")
    if ((labels != ids) & (labels != _IGNORED)).any():
        raise InputError(f"`labels` should repeat `input_ids`, unshifted, with {_IGNORED} where there is no label")
    return np.where(labels == _IGNORED, ~ids, ids)[real]


def _all_labelled(chunk: tables.Record | tables.Batch, settings: IdSettings) -> tuple[np.ndarray, np.ndarray] | None:
    """The tokens and bounds of a batch whose rows are examples as they stand. They need no look at each."""
    if not isinstance(chunk, tables.Batch) or "input_ids" not in chunk.names:
        return None
    found = {}
    for name in set(_COLUMNS) & set(chunk.names):
        column = chunk.table[name]
        if not (
            isinstance(column, pa.ListArray | pa.LargeListArray) and pa.types.is_signed_integer(column.type.value_type)
        ):
            return None
        try:
            column.validate(full=True)
            found[name] = column.flatten().to_numpy(), column.value_lengths().to_numpy()
        except pa.ArrowInvalid:  # as with nulls
            return None
    ids, lengths = found["input_ids"]
    wanted = {"input_ids": ids, "labels": ids, "attention_mask": np.ones_like(ids)}
    plain = all(
        np.array_equal(values, wanted[name]) and np.array_equal(own, lengths) for name, (values, own) in found.items()
    )
    fits = len(ids) and 1 < lengths.min() <= lengths.max() <= settings.max_length
    return (
        (ids, np.append(0, np.cumsum(lengths)))
        if plain and fits and 0 <= ids.min() <= ids.max() < settings.vocabulary
        else None
    )


def _rows(piece: tables.Slice, settings: IdSettings, writer: TokenWriter) -> Iterator[tuple[int, tables.Record]]:
    """Writes the batches that need no look at each row straight to `writer`, and yields the rows of the others."""
    for first, chunk in piece.chunks(_COLUMNS):
        if whole := _all_labelled(chunk, settings):
            writer.add_many(*whole, first)
        else:
            yield from piece.records_in(first, chunk, _COLUMNS)


def _blocks(settings: IdSettings, row: dict[str, Any]) -> list[np.ndarray]:
    tokens, stride = _example(row, settings.vocabulary), settings.max_length - 1
    if settings.version > 1 and (tokens[1:] < 0).any():  # an answer is not cut off from its prompt
        if settings.context and len(tokens) > settings.context:
            raise InputError(too_long(len(tokens), settings.context))
        return [tokens]
    return [tokens[at : at + stride + 1] for at in range(0, len(tokens) - 1, stride)]


def _copy(settings: IdSettings, piece: tables.Slice, target: str) -> Part:
    with storage.open_output(target) as file:
        writer = TokenWriter(file)
        for number, blocks in piece.parsed(_rows(piece, settings, writer), partial(_blocks, settings), writer.problems):
            if not (labelled := [block for block in blocks if (block[1:] >= 0).any()]):
                writer.empty += 1
            for block in labelled:
                writer.add(block, number)
    return writer.part()


def index_ids(indexer: Indexer, files: Sequence[DataFile], settings: IdSettings) -> Indexed:
    return written_tokens(
        indexer, indexer.scan(files, settings, lambda: for_slices(indexer, files, (), partial(_copy, settings)))
    )
