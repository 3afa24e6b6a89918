"""Tokenizing a text part by part, each distinct part once, with the result of tokenizing it whole."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from raymill import storage
from raymill.sources.encoding import plain_backend

# The tokenizer keeps about 100 bytes for each token, so it is given little at a time.
_PART_BYTES, _BATCH_BYTES = 1 << 14, 1 << 19
_KEPT_CHARACTERS = 1 << 21
_ANCHOR = "a"
# A byte that surely begins neither white space nor a special token.
_BEGINS_WORD = np.arange(256) > ord(" ")
_BEGINS_WORD[[ord("<"), 0xC2, 0xE1, 0xE2, 0xE3]] = False


@lru_cache(2)
def load_words(folder: str) -> "Words":
    return Words(storage.read_bytes(storage.join(folder, "tokenizer.json")).decode())


def batches[T](items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Each batch ends with the item that takes its size past `limit`."""
    batch, size = list[T](), 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) > limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Words:
    def __init__(self, tokenizer_json: str) -> None:
        self.backend = plain_backend(Tokenizer.from_str(tokenizer_json))
        described = json.loads(tokenizer_json)
        splitter = described["pre_tokenizer"] or {}
        # GPT-2's pattern lets no token span the start of a word, so each word can be tokenized alone.
        self._by_word = (
            (splitter.get("type"), splitter.get("use_regex"), splitter.get("add_prefix_space"))
            == ("ByteLevel", True, False)
            and not described["normalizer"]
            and all(
                added["content"].startswith("<") and " " not in added["content"] and not added["rstrip"]
                for added in described["added_tokens"]
            )
        )
        (self._anchor,) = self.opening([_ANCHOR])
        self._known: dict[str, list[int]] = {}
        self._known_characters = 0

    def opening(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts that begin a document."""
        encode, parts = self.backend.encode_batch_fast, batches(texts, lambda text: len(text) + 16, _BATCH_BYTES)
        return [encoding.ids for batch in parts for encoding in encode(batch, add_special_tokens=False)]

    def following(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts that follow other text. Some tokenizers would take each for a beginning, and add a space."""
        if self._known_characters > _KEPT_CHARACTERS:
            self._known, self._known_characters = {}, 0
        new = list(set(texts).difference(self._known))
        self._known.update(zip(new, self._anchored(new), strict=True))
        self._known_characters += sum(map(len, new))
        return list(map(self._known.__getitem__, texts))

    def _anchored(self, texts: Sequence[str]) -> list[list[int]]:
        if self._by_word:
            return self.opening(texts)
        anchor, found = self._anchor, self.opening([_ANCHOR + text for text in texts])
        return [
            ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.opening([text])[0]
            for text, ids in zip(texts, found, strict=True)
        ]

    def encode(self, text: str, opens: bool = True) -> np.ndarray:
        """The ids of a text of any length. Unless it `opens` a document, it follows other text."""
        if not text:
            return np.zeros(0, np.int32)
        content = text.encode()
        bounds = self._bounds(np.frombuffer(content, np.uint8))
        parts = pa.StringArray.from_buffers(len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(content))
        first = (self.opening if opens else self.following)([parts[0].as_py()])[0]
        distinct = parts[1:].dictionary_encode()
        ids = pa.array(self.following(distinct.dictionary.to_pylist()), pa.list_(pa.int32()))
        return np.concatenate([np.array(first, np.int32), ids.take(distinct.indices).flatten().to_numpy()])

    def _bounds(self, content: np.ndarray) -> np.ndarray:
        """Where the parts begin, and where the last ends."""
        breaks = content[:-1] == ord(" ")
        if self._by_word:
            breaks |= content[:-1] == ord("\n")
        else:
            breaks[1:] &= content[:-2] > ord(" ")
        starts = np.flatnonzero(breaks & _BEGINS_WORD[content[1:]])
        if not self._by_word:
            starts = starts[np.diff(starts // _PART_BYTES, prepend=0) > 0]
        bounds = np.concatenate([[0], starts[starts > 0], [len(content)]])
        # A very long run without a space is cut between two characters.
        long = np.flatnonzero(np.diff(bounds) > 4 * _PART_BYTES).tolist()
        cuts = [cut for at in long for cut in range(bounds[at] + _PART_BYTES, bounds[at + 1] - 4, _PART_BYTES)]
        forced = [cut + int((content[cut : cut + 4] & 0xC0 != 0x80).argmax()) for cut in cuts]
        return np.insert(bounds, np.searchsorted(bounds, forced), forced).astype(np.int32)
