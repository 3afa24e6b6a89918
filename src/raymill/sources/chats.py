"""Chats to labelled tokens, by one rule: a turn is trained after exactly the tokens that inference would give."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from raymill.errors import InputError
from raymill.sources.encoding import load_encoder, too_long, unpacked
from raymill.sources.messages import Chat, Message
from raymill.sources.templates import Template, cannot_show, made_up_call, made_up_tool

# A chat's turns are rendered after about this many messages, and not after all, which would take quadratic time.
_WINDOW = 12
_MARK = re.compile(r"qz\d+[a-z]+zq")


class Turn(NamedTuple):
    context: str  # what the prompt adds to the turns before
    text: str
    stop: str


# Turns that share an example, as each one's prompt begins with those before.
type Thread = list[Turn]
# For each turn, cut at control tokens: its context from the stop token before it; the last piece of that and the turn.
type _Pieces = list[tuple[list[str], list[str], Turn]]


@lru_cache(2)
def load_labeller(assets: str, today: str | None) -> "Labeller":
    return Labeller(Template(load_encoder(assets), today))


class Labeller:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._checked: set[tuple[object, ...]] = set()

    def prompt(self, chat: Chat) -> list[int]:
        """What a model is given to answer the chat."""
        fitted = self.template.fitted(chat)
        text = self.template.render(fitted.messages, True, fitted)
        self._check(
            Chat(
                [*fitted.messages, {"role": "assistant", "content": "a"}],
                [len(chat.messages)],
                fitted.tools,
                fitted.options,
            )
        )
        return unpacked(self.template.control.ids([text])[text])

    def threads(self, chat: Chat, context: int | None = None) -> list[Thread]:
        """The text of a chat's examples. It may refuse a chat that is longer than the model's `context`."""
        if not chat.learnt:
            return []
        chat = self.template.fitted(chat)
        if context and chat.learnt[-1] > _WINDOW:  # before each of its turns is perhaps made an example of its own
            text = self.template.render(chat.messages[: chat.learnt[-1]], True, chat)
            if len(text) > context and (count := len(self.template.control.ids([text])[text]) // 4) > context:
                raise InputError(too_long(count, context))
        threads = self._threads(chat)
        self._check(chat)
        return threads

    def _threads(self, chat: Chat, window: int | None = _WINDOW) -> list[Thread]:
        messages, render = chat.messages, self.template.turn
        head = next((at + 1 for at, message in enumerate(messages) if message["role"] == "user"), len(messages))
        threads: list[Thread] = []
        ends: list[int] = []
        start, shown = head, ""
        for number, at in enumerate(chat.learnt):
            if window and number > 1 and at - start > window and chat.learnt[number - 2] > start:
                start = chat.learnt[number - 2]
                shown = "".join(render(messages[:head] + messages[start : ends[-1] + 1], chat))
            prompt, text, stop = render(messages[: min(head, at + 1)] + messages[start : at + 1], chat)
            if threads and prompt.startswith(shown):
                threads[-1].append(Turn(prompt[len(shown) :], text, stop))
                ends[-1] = at
            else:
                threads.append([Turn(prompt, text, stop) if start == head else Turn(*render(messages[: at + 1], chat))])
                ends.append(at)
            shown = prompt + text + stop
        # A template may look further back than the window, for instance to number its tool calls.
        for thread, end in zip(threads, ends, strict=True) if start > head else ():
            if len(thread) > 1 and "".join(chain(*thread)) != "".join(render(messages[: end + 1], chat)):
                return self._threads(chat, None)
        return threads

    def _check(self, chat: Chat) -> None:
        """Refuses what the template would leave out. It renders the chat's outline with a mark for each text."""
        messages = chat.messages[: chat.learnt[-1] + 1]
        outline = [
            (m["role"], not m["content"], "reasoning_content" in m, len(m.get("tool_calls", ()))) for m in messages
        ]
        if (key := (*outline, *chat.learnt, bool(chat.tools), repr(chat.options))) in self._checked:
            return
        wanted: dict[str, str] = {}

        def mark(at: int, kind: str, what: str) -> str:
            wanted[text := f"qz{at}{kind}zq"] = what
            return text

        made_up: list[Message] = []
        for at, (role, empty, thinks, calls) in enumerate(outline):
            what = (
                f"the {role}'s message"
                if role != "assistant"
                else "the assistant's text" + " beside a tool call" * bool(calls)
            )
            made_up.append({"role": role, "content": "" if empty else mark(at, "text", what)})
            made_up[-1] |= (
                dict.fromkeys(("reasoning_content", "thinking"), "Hm.") if thinks and at in chat.learnt else {}
            )
            made_up[-1] |= {"name": "f", "tool_call_id": "call00001"} if role == "tool" else {}
            if calls:
                what = "a tool call" + " beside another" * (calls > 1)
                made_up[-1]["tool_calls"] = [made_up_call("f", mark(at, "call" + "s" * n, what)) for n in range(calls)]
        tools = [made_up_tool(mark(0, "tool", "the list of `tools`"))] if chat.tools else None
        threads = self._threads(Chat(made_up, chat.learnt, tools, chat.options))
        found = {text for thread in threads for turn in thread for text in _MARK.findall(turn.context + turn.text)}
        for text in wanted:
            if text not in found:
                raise cannot_show(wanted[text])
        self._checked.add(key)

    def examples(self, chats: Sequence[list[Thread]]) -> list[list[np.ndarray]]:
        """The examples of each chat. Text that recurs between control tokens is tokenized once."""
        cut = [[self._pieces(thread) for thread in threads] for threads in chats]
        known = self.template.control.ids(
            piece for threads in cut for thread in threads for asked, written, _ in thread for piece in asked + written
        )
        return [[example for thread in threads for example in self._labelled(thread, known)] for threads in cut]

    def _pieces(self, thread: Thread) -> _Pieces:
        split, pieces, lead = self.template.control.split, [], ""
        for turn in thread:
            asked = split(lead + turn.context)
            pieces.append((asked, split(asked[-1] + turn.text + turn.stop), turn))
            lead = turn.stop
        return pieces

    def _labelled(self, thread: _Pieces, known: dict[str, bytes]) -> list[np.ndarray]:
        examples: list[np.ndarray] = []
        ids, spans = bytearray(), list[slice]()
        for asked, written, turn in thread:
            ids[-4:] = b"".join(map(known.__getitem__, asked[:-1]))  # the context begins with the stop token again
            opening, begin = known[asked[-1]], len(ids)
            ids += b"".join(map(known.__getitem__, written))
            first = (begin + len(opening)) // 4
            if ids.startswith(opening, begin):
                spans.append(slice(first, len(ids) // 4))
            else:  # the turn's first token merges with the prompt's last, which only later turns' prompts may show
                (own,) = self.template.control.ids([turn.text + turn.stop], following=True).values()
                examples.append(_example(ids[:begin] + opening + own, [*spans, slice(first, None)]))
                spans = []
        return [*examples, _example(ids, spans)] if spans else examples


def _example(ids: bytearray, labelled: list[slice]) -> np.ndarray:
    tokens = np.frombuffer(ids, np.int32)
    example = ~tokens
    for span in labelled:
        example[span] = tokens[span]
    return example
