"""Texts with their teacher's vectors, read one at a time and joined without padding."""

import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.data.index import Indexer
from raymill.data.index_windows import over_windows
from raymill.data.spans import Spans
from raymill.sources.teacher_vectors.token_map import SPECIAL, UNK, TokenMap

# The rare tokens are the least frequent that together make up this share of the training text.
_RARE_SHARE = 0.02


class Text(NamedTuple):
    ids: np.ndarray  # the student's
    targets: np.ndarray  # `[tokens, width]`, in the stored precision


def collate(texts: list[Text]) -> Arrays:
    lengths = np.array([len(text.ids) for text in texts])
    return {
        "ids": np.concatenate([text.ids for text in texts], dtype=np.int64),
        "positions": np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths),
        "lengths": lengths,
        "targets": np.concatenate([text.targets for text in texts]),
    }


@dataclass
class Texts(Examples):
    lengths: np.ndarray
    width: int
    ids: Spans
    targets: Spans
    unk_rates: np.ndarray | None = None  # for each of the student's tokens

    def read(self, ids: np.ndarray, salt: int) -> list[Text]:
        tokens = np.frombuffer(b"".join(self.ids.read(ids)), np.int32)
        if salt and self.unk_rates is not None:
            # A token is unknown wherever it occurs in this epoch, so neither workers nor batches change a text.
            unknown = np.random.default_rng(salt).random(len(self.unk_rates), np.float32) < self.unk_rates
            tokens = np.where(unknown[tokens], UNK, tokens)
        texts, start = [], 0
        for length, content in zip(self.lengths[ids].tolist(), self.targets.read(ids), strict=True):
            dtype = np.float16 if len(content) == 2 * length * self.width else np.float32
            texts.append(Text(tokens[start : start + length], np.ndarray((length, self.width), dtype, content)))
            start += length
        return texts

    def fetch(self, ids: np.ndarray) -> None:
        self.ids.fetch(ids)
        self.targets.fetch(ids)

    def collate(self, examples: list[Text]) -> Arrays:
        return collate(examples)

    def subset(self, ids: np.ndarray) -> "Texts":
        return Texts(self.lengths[ids], self.width, self.ids.subset(ids), self.targets.subset(ids), self.unk_rates)


def _count_tokens(size: int, window: Examples) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for part in np.array_split(np.arange(len(window)), len(window) // 65536 + 1):
        texts = cast(Texts, window.subset(part))
        counts += np.bincount(np.frombuffer(b"".join(texts.ids.read(np.arange(len(part)))), np.int32), minlength=size)
    return counts


def token_counts(indexer: Indexer, texts: Examples, token_map: TokenMap) -> np.ndarray:
    # Two subsets may be alike in size, so those in memory are known by their content.
    held = [zlib.crc32(np.array(each.ids.crc).tobytes()) for _, each in texts.windows() if isinstance(each, Texts)]
    return over_windows(indexer, texts, ("tokens", held), partial(_count_tokens, token_map.size), summed=True).sum(0)


def _with_rates(rates: np.ndarray, texts: Any, _: int) -> Examples:
    return cast(Texts, replace(texts, unk_rates=rates))


def with_unknowns(texts: Examples, counts: np.ndarray, rate: float) -> Examples:
    """Shows each rare token as [UNK] in this share of the epochs."""
    words = np.flatnonzero(counts[len(SPECIAL) :]) + len(SPECIAL)
    if not rate or not len(words):
        return texts
    rising = np.sort(counts[words])
    last = max(0, int(np.count_nonzero(np.cumsum(rising) <= _RARE_SHARE * rising.sum())) - 1)
    rates = np.zeros(len(counts), np.float32)
    rates[words[counts[words] <= rising[last]]] = rate
    return texts.map_windows(partial(_with_rates, rates))
