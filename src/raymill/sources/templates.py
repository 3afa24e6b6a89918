"""A chat template: the prompt that it gives a model, and the turn that the model should then write.

Nothing here knows a model's name. What a template does is found by rendering made-up messages.
"""

import os
import re
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from jinja2.runtime import LoopContext

from raymill.errors import InputError, blame
from raymill.sources.control_tokens import ControlTokens
from raymill.sources.encoding import Encoder
from raymill.sources.messages import Chat, Message

# Reasoning within an answer's text. Where the prompt opens the thought, only its closing tag is there.
_THOUGHT = re.compile(r"(\s*<think>|(?=.*\n</think>\n))(.*?)</think>(.*)", re.DOTALL)
_UNIT = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_ANSWER, _REASON = "qzanswerzq", "qzreasonzq"
_USER = {"role": "user", "content": "Hello"}
_PLAIN = {"role": "assistant", "content": _ANSWER}
_THINKING = _PLAIN | {"reasoning_content": _REASON, "thinking": _REASON}


def made_up_tool(name: str) -> Message:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "F.", "parameters": parameters}}


def made_up_call(name: str, argument: str) -> Message:
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"a": argument}}}


def cannot_show(what: str) -> InputError:
    return InputError(f"the chat template leaves out {what}; set model.chat_template to one that shows it")


def _shared(a: Any, b: Any) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 (these are no paths)


def _holds(text: str, part: str) -> bool:
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


@lru_cache(4)
def _compiled(source: str) -> Any:
    """The template in transformers' sandbox, with a shortcut past its slow checks of `message.role` and the like."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    with blame("the chat template is not valid Jinja; set model.chat_template", TemplateError):
        checked = _compile_jinja_template(source).environment

    def attribute(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else checked.undefined(obj=owner, name=name)
        if type(owner) is LoopContext and name in ("first", "last", "index", "index0"):
            return getattr(owner, name)
        return checked.getattr(owner, name)

    environment = checked.overlay()
    environment.getattr = attribute
    return environment.from_string(source)


class Template:
    def __init__(self, encoder: Encoder, today: str | None = None) -> None:
        """`today` is the date that a template writes, so that a run's examples stay the same from day to day."""
        tokenizer = encoder.tokenizer
        if not tokenizer.chat_template:
            raise InputError("holds a chat, but the model has no chat template; set model.chat_template")
        sources = [tokenizer.get_chat_template(None, tools) for tools in (None, [made_up_tool("f")])]
        self.encoder, self._source, self._eos = encoder, "".join(sources), tokenizer.eos_token
        self.control = ControlTokens(encoder, self._source)
        self._compiled = list(map(_compiled, sources))
        self._variables = {**self._compiled[0].globals, **tokenizer.special_tokens_map, "documents": None}
        if today:
            self._variables["strftime_now"] = date.fromisoformat(today).strftime

    def render(self, messages: list[Message], prompting: bool, chat: Chat | None = None) -> str:
        """The messages as text, with the tools and options of `chat`. `prompting` adds the generation prompt."""
        tools, options = (chat.tools, chat.options) if chat else (None, {})
        variables = (
            self._variables | options | {"messages": messages, "tools": tools, "add_generation_prompt": prompting}
        )
        template = self._compiled[bool(tools)]
        try:
            text = "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"the chat template refuses it ({error!s:.300}); mend it, or set model.chat_template"
            ) from error
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("is not valid Unicode: it has half of a surrogate pair") from error
        return text

    def fitted(self, chat: Chat) -> Chat:
        """The chat as this template takes it: escaped, and with reasoning where the template looks for it."""
        escape = self.control.escape
        options = {key: escape(value) for key, value in chat.options.items()}
        return Chat(list(map(self._fitted, chat.messages)), chat.learnt, escape(chat.tools), options)

    def _fitted(self, original: Message) -> Message:
        escape = self.control.escape
        message: Message = {key: escape(value) for key, value in original.items()}
        if message["role"] == "developer" and "developer" not in self._source:
            message["role"] = "system"
        if message["role"] != "assistant":
            return message
        if "reasoning_content" in message:
            if not self._has_thought_field and "</think>" in self._source:
                message["content"] = (
                    f"<think>\n{message.pop('reasoning_content').strip()}\n</think>\n\n{message['content']}"
                )
        elif "</think>" in original["content"] and (inline := _THOUGHT.match(original["content"])):
            opening, thought, answer = inline[1], escape(inline[2]), escape(inline[3])
            if self._has_thought_field:
                message |= {"content": answer.lstrip()} | (
                    {"reasoning_content": thought.strip()} if thought.strip() else {}
                )
            else:
                message["content"] = f"{opening}{thought}</think>{answer}"
        return message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message

    @cached_property
    def _has_thought_field(self) -> bool:
        with suppress(InputError):
            return _REASON in self.render([_USER, _THINKING], False)
        return False

    def _after(self, *messages: Message) -> tuple[str, str]:
        """What follows the first message's made-up text: when it ends the chat, and when the second follows."""
        chat = Chat([], [], [made_up_tool("f")] if "tool_calls" in messages[0] else None)
        last, followed = (self.render([_USER, *messages[:count]], count == 2, chat) for count in (1, 2))
        return last.rpartition(_ANSWER)[2], followed.rpartition(_ANSWER)[2]

    @cached_property
    def stop(self) -> str:
        """The token that ends a turn: the template's own, else the one that opens the next turn, else the EOS."""
        last, followed = self._after(_PLAIN, _USER)
        always = last[: _shared(last, followed)]
        if self._eos in (tokens := self.control.within(always)):
            return str(self._eos)
        if tokens and last == self.render([_USER], True).rpartition(_USER["content"])[2]:
            return tokens[0]  # the rest is a prompt that the template always adds
        if tokens:  # the last of those that stand together
            return [token for count, token in enumerate(tokens, 1) if "".join(tokens[:count]) in always][-1]
        return (self.control.within(last) or [self.control.at(followed.lstrip(), 0) or self._eos])[-1]

    @cached_property
    def call_stop(self) -> str:
        """The token that ends a turn with tool calls."""
        calling = {"role": "assistant", "content": "", "tool_calls": [made_up_call("f", _ANSWER)]}
        with suppress(InputError, IndexError):
            last, followed = self._after(
                calling, {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "1"}
            )
            if self.stop not in last:
                closes = self.stop in self._after(_PLAIN, _USER)[0]
                return (
                    self.control.within(last)[-1]
                    if closes
                    else self.control.at(followed[len(last) :].lstrip(), 0) or self.stop
                )
        return self.stop

    @property
    def stop_ids(self) -> list[int]:
        return sorted(set(self.encoder.tokenizer.convert_tokens_to_ids([self.stop, self.call_stop])))

    def turn(self, messages: list[Message], chat: Chat | None = None) -> tuple[str, str, str]:
        """Of the last message: the prompt that inference would give, what the model should write, and its stop."""
        message, prompt, whole = (
            messages[-1],
            self.render(messages[:-1], True, chat),
            self.render(messages, False, chat),
        )
        text = whole[len(prompt) :] if whole.startswith(prompt) else self._realigned(messages, prompt, whole, chat)
        inline = _THOUGHT.match(message["content"]) if "</think>" in message["content"] else None
        thought, answer = inline.group(2, 3) if inline else (message.get("reasoning_content", ""), message["content"])
        if prompt[-16:].rstrip().endswith("<think>") and "</think>" not in text:
            text = f"{thought.strip()}\n</think>\n\n{text.lstrip()}"
        stop = self.call_stop if "tool_calls" in message else self.stop
        text = text.rpartition(stop)[0] if stop in text else text
        if not _holds(text, thought):
            raise cannot_show("the assistant's reasoning")
        if not _holds(text, answer):
            raise cannot_show("some of the assistant's text")
        return prompt, text, stop

    def _realigned(self, messages: list[Message], prompt: str, whole: str, chat: Chat | None) -> str:
        """The turn in a chat that does not begin as its prompt does."""
        context = prompt[: _shared(prompt, self.render(messages[:-1], False, chat))]
        start = len(context)
        if not whole.startswith(context):  # earlier messages look different once a turn follows them
            before = self.render([*messages[:-1], _PLAIN], False, chat).rpartition(_ANSWER)[0]
            before = before[: _shared(before, whole)]
            ends = (
                before.rfind(context[-size:]) + len(context[-size:])
                for size in (32, 16, 8, 4)
                if context[-size:] in before
            )
            start = next(ends, len(before))
        opening = _UNIT.findall(prompt[len(context) :])
        same = _shared(opening, _UNIT.findall(whole[start : start + 2 * len(prompt) - 2 * len(context) + 64]))
        unmatched = "".join(opening[same:]).strip()
        if unmatched and "reasoning_content" in messages[-1] and not unmatched.endswith("<think>"):
            raise InputError(
                "the chat template's prompt leaves no room for reasoning; give the record `chat_template_kwargs` "
                'such as {"enable_thinking": true}, or set model.chat_template'
            )
        return whole[start + len("".join(opening[:same])) :]

    def answer(self, turn: str) -> str:
        """A turn that a model wrote, without its reasoning and the marks around its text."""
        opening, _, closing = self.turn([_USER, _PLAIN])[1].partition(_ANSWER)
        after_thought = ""
        with suppress(InputError):
            after_thought = self.turn([_USER, _THINKING])[1].partition(_REASON)[2].partition(_ANSWER)[0].strip()
        if after_thought and after_thought in turn:
            turn = turn.partition(after_thought)[2]
        elif inline := _THOUGHT.match(turn):
            turn = inline[3]
        return turn.strip().removeprefix(opening.strip()).removesuffix(closing.strip()).strip()
