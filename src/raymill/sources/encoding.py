"""Text to tokens: documents, and prompts with their completions."""

import re
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raymill import storage
from raymill.errors import blame

# Text is tokenized behind the first of these with which it does not merge.
_ANCHORS = ("\n", "0", "a", "")
_WORD_START = re.compile(r" (?<=\S )(?=\S)")
_PROBE = "Of the 12 345 - in A B, (x) . . it 's 6 é я 中 文 。 a\nb {} <i> 7 _ z"
_KEPT_CHARACTERS = 1 << 21


@lru_cache(2)
def load_encoder(assets: str) -> "Encoder":
    return Encoder.saved(storage.local_folder(assets))


def plain_backend(tokenizer: Any) -> Tokenizer:
    """The tokenizer's fast core, without the truncation that some publish with."""
    backend: Tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
    backend.no_truncation()
    backend.no_padding()
    return backend


def too_long(tokens: int, context: int) -> str:
    return f"has {tokens:,} tokens, and the model's context is {context:,}"


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


def unpacked(ids: bytes) -> list[int]:
    return array("i", ids).tolist()


class _KnownWords(dict[str, bytes]):
    def __init__(self, backend: Tokenizer, before: str) -> None:
        self._backend, self._before, self._characters = backend, before, 0

    def __missing__(self, word: str) -> bytes:
        if self._characters > _KEPT_CHARACTERS:
            self.clear()
            self._characters = 0
        self._characters += len(word)
        self[word] = ids = _packed(self._backend.encode(self._before + word, add_special_tokens=False).ids)
        return ids


class Encoder:
    def __init__(self, backend: Tokenizer, eos: int, whole: Callable[[], Any]) -> None:
        self.backend, self.eos, self._whole = backend, eos, whole
        self._first_words, self._later_words = _KnownWords(backend, ""), _KnownWords(backend, " ")
        probe = self.backend.encode("a")
        # What the tokenizer itself puts first, such as a BOS.
        self.opening: list[int] = (
            probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
        )
        self.specials = [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own."""
        return self._whole()

    @classmethod
    def of(cls, tokenizer: Any) -> "Encoder":
        return cls(plain_backend(tokenizer), tokenizer.eos_token_id, lambda: tokenizer)

    @classmethod
    def saved(cls, folder: Path) -> "Encoder":
        """Loads a tokenizer that raymill saved. transformers, which can take seconds, is loaded only for chats."""

        def whole() -> Any:
            from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch

            return PreTrainedTokenizerFast.from_pretrained(folder)

        settings = storage.read_json(str(folder / "tokenizer_config.json"))
        with blame(f"{folder}: its tokenizer is damaged", ValueError, KeyError, TypeError):
            backend = plain_backend(Tokenizer.from_buffer(storage.read_bytes(str(folder / "tokenizer.json"))))
            backend.encode_special_tokens = settings.get("split_special_tokens", False)
            return cls(backend, int(backend.token_to_id(settings["eos_token"])), whole)  # type: ignore[arg-type]

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _cuts_at_spaces(self) -> bool:
        """Whether no token reaches across the start of a word, nor depends on what lies beyond it."""
        backend = self.backend
        if not backend.pre_tokenizer or str(backend.normalizer) not in ("None", "NFC()", "Sequence(normalizers=[])"):
            return False
        if any(
            token.rstrip or re.search(r"\S | \S|^ $", token.content)
            for token in backend.get_added_tokens_decoder().values()
        ):
            return False
        first, *others = _WORD_START.split(_PROBE)
        whole, *words = map(backend.pre_tokenizer.pre_tokenize_str, (_PROBE, first, *(f" {word}" for word in others)))
        return [piece for piece, _ in whole] == [piece for word in words for piece, _ in word]

    def packed(self, texts: Sequence[str]) -> list[bytes]:
        """The `ids` as int32. Where it can, it tokenizes each distinct word once, which is several times as fast."""
        if not self._cuts_at_spaces:
            return list(map(_packed, self.ids(texts)))
        first, later = self._first_words, self._later_words.__getitem__
        return [first[words[0]] + b"".join(map(later, words[1:])) for words in map(_WORD_START.split, texts)]

    def literal_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Text that spells a special token stays text."""
        before, self.backend.encode_special_tokens = self.backend.encode_special_tokens, True
        try:
            return self.ids(texts)
        finally:
            self.backend.encode_special_tokens = before

    def documents(self, texts: Sequence[list[int]]) -> list[np.ndarray]:
        """All tokens are labels. Text that already has its BOS or EOS does not get a second."""
        return [np.array(self._closed(self._opened(ids)), np.int32) for ids in texts]

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.eos] else [*ids, self.eos]

    def following(self, texts: Sequence[str]) -> list[bytes]:
        """`packed` for texts that come after other tokens. Some tokenizers would add a space, as to a beginning."""
        found: dict[str, bytes] = {}
        for anchor in _ANCHORS:
            if left := [text for text in texts if text not in found]:
                own, *joined = self.packed([anchor, *(anchor + text for text in left)])
                found |= {text: ids[len(own) :] for text, ids in zip(left, joined, strict=True) if ids.startswith(own)}
        return [found[text] for text in texts]

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """What a model is given to continue these texts."""
        return [self._opened(unpacked(ids)) or [self.eos] for ids in self.packed(texts)]

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        """Each completion and an EOS are labels, after exactly the tokens of the prompt alone."""
        prompts, completions = self.prompts([pair[0] for pair in pairs]), self.following([pair[1] for pair in pairs])
        return [
            np.concatenate([~np.array(prompt, np.int32), np.array(self._closed(unpacked(completion)), np.int32)])
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
