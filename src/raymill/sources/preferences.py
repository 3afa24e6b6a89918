"""Preferences as TRL, LLaMA-Factory and OpenAI hold them: a prompt with a chosen and a rejected answer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from raymill import storage
from raymill.data.examples import Arrays, Examples
from raymill.data.files import DataFile
from raymill.data.index import Index, Indexer, Part
from raymill.data.index_windows import Indexed
from raymill.data.slicing import for_slices
from raymill.errors import InputError, blame
from raymill.formats import tables
from raymill.sources import tokens
from raymill.sources.chats import load_labeller
from raymill.sources.encoding import load_encoder, too_long
from raymill.sources.messages import Chat, chat_of, listed
from raymill.sources.shapes import CHAT_COLUMNS, Columns, Pair, spelt_out
from raymill.sources.text import TextSettings, TokenWriter, documents, refuse_beyond, report_empty, stored_tokens

_SIDES, _OPENAI_SIDES = ("chosen", "rejected"), ("preferred_output", "non_preferred_output")
COLUMNS = (*_SIDES, *_OPENAI_SIDES)
_ID = re.compile(r"[\w./:-]*", re.ASCII)  # what is no prompt: a number, a tag, the name of a source


def _has(record: dict[str, Any], names: Sequence[str]) -> bool:
    return all(record.get(name) is not None for name in names)


def is_preference(record: dict[str, Any]) -> bool:
    return _has(record, _SIDES) or _has(record, _OPENAI_SIDES)


def _in_full(side: Any) -> bool:
    """Whether it is a whole chat, and not only what follows the prompt."""
    is_sharegpt = isinstance(side, str) and side.startswith('[{"from"')
    messages = listed({"chosen": side}, "chosen") if is_sharegpt else spelt_out(side)
    if not isinstance(messages, list) or len(messages) < 2:
        return False
    return bool(chat_of({}, [], messages[:1]).messages[0]["role"] != "assistant")


def _prompt_column(record: dict[str, Any], columns: Columns) -> str | None:
    given = [columns.prompt] if columns.renamed else ["prompt", "instruction", *CHAT_COLUMNS]
    return next((name for name in given if record.get(name)), None)


def _whole_texts(record: dict[str, Any], columns: Columns) -> list[Pair]:
    """Their prompt is the words with which both begin, unless another key may hold it: answers too can begin alike."""
    if columns.prompt in record:
        raise InputError(f"`{columns.prompt}` is empty")
    texts = [tables.text_field(record, side) for side in _SIDES]
    others = (
        str(value) for key, value in record.items() if value and key not in _SIDES and isinstance(value, str | list)
    )
    shared = re.match(
        r"(?s).*\S(?=\s)", "".join(a for a, _ in takewhile(lambda two: two[0] == two[1], zip(*texts, strict=False)))
    )
    if columns.renamed or not shared or any(not _ID.fullmatch(text) and text not in shared[0] for text in others):
        raise InputError(f"has no `{columns.prompt}`; {tables.keys_of(record)}. Name one as data.prompt_column")
    return [Pair(shared[0], text[shared.end() :]) for text in texts]


def _parsed(record: dict[str, Any], columns: Columns) -> list[Any]:
    if _has(record, _OPENAI_SIDES):
        sides = {ours: listed(record, theirs) for ours, theirs in zip(_SIDES, _OPENAI_SIDES, strict=True)}
        record = next((each for each in listed(record, "input") if isinstance(each, dict)), {}) | sides
    record = {key: value for key, value in record.items() if key != "label"}
    prompt = _prompt_column(record, columns)
    # Beside two whole chats, a string is only a copy of one of their questions.
    if (prompt in (None, *CHAT_COLUMNS) or isinstance(spelt_out(record[prompt]), str)) and _in_full(record["chosen"]):
        return [Columns().parse(record | {"messages": record[side]}) for side in _SIDES]
    if not prompt:
        return _whole_texts(record, columns)
    chat = columns.chat or prompt in ("instruction", *CHAT_COLUMNS)
    record |= {prompt: listed(record, prompt)} if prompt in CHAT_COLUMNS else {}
    if (
        isinstance(asked := spelt_out(record[prompt]), list)
        and chat_of({}, [], asked).messages[-1]["role"] == "assistant"
    ):
        raise InputError(f"`{prompt}` ends with an assistant's turn, and should end where the two answers begin")
    return [Columns(prompt=prompt, completion=side, chat=chat).parse(record) for side in _SIDES]


def unread(record: dict[str, Any], columns: Columns) -> list[str]:
    """A preference's keys that have no effect on its examples."""
    prompt = "input" if _has(record, _OPENAI_SIDES) else _prompt_column(record, columns) or "prompt"
    others = Columns(prompt=prompt, completion="chosen").unread(record | {"chosen": ""})
    return [key for key in others if key not in COLUMNS]


def answers(record: dict[str, Any], columns: Columns) -> Sequence[Pair | Chat]:
    """The chosen and the rejected one. Of chats, the assistant's turns count from where the two part."""
    if not is_preference(record):
        for side in (side for side in _SIDES if record.get(side, "") is None):
            raise InputError(f"`{side}` is null")
        raise InputError(f"has no `chosen` with `rejected`, nor OpenAI's `preferred_output`; {tables.keys_of(record)}")
    if isinstance((sides := _parsed(record, columns))[0], Pair):
        return sides
    chosen, rejected = (chat.messages for chat in sides)
    first = next((at for at, both in enumerate(zip(chosen, rejected, strict=False)) if both[0] != both[1]), None)
    first = min(len(chosen), len(rejected)) - 1 if first is None else first
    if not first or {chosen[first]["role"], rejected[first]["role"]} != {"assistant"}:
        raise InputError(f"`chosen` and `rejected` should be answers to one prompt, but differ in message {first + 1}")
    turns = [
        [at for at, turn in enumerate(each) if at >= first and turn["role"] == "assistant"]
        for each in (chosen, rejected)
    ]
    return [replace(chat, learnt=learnt) for chat, learnt in zip(sides, turns, strict=True)]


def _example(side: Pair | Chat, settings: TextSettings) -> np.ndarray:
    if isinstance(side, Pair):
        refuse_beyond(settings.context, "".join(side), settings.assets)
        example, *more = load_encoder(settings.assets).pairs([side])
    else:
        refuse_beyond(settings.context, "".join(message["content"] for message in side.messages), settings.assets)
        labeller = load_labeller(settings.assets, settings.today)
        example, *more = labeller.examples([labeller.threads(side, settings.context)])[0]
    if more:
        raise InputError("has turns that the template writes otherwise once more follow; set model.chat_template")
    if settings.context and len(example) > settings.context:
        raise InputError(too_long(len(example), settings.context))
    return example


def _pair(settings: TextSettings, record: dict[str, Any]) -> tuple[list[np.ndarray], bool]:
    """The tokens with the chosen and with the rejected answer, and whether they are chats."""
    sides, examples = answers(record, settings.columns), []
    for name, side in zip(_SIDES, sides, strict=True):
        with blame(f"`{name}`"):
            examples.append(_example(side, settings))
    return examples, isinstance(sides[0], Chat)


def _tokenize(settings: TextSettings, piece: tables.Slice, target: str) -> Part:
    with storage.open_output(target) as file:
        writer, records = TokenWriter(file), piece.whole_records([*settings.columns.names, *COLUMNS])
        for number, (examples, chat) in piece.parsed(records, partial(_pair, settings), writer.problems):
            writer.shapes[f"preferences, as {'chats' if chat else 'plain text'}"] = chat
            if np.array_equal(examples[0], examples[1]):
                writer.empty += 1
            else:
                for example in examples:
                    writer.add(example, number)
    part = writer.part()
    chosen, rejected = part.columns["length"].reshape(-1, 2).T
    pairs = {name: values[::2] for name, values in part.columns.items()}
    return replace(part, columns=pairs | {"length": chosen + rejected, "chosen": chosen})


class Preferences(Examples):
    """An example is a pair, and a batch has each one's chosen and rejected answer in turn."""

    def __init__(self, index: Index) -> None:
        self._both, self._chosen, self.lengths = stored_tokens(None, False, index), index["chosen"], index["length"]

    def read(self, ids: np.ndarray, salt: int) -> list[list[np.ndarray]]:
        pairs = zip(self._both.read(ids, salt), self._chosen[ids].tolist(), strict=True)
        return [[both[:cut], both[cut:]] for both, cut in pairs]

    def fetch(self, ids: np.ndarray) -> None:
        self._both.fetch(ids)

    def collate(self, examples: list[list[np.ndarray]]) -> Arrays:
        counts = np.array([(answer[1:] >= 0).sum() for pair in examples for answer in pair])
        labels = {"label_counts": counts, "owners": np.repeat(np.arange(len(counts)), counts)}
        return tokens.collate([answer for pair in examples for answer in pair]) | labels


def index_preferences(indexer: Indexer, files: Sequence[DataFile], settings: TextSettings) -> Indexed:
    names, task = [*settings.columns.names, *COLUMNS], partial(_tokenize, settings)
    index = indexer.scan(files, ("preferences", settings), lambda: for_slices(indexer, files, names, task))
    report_empty(indexer, index, "the same answer twice")
    return Indexed(index, Preferences, documents)
