"""Messages as people write them, to one form: OpenAI's, with text as content and objects as arguments."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from raymill.errors import InputError, blame
from raymill.formats.tables import text_field

type Message = dict[str, Any]

MAX_DEPTH = 64
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    "human": "user",
}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")
_WEIGHTS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
MEDIA_KEYS = ("images", "image", "videos", "video", "audios")
_PART_KINDS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_PART_KINDS |= {"thinking": "reasoning", "reasoning": "reasoning", "tool_call": "tool_call"}
_READ_KEYS = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call"}
_READ_KEYS |= {*_THOUGHT_KEYS, *_WEIGHT_KEYS}


@dataclass
class Chat:
    messages: list[Message]  # each with a `role` and text as `content`; perhaps `reasoning_content` and `tool_calls`
    learnt: list[int]  # the assistant's turns that are labelled
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template, such as `enable_thinking`


def text_or_number(record: dict[str, Any], column: str) -> str:
    return str(record[column]) if type(record.get(column)) is int else text_field(record, column)


def _decoded(value: Any, name: str) -> Any:
    """Many data sets hold nested values as JSON text."""
    if not isinstance(value, str):
        return value
    with blame(f"`{name}` is not readable JSON", ValueError, RecursionError):
        return json.loads(value) if value.strip() else None


def listed(record: dict[str, Any], column: str) -> list[Any]:
    value = _decoded(record.get(column), column) or []
    if not isinstance(value, list | dict):
        raise InputError(f"`{column}` should be a list, not {value!r:.40}")
    return value if isinstance(value, list) else [value]


def chat_of(record: dict[str, Any], asked: list[Any], answers: list[Any]) -> Chat:
    """A record's messages as a `Chat`. The assistant's turns among `answers` are learnt, and not those in `asked`."""
    tools = [_decoded(tool, "tools") for tool in listed(record, "tools") or listed(record, "functions")]
    options = _decoded(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not all(isinstance(value, dict) for value in (*tools, options)):
        raise InputError("each of `tools`, and `chat_template_kwargs`, should be a JSON object")
    tools = [tool if "function" in tool else {"type": "function", "function": _untyped(tool)} for tool in tools]
    chat, numbers, waiting = Chat([], [], tools or None, options), count(1), list[Message]()
    if record.get("system"):
        chat.messages.append({"role": "system", "content": text_field(record, "system")})
    for at, raw in enumerate((*asked, *answers)):
        try:
            message, weight = _message(_decoded(raw, "a message"), numbers)
        except InputError as error:
            raise InputError(f"message {at + 1}: {error}") from error
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            says_something = message["content"].strip() or waiting or "reasoning_content" in message
            # A greeting that opens the chat follows no prompt.
            if weight and says_something and chat.messages and at >= len(asked):
                chat.learnt.append(len(chat.messages))
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        if at or chat.messages != [message]:  # some records hold their system prompt in both places
            chat.messages.append(message)
    return chat


def _untyped(tool: Message) -> Message:
    return {key: value for key, value in tool.items() if (key, value) != ("type", "function")}


def _message(raw: Any, numbers: Iterator[int]) -> tuple[Message, bool]:
    """The message in OpenAI's form, and whether its weight lets it be learnt."""
    if not isinstance(raw, dict):
        raise InputError(f"should be a JSON object with `role` and `content`, not {raw!r:.40}")
    raw = {key: value for key, value in raw.items() if value is not None}
    said = text_field(raw, "from" if "from" in raw else "role").strip().lower()
    # OpenAI puts an answer that declines in `refusal`.
    key = "value" if "value" in raw else "refusal" if raw.get("refusal") and not raw.get("content") else "content"
    if said not in _ROLES:
        raise InputError(f"the role {said!r:.40} is none of system, developer, user, assistant, tool")
    role, content = _ROLES[said], raw.get(key)
    if len(raw) == 2 and isinstance(content, str) and said != "function_call":
        return {"role": role, "content": content}, True
    for media in filter(raw.get, (*MEDIA_KEYS, "audio")):
        raise InputError(f"has `{media}`, and only text is trained on")
    calls = listed(raw, key) if said == "function_call" else listed(raw, "tool_calls") or listed(raw, "function_call")
    thought = next((text_field(raw, name) for name in _THOUGHT_KEYS if raw.get(name)), "")
    if said == "function_call" or (content is None and (calls or thought)):
        content = ""
    elif isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content, more, called = _parts(content)
        thought, calls = thought + more, calls + called
    elif role == "tool" and isinstance(content, dict | list | float):
        with blame("is nested too deep", RecursionError):
            content = json.dumps(content, ensure_ascii=False)
    else:
        content = text_or_number(raw, key)
    message = {"role": role, "content": content} | {name: raw[name] for name in raw if name not in _READ_KEYS}
    if thought.strip() and not _opens_with(content, thought):  # some records hold it in both places
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [_call(_decoded(call, "tool_calls"), next(numbers)) for call in calls]
    if raw.get("train_detail") or raw.get("training_detail"):
        raise InputError("marks parts of its text for training, and a turn is learnt whole; use `weight`")
    weights = [_weight(raw, name) for name in _WEIGHT_KEYS if name in raw]
    return message, all(weights)


def _weight(raw: Message, key: str) -> bool:
    if (weight := _WEIGHTS.get(str(raw[key]).strip().lower())) is None:
        raise InputError(f"`{key}` should be 0 or 1, not {raw[key]!r:.40}")
    return weight


def _opens_with(content: str, thought: str) -> bool:
    inline, closed, _ = content.partition("</think>")
    return bool(closed) and inline.strip().removeprefix("<think>").strip() == thought.strip()


def _parts(parts: list[Message]) -> tuple[str, str, list[str]]:
    """The text, the reasoning and the tool calls in a list of content parts."""
    found: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in parts:
        if not (kind := _PART_KINDS.get(str(part["type"]))):
            raise InputError(f"has a part of type {part['type']!r:.40}, and only text is trained on")
        found[kind].append(text_field(part, next((key for key in ("value", "thinking") if key in part), "text")))
    return "".join(found["text"]), "".join(found["reasoning"]), found["tool_call"]


def _call(call: Any, number: int) -> Message:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise InputError(f"a tool call should be a JSON object with `name` and `arguments`, not {call!r:.40}")
    arguments = _decoded(function.get("arguments", function.get("parameters")), "arguments") or {}
    if not isinstance(arguments, dict):
        raise InputError(f"`arguments` should be a JSON object, not {arguments!r:.40}")
    function = {"name": text_field(function, "name"), "arguments": arguments}
    return {"id": call.get("id") or f"call{number:05d}", "type": "function", "function": function}
