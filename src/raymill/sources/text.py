"""Indexes text in files of records: it is tokenized once, into the cache."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

from raymill import storage
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.index_windows import Indexed
from raymill.data.slicing import for_slices
from raymill.data.spans import Spans
from raymill.errors import InputError
from raymill.formats import tables
from raymill.sources import labels_v2
from raymill.sources.chats import Thread, load_labeller
from raymill.sources.encoding import load_encoder, too_long
from raymill.sources.messages import Chat
from raymill.sources.shapes import Columns, Pair
from raymill.sources.tokens import StoredTokens
from raymill.sources.words import load_words

_BATCH_CHARACTERS = 1 << 20

type Item = str | Pair | list[Thread] | labels_v2.Marked


@dataclass(frozen=True)
class TextSettings:
    assets: str
    columns: Columns
    today: str | None  # the date that a chat template writes
    max_length: int
    context: int | None
    version: int


class TokenWriter:
    """Appends examples to a task's file in the cache, and notes where each lies."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._written = file, 0
        self._rows = array("q")  # the start, length and document of each example
        self.problems: list[str] = []
        self.empty = 0  # records with nothing to learn from
        self.shapes: dict[str, bool] = {}  # of the records, each with whether it is a chat

    def add(self, tokens: np.ndarray, document: int, cuts: Sequence[int] = ()) -> None:
        """One example, or one from each cut to the next. Those share a token, so that every label is predicted."""
        self._file.write(tokens.astype(np.int32, copy=False).tobytes())
        starts, lasts = [0, *cuts], [*cuts, len(tokens) - 1]
        for at, last in zip(starts, lasts, strict=True):
            self._rows.extend((self._written + at, last - at + 1, document))
        self._written += len(tokens)

    def add_many(self, tokens: np.ndarray, bounds: np.ndarray, first_document: int) -> None:
        """An example from each bound to the next, each a document."""
        self._file.write(tokens.astype(np.int32, copy=False).tobytes())
        rows = (
            self._written + bounds[:-1].astype(np.int64),
            np.diff(bounds),
            first_document + np.arange(len(bounds) - 1),
        )
        self._rows.frombytes(np.stack(rows, 1).tobytes())
        self._written += len(tokens)

    def part(self) -> Part:
        start, length, document = np.array(self._rows, np.int64).reshape(-1, 3).T
        columns = {"start": start, "length": length.astype(np.int32), "document": document.astype(np.uint32)}
        return Part(columns, self.problems, {"empty": self.empty, "shapes": self.shapes})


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


def _texts(item: Item) -> list[str]:
    """The text of each of the item's examples that has to fit the context whole. Plain text is split instead."""
    if isinstance(item, list):
        return ["".join(chain.from_iterable(thread)) for thread in item]
    return [] if isinstance(item, str) else ["".join(item) if isinstance(item, Pair) else item.text]


def _item(record: dict[str, Any], settings: TextSettings) -> Item:
    if settings.version < 3:
        return labels_v2.parse(load_encoder(settings.assets), record, settings.columns.text)
    if isinstance(item := settings.columns.parse(record), Chat):
        return load_labeller(settings.assets, settings.today).threads(item, settings.context)
    return item


def _batches(
    piece: tables.Slice, settings: TextSettings, problems: list[str], shapes: dict[str, bool]
) -> Iterator[dict[int, Item]]:
    """Parsed records by their numbers. It notes their shapes, and whether each is a chat."""

    def parse(record: dict[str, Any]) -> tuple[Item, int]:
        texts = _texts(item := _item(record, settings))
        for text in texts:
            refuse_beyond(settings.context, text, settings.assets)
        if settings.version > 2:
            shapes[settings.columns.describe(record)] = isinstance(item, list)
        return item, sum(map(len, texts)) + len(item) + 64

    records, batch, size = piece.records(settings.columns.names, raw=settings.version < 3), dict[int, Item](), 0
    for number, (item, characters) in piece.parsed(records, parse, problems):
        batch[number], size = item, size + characters
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = {}, 0
    yield batch


def _examples(kind: type, items: list[Any], settings: TextSettings) -> list[list[np.ndarray]]:
    """The examples of each item, all of which are of this `kind`. Only a chat can give several."""
    encoder = load_encoder(settings.assets)
    if kind is list:
        return load_labeller(settings.assets, settings.today).examples(items)
    if kind is str:
        documents = encoder.documents(_plain_ids(items, settings))
        return [[tokens] if text else [] for text, tokens in zip(items, documents, strict=True)]
    if kind is Pair:
        return [[tokens] if pair.completion else [] for pair, tokens in zip(items, encoder.pairs(items), strict=True)]
    return [[tokens] for tokens in labels_v2.examples(encoder, items)]


def tokenize(settings: TextSettings, piece: tables.Slice, target: str) -> Part:
    stride = settings.max_length - 1
    with storage.open_output(target) as file:
        writer = TokenWriter(file)
        for batch in _batches(piece, settings, writer.problems, writer.shapes):
            found: dict[int, list[np.ndarray]] = {}
            for kind in set(map(type, batch.values())):
                items = {number: item for number, item in batch.items() if type(item) is kind}
                found |= zip(items, _examples(kind, list(items.values()), settings), strict=True)
            for number, item in batch.items():
                examples = [tokens for tokens in found[number] if tokens[1:].max(initial=-1) >= 0]
                if not examples:
                    writer.empty += 1
                elif isinstance(item, str):
                    writer.add(examples[0], number, range(stride, len(examples[0]) - 1, stride))
                elif settings.context and (longest := max(map(len, examples))) > settings.context:
                    writer.problems.append(f"{piece.where(number)}: {too_long(longest, settings.context)}")
                else:
                    for tokens in examples:
                        writer.add(tokens, number)
    return writer.part()


def documents(index: Index) -> np.ndarray:
    return index["part"].astype(np.int64) << 32 | index["document"]


def stored_tokens(pack_length: int | None, grouped: bool, index: Index) -> StoredTokens:
    """The examples that `TokenWriter`s wrote."""
    spans = Spans(index.written, index["part"], index["start"] * 4, index["length"] * 4, version=index.key)
    examples = StoredTokens(spans, index["length"], pack_length)
    examples.groups = documents(index) if grouped else None
    return examples


def report_empty(indexer: Indexer, index: Index, empty_too: str = "a rejected answer") -> None:
    if empty := sum(notes["empty"] for notes in index.notes):
        records = f"{empty:,} empty record{'s have' if empty > 1 else ' has'}"
        indexer.notices.append(f"{records} nothing to learn from ({empty_too} counts as empty)")


def written_tokens(indexer: Indexer, index: Index, pack_length: int | None = None, grouped: bool = False) -> Indexed:
    report_empty(indexer, index)
    return Indexed(index, partial(stored_tokens, pack_length, grouped), documents)


def shapes_of(index: Index) -> dict[str, bool]:
    """The shapes that were found, each with whether it is a chat."""
    return {name: chat for notes in index.notes for name, chat in notes["shapes"].items()}


def index_text(indexer: Indexer, files: Sequence[DataFile], settings: TextSettings, pack_length: int) -> Indexed:
    index = indexer.scan(
        files, settings, lambda: for_slices(indexer, files, settings.columns.names, partial(tokenize, settings))
    )
    # A chat's examples share its history, so they are packed together.
    return written_tokens(indexer, index, pack_length, grouped=any(shapes_of(index).values()))
