"""The shapes in which records hold text, and each as plain text, a pair, or a chat in OpenAI's form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raymill.config.causal import Data
from raymill.data.files import DataFile
from raymill.errors import InputError
from raymill.formats import tables
from raymill.formats.tables import keys_of, text_field
from raymill.sources.messages import Chat, Message, chat_of, listed, text_or_number

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_MEDIA_COLUMNS = ("images", "image", "videos", "audios")
_VERDICT_COLUMNS = ("label", "kto_tag")  # false marks a rejected answer
_OTHER_COLUMNS = ("instruction", "input", "output", "history", "system", "tools", "functions", "chat_template_kwargs")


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
        others = (*_CHAT_COLUMNS, *_OTHER_COLUMNS, *_VERDICT_COLUMNS, *_MEDIA_COLUMNS)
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
            others = [*_CHAT_COLUMNS[1:], *["instruction"] * ("output" in record or not answered)]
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
        for media in filter(record.get, _MEDIA_COLUMNS):
            if media not in (self.prompt, self.completion):
                raise InputError(f"has `{media}`, and only text is trained on")
        verdicts = (record[name] for name in _VERDICT_COLUMNS if name in record and name != self.completion)
        rejected = any(str(verdict).lower() == "false" for verdict in verdicts)
        asked: list[Any] = []
        if is_pair and (self.chat or isinstance(record.get(self.prompt), list)):
            asked = _side(record, self.prompt, "user")
            answers = _side(record, self.completion, "assistant") if answered else []
        elif is_pair:
            if record.get("system") and "system" not in (self.prompt, self.completion):
                raise InputError("has a `system` prompt, which only a chat can hold; set data.chat=true")
            completion = text_or_number(record, self.completion) if answered and not rejected else ""
            return Pair(text_or_number(record, self.prompt), completion)
        elif column == "instruction":
            answers = _alpaca_prompt(record) + (_side(record, "output", "assistant") if answered else [])
        else:
            answers = listed(record, column)
        chat = chat_of(record, asked, answers)
        if answered and not any(message["role"] == "assistant" for message in chat.messages):
            raise InputError("has no assistant turn to learn from")
        if answered and "chosen" in record and chat.messages[-1]["role"] != "assistant":
            raise InputError(
                "has its last answer in `chosen`; to learn it, set data.prompt_column and data.completion_column"
            )
        return Chat(chat.messages, []) if rejected else chat


def _side(record: dict[str, Any], column: str, role: str) -> list[Any]:
    value = record.get(column)
    value = [value] if isinstance(value, dict) else value
    return value if isinstance(value, list) else [{"role": role, "content": text_or_number(record, column)}]


def _alpaca_prompt(record: dict[str, Any]) -> list[Message]:
    history = listed(record, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        raise InputError("`history` should be a list of [question, answer] pairs")
    parts = [text_or_number(record, name) for name in ("instruction", "input") if record.get(name) is not None]
    if not any(parts):
        raise InputError("has no `instruction`")
    texts = [*(text for exchange in history for text in exchange), "\n\n".join(filter(None, parts))]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
