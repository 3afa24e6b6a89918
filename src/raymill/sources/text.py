"""Indexes text in JSONL and parquet files: it is tokenized once, into the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from raymill import storage
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.spans import Spans
from raymill.errors import InputError
from raymill.formats import tables
from raymill.sources.encoding import load_encoder
from raymill.sources.tokens import StoredTokens
from raymill.sources.words import load_words

_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class TextSettings:
    assets: str
    column: str
    max_length: int
    context: int | None
    version: int


class TokenWriter:
    """Appends examples to a task's file in the cache, and notes where each lies."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._written = file, 0
        self._rows: list[tuple[int, int, int]] = []
        self.problems: list[str] = []

    def add(self, tokens: np.ndarray, document: int, cuts: Sequence[int] = ()) -> None:
        """One example, or one from each cut to the next. Those share a token, so that every label is predicted."""
        self._file.write(tokens.astype(np.int32, copy=False).tobytes())
        starts, lasts = [0, *cuts], [*cuts, len(tokens) - 1]
        self._rows += [(self._written + at, last - at + 1, document) for at, last in zip(starts, lasts, strict=True)]
        self._written += len(tokens)

    def leave_out(self, document: int) -> None:
        self._rows.append((0, 0, document))

    def part(self) -> Part:
        start, length, document = np.array(self._rows, np.int64).reshape(-1, 3).T
        return Part({"start": start, "length": length.astype(np.int32), "document": document}, self.problems)


def refuse_beyond(context: int | None, text: str, assets: str) -> None:
    """The tokenizer takes over a hundred bytes for each character, so a very long text is first counted in parts."""
    if context and len(text) > _BATCH_CHARACTERS and (count := len(load_words(assets).encode(text))) > context:
        raise InputError(too_long(count, context))


def _plain_ids(texts: list[str], settings: TextSettings) -> list[list[int]]:
    in_parts = [settings.version > 1 and len(text) > _BATCH_CHARACTERS for text in texts]
    whole = iter(
        load_encoder(settings.assets).ids([text for text, cut in zip(texts, in_parts, strict=True) if not cut])
    )
    return [
        load_words(settings.assets).encode(text).tolist() if cut else next(whole)
        for text, cut in zip(texts, in_parts, strict=True)
    ]


def _parsed(piece: tables.Slice, settings: TextSettings, problems: list[str]) -> Iterator[dict[int, Any]]:
    encoder, column = load_encoder(settings.assets), settings.column
    batch: dict[int, Any] = {}
    size = 0
    for number, record in piece.records([column, "messages", "prompt", "completion", "tools"]):
        try:
            if isinstance(record, InputError):
                raise record
            if not isinstance(item := encoder.parse(record, column), str):
                refuse_beyond(settings.context, item[0][0], settings.assets)
            batch[number] = item
            size += len(item if isinstance(item, str) else item[0][0]) + 64
        except InputError as error:
            problems.append(f"{piece.where(number)}: {error}")
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = {}, 0
    yield batch


def tokenize(piece: tables.Slice, settings: TextSettings, target: str) -> Part:
    encoder, stride = load_encoder(settings.assets), settings.max_length - 1
    with storage.open_output(target) as file:
        writer = TokenWriter(file)
        for batch in _parsed(piece, settings, writer.problems):
            plain = {number: item for number, item in batch.items() if isinstance(item, str)}
            marked = {number: item for number, item in batch.items() if number not in plain}
            examples = dict(zip(plain, encoder.documents(_plain_ids(list(plain.values()), settings)), strict=True))
            texts, framed = [item[0] for item in marked.values()], [item[1] for item in marked.values()]
            examples |= zip(marked, encoder.marked(texts, framed), strict=True)
            for number, tokens in sorted(examples.items()):
                if plain.get(number) == "" or not (tokens[1:] >= 0).any():
                    writer.leave_out(number)
                elif number in plain:
                    writer.add(tokens, number, range(stride, len(tokens) - 1, stride))
                elif settings.context and len(tokens) > settings.context:
                    writer.problems.append(f"{piece.where(number)}: {too_long(len(tokens), settings.context)}")
                else:
                    writer.add(tokens, number)
    return writer.part()


def holds_chats(files: Sequence[DataFile]) -> bool:
    first = first_record(files, ["messages", "prompt"])
    return any(isinstance(first.get(column), list) for column in ("messages", "prompt"))


def first_record(files: Sequence[DataFile], columns: Sequence[str]) -> dict[str, Any]:
    pieces = (piece for file in files for piece in tables.slices(file.location, file.size))
    return next((record for piece in pieces for _, record in piece.records(columns) if isinstance(record, dict)), {})


def too_long(tokens: int, context: int) -> str:
    return f"has {tokens:,} tokens, and the model's context is {context:,}"


def stored_tokens(indexer: Indexer, index: Index, pack_length: int | None) -> tuple[StoredTokens, np.ndarray]:
    """The examples that `TokenWriter`s wrote, and the document of each."""
    if not index.written:  # the files are empty
        index = Index(dict.fromkeys(("part", "start", "length", "document"), np.zeros(0, np.int64)), [])
    kept = index["length"] > 0
    if empty := int((~kept).sum()):
        indexer.notices.append(f"{empty:,} empty record{'s have' if empty > 1 else ' has'} nothing to learn from")
    part, start, length, document = (index[name][kept] for name in ("part", "start", "length", "document"))
    spans = Spans(index.written, part, start * 4, length * 4)
    return StoredTokens(spans, length, pack_length), part.astype(np.int64) << 32 | document


def index_text(indexer: Indexer, files: Sequence[DataFile], settings: TextSettings) -> tuple[StoredTokens, np.ndarray]:
    def tasks() -> list[Any]:
        return [
            partial(tokenize, piece, settings) for file in files for piece in tables.slices(file.location, file.size)
        ]

    return stored_tokens(indexer, indexer.scan(files, settings, tasks), settings.max_length)
