"""A corpus as one stream of tokens in the cache, and the windows on it. Nothing is kept per token or per window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from raymill import storage
from raymill.data.examples import Arrays, Examples
from raymill.data.files import DataFile, with_suffix
from raymill.data.index import Indexer, Part
from raymill.data.parts import Piece
from raymill.data.plan import BLOCK
from raymill.data.slicing import slices
from raymill.data.spans import Spans
from raymill.formats import tables
from raymill.sources import text_files, tokens
from raymill.sources.words import batches, load_words

_SPLITS = ("train", "val")
_FEWEST_FETCHED = 1 << 16  # tokens


@dataclass(frozen=True)
class StreamSettings:
    tokenizer: str
    column: str
    fraction: float
    opening: str  # what the tokenizer puts before a document, such as a BOS
    closing: str
    dtype: str
    version: int


def _framed(text: text_files.Text, settings: StreamSettings) -> str:
    opens = text.opens and not text.content.startswith(settings.opening)
    closes = text.closes and not text.content.endswith(settings.closing)
    return settings.opening * opens + text.content + settings.closing * closes


def _tokenize(group: list[text_files.Piece], settings: StreamSettings, target: str) -> Part:
    words, problems, counts, empty = load_words(settings.tokenizer), list[str](), [0, 0], 0
    with storage.open_output(f"{target}.train") as train, storage.open_output(f"{target}.val") as val:
        texts = chain.from_iterable(piece.texts(problems) for piece in group)
        for batch in batches(texts, lambda text: len(text.content) + 64, text_files.PIECE_BYTES):
            empty += sum(not text.content for text in batch)
            for held_out, file in enumerate((train, val)):
                if chosen := [text for text in batch if text.held_out == held_out and text.content]:
                    ids = words.encode("".join(_framed(text, settings) for text in chosen), chosen[0].opens)
                    file.write(ids.astype(settings.dtype).tobytes())
                    counts[held_out] += len(ids)
    return Part({}, problems, {"train": counts[0], "val": counts[1], "empty": empty})


@dataclass(frozen=True)
class Stream:
    locations: list[str]
    counts: np.ndarray  # the tokens at each location
    dtype: str
    version: str = ""  # see `Spans`

    def __len__(self) -> int:
        return int(self.counts.sum())

    def _spans(self, starts: np.ndarray, sizes: np.ndarray, block: int) -> Iterator[tuple[np.ndarray, Spans]]:
        """Runs of tokens, a piece of each at a time: a run may span blocks and files, and past the end begins again."""
        ends, width, slots = np.cumsum(self.counts), np.dtype(self.dtype).itemsize, np.arange(len(starts))
        while len(slots):
            starts = starts % ends[-1]
            file, edge = np.searchsorted(ends, starts, "right"), starts // block * block
            first = ends[file] - self.counts[file]
            low, high = np.maximum(edge, first), np.minimum(edge + block, ends[file])
            taken = np.minimum(sizes, high - starts)
            extents = np.unique(
                np.stack([file, (low - first) * width, (high - low) * width], 1), axis=0, return_inverse=True
            )
            yield (
                slots,
                Spans(self.locations, file, (starts - first) * width, taken * width, None, self.version, extents),
            )
            more = taken < sizes
            slots, starts, sizes = slots[more], (starts + taken)[more], (sizes - taken)[more]

    def read(self, starts: np.ndarray, sizes: np.ndarray, block: int = _FEWEST_FETCHED) -> list[np.ndarray]:
        """The tokens from each start. From an object store, whole blocks of `block` tokens are fetched."""
        contents = [b""] * len(starts)
        for slots, spans in self._spans(starts, sizes, block):
            for slot, content in zip(slots.tolist(), spans.read(np.arange(len(slots))), strict=True):
                contents[slot] += content
        return [np.frombuffer(content, self.dtype).astype(np.int32) for content in contents]

    def fetch(self, starts: np.ndarray, sizes: np.ndarray, block: int) -> None:
        for slots, spans in self._spans(starts, sizes, block):
            spans.fetch(np.arange(len(slots)))


def index_streams(indexer: Indexer, files: Sequence[DataFile], settings: StreamSettings) -> list[Stream]:
    """The training and the validation stream."""

    def tasks() -> list[Any]:
        records = with_suffix(files, tables.SUFFIXES)
        sliced = dict(zip(records, slices(indexer, records, [settings.column]), strict=True))
        pieces = text_files.pieces(files, settings.column, settings.fraction, settings.version, sliced)
        return [
            Piece(partial(_tokenize, group, settings), [piece.location for piece in group], group)
            for group in text_files.grouped(pieces)
        ]

    index = indexer.scan(files, settings, tasks)
    counts = {name: np.array([notes[name] for notes in index.notes], np.int64) for name in (*_SPLITS, "empty")}
    if empty := int(counts["empty"].sum()) + sum(not file.size for file in files):
        indexer.notices.append(f"{empty:,} empty document{'s have' if empty > 1 else ' has'} nothing to learn from")
    return [
        Stream([f"{part}.{split}" for part in index.written], counts[split], settings.dtype, index.key)
        for split in _SPLITS
    ]


class _Repeated(np.ndarray):
    """One value many times, which takes no room, even pickled."""

    @classmethod
    def of(cls, value: int, count: int) -> np.ndarray:
        return np.broadcast_to(np.int32(value), count).view(cls)

    def __reduce__(self) -> Any:
        return self.of, (int(self.max(initial=0)), len(self))

    def __getitem__(self, key: Any) -> Any:
        return self.view(np.ndarray)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def argmax(self, *args: Any, **kwargs: Any) -> Any:
        return 0  # numpy would make a whole copy first


class Windows(Examples):
    """Each window holds the token that follows it too, as its last label.

    In training the stream is a ring that turns by each epoch's offset, so no offset leaves out a token.
    In validation the windows begin at the first token and the last is short, so each token counts once.
    """

    def __init__(self, stream: Stream, length: int, ring: bool) -> None:
        self.stream, self.length, self.ring = stream, length, ring
        self._block = max(BLOCK * length, _FEWEST_FETCHED)  # the plan keeps a block's windows near each other
        self.lengths = _Repeated.of(length, -(-max(0, len(stream) - (not ring)) // length))

    def read(self, ids: np.ndarray, salt: int) -> list[np.ndarray]:
        starts, sizes = ids.astype(np.int64) * self.length, np.full(len(ids), self.length + 1)
        if self.ring:
            return self.stream.read(starts + salt % self.length, sizes, self._block)
        return self.stream.read(starts, np.minimum(sizes, len(self.stream) - starts), self._block)

    def fetch(self, ids: np.ndarray) -> None:
        self.stream.fetch(ids.astype(np.int64) * self.length, np.full(len(ids), 2 * self.length), self._block)

    def total_length(self) -> int:
        return len(self) * self.length

    def max_length(self) -> int:
        return self.length

    def collate(self, examples: list[np.ndarray]) -> Arrays:
        return tokens.collate(examples)
