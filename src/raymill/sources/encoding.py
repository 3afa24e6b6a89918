"""Records of text to examples: plain text, a prompt with its completion, or a chat."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats.tables import keys_of, text_field

_ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_DEPTH = 64
_PROBE = "\u2063probe\u2063"

# Text, and the ranges of its characters that are labelled.
type Marked = tuple[str, list[tuple[int, int]]]


@lru_cache(2)
def load_encoder(assets: str) -> "Encoder":
    return Encoder.saved(storage.local_folder(assets))


def plain_backend(tokenizer: Any) -> Tokenizer:
    """The tokenizer's fast core, without the truncation that some publish with."""
    backend: Tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """Parquet gives every message every key that any message has."""
    if depth > MAX_DEPTH:
        raise InputError(f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    return [_without_nulls(item, depth + 1) for item in value] if isinstance(value, list) else value


def _messages(value: Any, column: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError(f"`{column}` should be a list of messages, each with `role` and `content`")
    messages: list[dict[str, Any]] = _without_nulls(value)
    for number, message in enumerate(messages, 1):
        with blame(f"message {number} of `{column}`"):
            if text_field(message, "role") not in _ROLES:
                raise InputError(f"the role {message['role']!r:.40} is none of {', '.join(_ROLES)}")
            if "tool_calls" in message:
                message.setdefault("content", "")
            text_field(message, "content")
    return messages


class Encoder:
    def __init__(self, backend: Tokenizer, eos: int, whole: Callable[[], Any]) -> None:
        self.backend, self.eos, self._whole = backend, eos, cache(whole)
        probe = self.backend.encode("a")
        # What the tokenizer itself puts first, such as a BOS.
        self.opening: list[int] = (
            probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
        )
        self._specials = [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]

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

    def marked(self, items: Sequence[Marked], framed: Sequence[bool]) -> list[np.ndarray]:
        """A token is a label if it holds a labelled character. Those that are `framed` get a BOS and an EOS."""
        examples = []
        encodings = self.backend.encode_batch([text for text, _ in items], add_special_tokens=False)
        for encoding, (text, ranges), frame in zip(encodings, items, framed, strict=True):
            ids = np.array(encoding.ids, np.int32)
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            # Some tokenizers leave a token's spaces out of its offsets, which makes a token of spaces empty.
            starts = np.minimum(starts, np.maximum(ends - 1, 0))
            marks = np.zeros(len(text) + 1, np.int64)
            for start, end in ranges:
                marks[start + 1 : end + 1] = 1
            before = np.cumsum(marks)
            example = np.where(before[ends] > before[starts], ids, ~ids)
            if frame:
                opening = self.opening if ids[: len(self.opening)].tolist() != self.opening else []
                closing = [] if example[-1:].tolist() == [self.eos] else [self.eos]
                example = np.concatenate([~np.array(opening, np.int32), example, np.array(closing, np.int32)])
            examples.append(example)
        return examples

    def render(self, messages: list[dict[str, Any]], prompting: bool, tools: Any = None) -> str:
        if not self._whole().chat_template:
            raise InputError("holds a chat, but the model's tokenizer has no chat template")
        from jinja2 import TemplateError

        with blame("the chat template refuses it", TemplateError, TypeError, ValueError, IndexError, RecursionError):
            options = {"tokenize": False, "add_generation_prompt": prompting, "tools": tools}
            text = str(self._whole().apply_chat_template(messages, **options))
            text.encode()  # a tool call may hold half of a surrogate pair
            return text

    def chat(self, messages: list[dict[str, Any]], first: int, tools: Any) -> Marked:
        """Labels the assistant's turns from message `first` on, each with the mark that ends it."""
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at >= first]
        if not turns:
            raise InputError("has no assistant turn to learn from")
        text = self.render(messages, False, tools)
        return text, [self._turn(messages, at, text, tools) for at in turns]

    def _turn(self, messages: list[dict[str, Any]], at: int, text: str, tools: Any) -> tuple[int, int]:
        # The turn is where the chat differs from one with a probe in its place. Unlike rendering the chat's
        # beginnings, that holds for templates that treat the last turn differently.
        probed = [*messages[:at], {"role": "assistant", "content": _PROBE}, *messages[at + 1 :]]
        before, found, after = self.render(probed, False, tools).partition(_PROBE)
        if not found or not text.endswith(after):
            raise InputError(f"the chat template does not show where message {at + 1} lies")
        start = len(os.path.commonprefix([before, text]))  # noqa: RUF071 (these are no paths)
        # What a model has to write after the generation prompt, such as an empty thought, is its turn too.
        if at and text.startswith(prompt := self.render(messages[:at], True, tools)):
            start = min(start, len(prompt)) if prompt != self.render(messages[:at], False, tools) else start
        tail = after.lstrip()
        mark = max((special for special in self._specials if tail.startswith(special)), key=len, default="")
        return start, len(text) - len(tail) + len(mark)

    def parse(self, record: dict[str, Any], text_column: str) -> str | tuple[Marked, bool]:
        """Plain text, or marked text and whether it still needs its BOS and EOS."""
        tools = record.get("tools")
        with blame("`tools` is not readable JSON", ValueError, RecursionError):
            tools = json.loads(tools) if isinstance(tools, str) else _without_nulls(tools)
        if text_column != "text" or all(record.get(key) is None for key in ("messages", "completion")):
            if text_column not in record and "completion" not in record and "messages" not in record:
                raise InputError(
                    f"has no `{text_column}`, no `messages`, and no `prompt` with `completion`; {keys_of(record)}"
                )
            column = next(key for key in (text_column, "completion", "messages") if key in record)
            return text_field(record, column if text_column == "text" else text_column)
        if record.get("messages") is not None:
            return self.chat(_messages(record["messages"], "messages"), 0, tools), False
        if isinstance(record.get("prompt"), list):
            asked = _messages(record["prompt"], "prompt")
            return self.chat(asked + _messages(record["completion"], "completion"), len(asked), tools), False
        prompt, completion = text_field(record, "prompt"), text_field(record, "completion")
        return (prompt + completion, [(len(prompt), len(prompt) + len(completion))]), True
