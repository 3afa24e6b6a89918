"""The shapes in which records hold text, and each as plain text, a pair, or a chat in OpenAI's form."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from raymill.config.causal import Data
from raymill.data.files import DataFile
from raymill.errors import InputError
from raymill.formats import tables
from raymill.formats.tables import keys_of, text_field
from raymill.sources.messages import MEDIA_KEYS, Chat, Message, chat_of, listed, text_or_number

CHAT_COLUMNS = ("messages", "conversations", "conversation")
_VERDICT_COLUMNS = ("label", "kto_tag")  # false marks a rejected answer
_ALPACA_COLUMNS = ("instruction", "output", "input", "history")
_OTHER_COLUMNS = ("system", "tools", "functions", "chat_template_kwargs")


def sound_records(files: Sequence[DataFile], columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    pieces = (piece for file in files for piece in tables.slices(file.location, file.size, columns))
    return (record for piece in pieces for _, record in piece.records(columns) if isinstance(record, dict))


def first_record(files: Sequence[DataFile], columns: Sequence[str]) -> dict[str, Any]:
    return next(sound_records(files, columns), {})


class Pair(NamedTuple):
    prompt: str
    completion: str


@dataclass(frozen=True)
class Columns:
    """Where a record's text is, and whether a pair of strings is a chat."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"
    chat: bool = False

    @classmethod
    def of(cls, data: Data, chat: bool = False) -> "Columns":
        return cls(data.text_column, data.prompt_column, data.completion_column, chat)

    @property
    def names(self) -> list[str]:
        others = (*CHAT_COLUMNS, *_ALPACA_COLUMNS, *_OTHER_COLUMNS, *_VERDICT_COLUMNS, *MEDIA_KEYS)
        return [self.text, self.prompt, self.completion, *others]

    @property
    def renamed(self) -> bool:
        return (self.prompt, self.completion) != ("prompt", "completion")

    def shape(self, record: dict[str, Any], answered: bool = True) -> str | None:
        """The column that gives a record its shape. Unless it has to be `answered`, a prompt alone will do."""
        pair = self.completion if answered else self.prompt
        if self.renamed or self.text != "text":
            columns = [pair if self.renamed else self.text]
        else:
            # Many sets repeat their chats, formatted, in `text`. That is what is read unless chats are asked for.
            others = [*CHAT_COLUMNS[1:], *["instruction"] * ("output" in record or not answered)]
            columns = ["messages", pair, *([*others, "text"] if self.chat else ["text", *others])]
        # In a table, every record has every column.
        present = [column for column in columns if column in record]
        return next((column for column in present if record[column] not in (None, "")), present[0] if present else None)

    def _is_pair(self, column: str | None) -> bool:
        return column in (self.prompt, self.completion) and (self.renamed or column != self.text)

    def describe(self, record: dict[str, Any]) -> str:
        if self._is_pair(column := self.shape(record)):
            chat = self.chat or isinstance(record[self.prompt], list)
            return f"pairs of `{self.prompt}` and `{self.completion}`, as {'chats' if chat else 'plain text'}"
        if column == self.text:
            return f"plain text in `{column}`"
        if column == "instruction":
            return "Alpaca instructions, as chats"
        first = listed(record, str(column))[0]
        return f"{'ShareGPT chats' if 'from' in first else 'OpenAI messages'} in `{column}`"

    def unread(self, record: dict[str, Any]) -> list[str]:
        """Its keys that have no effect on its examples."""
        read = [column := self.shape(record)]
        if self._is_pair(column):
            read += [self.prompt, *["input"] * (self.prompt == "instruction"), *["history"] * _has_history(record)]
        elif column == "instruction":
            read += _ALPACA_COLUMNS
        if column != self.text or self._is_pair(column):
            read += [*_OTHER_COLUMNS, *_VERDICT_COLUMNS]
        return [key for key in record if key and key not in read]

    def unknown(self, record: dict[str, Any]) -> InputError:
        pair = f"`{self.prompt}` with `{self.completion}`"
        others = f", `messages`, `conversations`, `instruction` with `output`, or {pair}" * (self.text == "text")
        return InputError(
            f"has no {pair if self.renamed else f'`{self.text}`{others}'}; {keys_of(record)}. "
            "Name two of them as data.prompt_column and data.completion_column, or one as data.text_column"
        )

    def parse(self, record: dict[str, Any], answered: bool = True) -> str | Pair | Chat:
        """What has nothing to learn from, such as a rejected answer, has no completion or no `learnt` turn."""
        if (column := self.shape(record, answered)) is None:
            raise self.unknown(record)
        if not (is_pair := self._is_pair(column)) and column == self.text:
            return text_field(record, column)
        for media in filter(record.get, MEDIA_KEYS):
            if media not in (self.prompt, self.completion):
                raise InputError(f"has `{media}`, and only text is trained on")
        verdicts = (record[name] for name in _VERDICT_COLUMNS if name in record and name != self.completion)
        rejected = any(str(verdict).lower() == "false" for verdict in verdicts)
        if is_pair or column == "instruction":
            names = (self.prompt, self.completion) if is_pair else ("instruction", "output")
            prompt, completion = _side(record, names[0]), _side(record, names[1]) if answered else []
            others = {key: value for key, value in record.items() if key not in names}
            if names[0] == "instruction" and isinstance(prompt, str) and others.get("input") is not None:
                prompt = "\n\n".join(filter(None, (prompt, text_or_number(others, "input"))))
            history = _history(others) if not is_pair or _has_history(others) else []
            if is_pair and not self.chat and isinstance(prompt, str):
                if others.get("system") or history or (answered and isinstance(completion, list)):
                    held = "a `system` prompt" if others.get("system") else "a list of messages"
                    raise InputError(f"has {held}, which only a chat can hold; set data.chat=true")
                return Pair(prompt, str(completion) if answered and not rejected else "")
            if completion and not (prompt or others.get("system")):
                raise InputError(f"`{names[0]}` is empty")
            asked, answers = _exchange(prompt, completion)
            chat = chat_of(others, [], history + asked + answers) if history else chat_of(others, asked, answers)
        else:
            chat = chat_of(record, [], listed(record, column))
        if answered and not any(message["role"] == "assistant" for message in chat.messages):
            raise InputError("has no assistant turn to learn from")
        if answered and "chosen" in record and chat.messages[-1]["role"] != "assistant":
            raise InputError(
                "has its last answer in `chosen`; to learn it, set data.prompt_column and data.completion_column"
            )
        return Chat(chat.messages, []) if rejected else chat


def _side(record: dict[str, Any], column: str) -> str | list[Any]:
    value = record.get(column)
    return [value] if isinstance(value, dict) else value if isinstance(value, list) else text_or_number(record, column)


def spelt_out(side: str | list[Any]) -> str | list[Any]:
    """The messages of which it is the JSON text, as in a spreadsheet. Else as it is."""
    if isinstance(side, str) and side.startswith("[") and '"role"' in side:
        with suppress(ValueError, RecursionError):
            if all(isinstance(item, dict) and "role" in item for item in json.loads(side)):
                return list(json.loads(side))
    return side


def _exchange(prompt: str | list[Any], completion: str | list[Any]) -> tuple[list[Any], list[Any]]:
    """A pair as messages: those that are only context, and the rest."""
    if isinstance(prompt := spelt_out(prompt), list):
        completion = spelt_out(completion)
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    if isinstance(completion, str):
        return asked, [{"role": "assistant", "content": completion}]
    # Preference sets hold the whole chat again in `chosen`, perhaps behind a system prompt.
    first = int(any(isinstance(message, dict) and message.get("role") == "system" for message in completion[:1]))
    end = next((at + len(asked) for at in (0, first) if completion[at : at + len(asked)] == asked), 0)
    return completion[:end] or asked, completion[end:]


def _has_history(record: dict[str, Any]) -> bool:
    """Whether `history` is a list. Beside a pair, a column of that name may hold anything."""
    value = record.get("history")
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("["))


def _history(record: dict[str, Any]) -> list[Message]:
    history = listed(record, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        raise InputError("`history` should be a list of [question, answer] pairs")
    turns = (turn for exchange in history for turn in zip(("user", "assistant"), exchange, strict=True))
    return [{"role": role, "content": text} for role, text in turns]
