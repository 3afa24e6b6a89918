"""How versions 1 and 2 of the index labelled pairs and chats. Only runs that began with them come here."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raymill.data.files import DataFile
from raymill.errors import InputError, blame
from raymill.formats.tables import text_field
from raymill.sources.encoding import Encoder
from raymill.sources.messages import MAX_DEPTH
from raymill.sources.shapes import first_record

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROBE = "\u2063probe\u2063"


class Marked(NamedTuple):
    text: str
    labelled: list[tuple[int, int]]  # ranges of characters
    framed: bool  # it gets a BOS and an EOS


def holds_chats(files: Sequence[DataFile]) -> bool:
    first = first_record(files, ["messages", "prompt"])
    return any(isinstance(first.get(column), list) for column in ("messages", "prompt"))


def _without_nulls(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    return [_without_nulls(item, depth + 1) for item in value] if isinstance(value, list) else value


def _messages(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError("should hold a list of messages")
    messages = [
        each | {"content": each.get("content", "")} if "tool_calls" in each else each for each in _without_nulls(value)
    ]
    for message in messages:
        text_field(message, "content")
        if text_field(message, "role") not in _ROLES:
            raise InputError(f"has the role {message['role']!r:.40}")
    return messages


def _chat(encoder: Encoder, messages: list[dict[str, Any]], first: int, tools: Any) -> Marked:
    def render(shown: list[dict[str, Any]], prompting: bool = False) -> str:
        with blame("the chat template refuses it", Exception):
            text = encoder.tokenizer.apply_chat_template(shown, tools, tokenize=False, add_generation_prompt=prompting)
            return str(text.encode().decode())

    def turn(at: int) -> tuple[int, int]:
        """Where the chat differs from one with a probe in the turn's place, and the mark that follows."""
        probed = [*messages[:at], {"role": "assistant", "content": _PROBE}, *messages[at + 1 :]]
        before, found, after = render(probed).partition(_PROBE)
        if not found or not text.endswith(after):
            raise InputError(f"the chat template does not show where message {at + 1} lies")
        start, tail = len(os.path.commonprefix([before, text])), after.lstrip()  # noqa: RUF071 (these are no paths)
        if at and text.startswith(prompt := render(messages[:at], True)) and prompt != render(messages[:at]):
            start = min(start, len(prompt))
        return start, len(text) - len(tail) + max(
            (len(mark) for mark in encoder.specials if tail.startswith(mark)), default=0
        )

    if not (turns := [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]):
        raise InputError("has no assistant turn to learn from")
    text = render(messages)
    return Marked(text, list(map(turn, turns)), False)


def parse(encoder: Encoder, record: dict[str, Any], text_column: str) -> str | Marked:
    tools = record.get("tools")
    with blame("`tools` is not readable JSON", ValueError, RecursionError):
        tools = json.loads(tools) if isinstance(tools, str) else _without_nulls(tools)
    if text_column != "text" or all(record.get(key) is None for key in ("messages", "completion")):
        return text_field(record, text_column)
    if record.get("messages") is not None:
        return _chat(encoder, _messages(record["messages"]), 0, tools)
    if isinstance(asked := record.get("prompt"), list):
        return _chat(encoder, _messages(asked) + _messages(record["completion"]), len(asked), tools)
    prompt, completion = text_field(record, "prompt"), text_field(record, "completion")
    return Marked(prompt + completion, [(len(prompt), len(prompt + completion))], True)


def examples(encoder: Encoder, items: Sequence[Marked]) -> list[np.ndarray]:
    """A token is a label if it holds a labelled character."""
    found = []
    encodings = encoder.backend.encode_batch([item.text for item in items], add_special_tokens=False)
    for encoding, (text, ranges, framed) in zip(encodings, items, strict=True):
        ids = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        # Some tokenizers leave a token's spaces out of its offsets, which makes a token of spaces empty.
        starts = np.minimum(starts, np.maximum(ends - 1, 0))
        marks = np.zeros(len(text) + 1, np.int64)
        for start, end in ranges:
            marks[start + 1 : end + 1] = 1
        before = np.cumsum(marks)
        example = np.where(before[ends] > before[starts], ids, ~ids)
        if framed:
            opening = encoder.opening if ids[: len(encoder.opening)].tolist() != encoder.opening else []
            closing = [] if example[-1:].tolist() == [encoder.eos] else [encoder.eos]
            example = np.concatenate([~np.array(opening, np.int32), example, np.array(closing, np.int32)])
        found.append(example)
    return found
