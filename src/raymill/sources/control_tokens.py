"""The tokens that give a chat its structure, and how text that spells one of them stays text."""

import re
from collections.abc import Iterable
from typing import Any

from raymill.errors import InputError
from raymill.sources.encoding import Encoder
from raymill.sources.messages import MAX_DEPTH

# A noncharacter, put behind a control token's first letter. Templates pass it on, and the text is tokenized in parts.
BREAK = "\ufdd0"


class _Escaped(str):
    """Some templates print lists as Python does, which would spell the break out."""

    def __repr__(self) -> str:
        return re.sub(r"\\(?:(ufdd0)|.)", lambda found: BREAK if found[1] else found[0], super().__repr__())


class ControlTokens:
    """The special tokens, and the other added ones that the template writes, such as `<think>`."""

    def __init__(self, encoder: Encoder, template: str) -> None:
        self._encoder = encoder
        added = [
            token for token in encoder.backend.get_added_tokens_decoder().values() if len(token.content.strip()) > 1
        ]
        written = [
            token for token in added if token.content in template or token.content == encoder.tokenizer.eos_token
        ]
        self._tokens = {token.content for token in [*written, *(token for token in added if token.special)]}
        self._lengths = sorted(set(map(len, self._tokens)), reverse=True)
        self._starts = re.compile(f"[{re.escape(''.join({token[0] for token in self._tokens}))}{BREAK}]")
        # No token reaches across one of these, so what lies between them can be tokenized alone.
        walls = [re.escape(token.content) for token in written if not (token.lstrip or token.single_word)]
        self.split = re.compile(f"(?={'|'.join(walls) or '(?!)'})").split

    def at(self, text: str, start: int) -> str:
        return next((found for size in self._lengths if (found := text[start : start + size]) in self._tokens), "")

    def within(self, text: str) -> list[str]:
        return [token for found in self._starts.finditer(text) if (token := self.at(text, found.start()))]

    def _broken(self, found: re.Match[str]) -> str:
        if found[0] == BREAK:
            raise InputError("holds U+FDD0, which is no character")
        return found[0] + BREAK * bool(self.at(found.string, found.start()))

    def escape(self, value: Any, depth: int = 0) -> Any:
        """A copy in which no text is a control token."""
        if isinstance(value, str):
            return _Escaped(text) if BREAK in (text := self._starts.sub(self._broken, value)) else text
        if depth > MAX_DEPTH:
            raise InputError(f"is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, depth + 1) for key, item in value.items()}
        return [self.escape(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    def ids(self, texts: Iterable[str], following: bool = False) -> dict[str, bytes]:
        """The tokens of each distinct text, as int32. An escaped control token is tokenized as ordinary text."""
        encoder, distinct = self._encoder, list(set(texts))
        firsts = (encoder.following if following else encoder.packed)([text.partition(BREAK)[0] for text in distinct])
        return {
            text: ids + b"".join(encoder.following(text.split(BREAK)[1:])) if BREAK in text else ids
            for text, ids in zip(distinct, firsts, strict=True)
        }
