"""A corpus as one stream of tokens in the cache, and the windows on it. Nothing is kept per token or per window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from raymill import storage
from raymill.data.examples import Arrays, Examples
from raymill.data.files import DataFile
from raymill.data.index import Indexer, Part
from raymill.data.spans import Spans
from raymill.sources import text_files, tokens
from raymill.sources.words import load_words

_SPLITS = ("train", "val")


@dataclass(frozen=True)
class StreamSettings:
    tokenizer: str
    column: str
    fraction: float
    opening: str  # what the tokenizer puts before a document, such as a BOS
    closing: str
    dtype: str
    version: int


def _batches(found: Iterator[text_files.Text]) -> Iterator[list[text_files.Text]]:
    batch: list[text_files.Text] = []
    size = 0
    for text in found:
        batch.append(text)
        if (size := size + len(text.content) + 64) > text_files.PIECE_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _framed(text: text_files.Text, settings: StreamSettings) -> str:
    opens = text.opens and not text.content.startswith(settings.opening)
    closes = text.closes and not text.content.endswith(settings.closing)
    return settings.opening * opens + text.content + settings.closing * closes


def _tokenize(group: list[text_files.Piece], settings: StreamSettings, target: str) -> Part:
    words, problems, counts, empty = load_words(settings.tokenizer), list[str](), [0, 0], 0
    with storage.open_output(f"{target}.train") as train, storage.open_output(f"{target}.val") as val:
        for batch in _batches(chain.from_iterable(piece.texts(problems) for piece in group)):
            empty += sum(not text.content for text in batch)
            for held_out, file in enumerate((train, val)):
                if chosen := [text for text in batch if text.held_out == held_out and text.content]:
                    ids = words.encode("".join(_framed(text, settings) for text in chosen), chosen[0].opens)
                    file.write(ids.astype(settings.dtype).tobytes())
                    counts[held_out] += len(ids)
    return Part({"train": [counts[0]], "val": [counts[1]], "empty": [empty]}, problems)


@dataclass(frozen=True)
class Stream:
    locations: list[str]
    counts: np.ndarray  # the tokens at each location
    dtype: str

    def __len__(self) -> int:
        return int(self.counts.sum())

    def read(self, starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """Runs of tokens. One may span files, and past the end it goes on from the beginning."""
        ends, width = np.cumsum(self.counts), np.dtype(self.dtype).itemsize
        contents, slots = [b""] * len(starts), np.arange(len(starts))
        while len(slots):
            starts = starts % ends[-1]
            file = np.searchsorted(ends, starts, "right")
            taken = np.minimum(sizes, ends[file] - starts)
            spans = Spans(self.locations, file, (starts - ends[file] + self.counts[file]) * width, taken * width)
            for slot, content in zip(slots.tolist(), spans.read(np.arange(len(slots))), strict=True):
                contents[slot] += content
            more = taken < sizes
            slots, starts, sizes = slots[more], (starts + taken)[more], (sizes - taken)[more]
        return [np.frombuffer(content, self.dtype).astype(np.int32) for content in contents]


def index_streams(indexer: Indexer, files: Sequence[DataFile], settings: StreamSettings) -> list[Stream]:
    """The training and the validation stream."""

    def tasks() -> list[Any]:
        groups = text_files.grouped(text_files.pieces(files, settings.column, settings.fraction, settings.version))
        return [partial(_tokenize, group, settings) for group in groups] or [partial(_tokenize, [], settings)]

    index = indexer.scan(files, settings, tasks)
    if empty := int(index["empty"].sum()) + sum(not file.size for file in files):
        indexer.notices.append(f"{empty:,} empty document{'s have' if empty > 1 else ' has'} nothing to learn from")
    return [Stream([f"{part}.{split}" for part in index.written], index[split], settings.dtype) for split in _SPLITS]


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
        self.lengths = _Repeated.of(length, -(-max(0, len(stream) - (not ring)) // length))

    def read(self, ids: np.ndarray, salt: int) -> list[np.ndarray]:
        starts, sizes = ids.astype(np.int64) * self.length, np.full(len(ids), self.length + 1)
        if self.ring:
            return self.stream.read(starts + salt % self.length, sizes)
        return self.stream.read(starts, np.minimum(sizes, len(self.stream) - starts))

    def collate(self, examples: list[np.ndarray]) -> Arrays:
        return tokens.collate(examples)
