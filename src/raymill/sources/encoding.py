"""Text to tokens: documents, and prompts with their completions."""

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


class Encoder:
    def __init__(self, backend: Tokenizer, eos: int, whole: Callable[[], Any]) -> None:
        self.backend, self.eos, self._whole = backend, eos, whole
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
        """From raymill's own files. Only chats need transformers, which takes seconds over many added tokens."""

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

    def following(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts that come after other tokens. Some tokenizers would add a space, as to a beginning."""
        found: dict[str, list[int]] = {}
        for anchor in _ANCHORS:
            if left := [text for text in texts if text not in found]:
                own, *joined = self.ids([anchor, *(anchor + text for text in left)])
                found |= {
                    text: ids[len(own) :] for text, ids in zip(left, joined, strict=True) if ids[: len(own)] == own
                }
        return [found[text] for text in texts]

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """What a model is given to continue these texts."""
        return [self._opened(ids) or [self.eos] for ids in self.ids(texts)]

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        """Each completion and an EOS are labels, after exactly the tokens of the prompt alone."""
        prompts, completions = self.prompts([pair[0] for pair in pairs]), self.following([pair[1] for pair in pairs])
        return [
            np.concatenate([~np.array(prompt, np.int32), np.array(self._closed(completion), np.int32)])
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
