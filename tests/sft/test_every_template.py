"""The rule for labels on each of trl's chat templates, against transformers' own `apply_chat_template`."""

import json
import re
from functools import cache

import numpy as np
import pytest
import real_templates
from hypothesis import given, settings
from hypothesis import strategies as st

from raymill.errors import InputError
from raymill.sources.chats import Labeller
from raymill.sources.encoding import Encoder
from raymill.sources.shapes import Columns
from raymill.sources.templates import Template
from raymill.sources.tokens import token_ids

PARAMETERS = {
    "type": "object",
    "properties": {"item": {"type": "string", "description": "Its name."}},
    "required": ["item"],
}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": PARAMETERS}}]
CAUSES = re.compile(
    r"the chat template( leaves out \w| refuses it \(.|'s prompt leaves no room).*model\.chat_template", re.S
)


@cache
def labeller(name):
    return Labeller(Template(Encoder.of(real_templates.tokenizer(name))))


def label(name, record):
    return labeller(name).examples([labeller(name).threads(Columns().parse(record))])[0]


@st.composite
def chats(draw, plain):
    """Each text begins with a word of its own, by which it is found again."""
    numbers = iter(range(1000))

    def text(kind):
        return f"{kind}{next(numbers)}x{draw(st.sampled_from(['', ' so', '.', ' é ☃', '\n\nb', ' 1']))}"

    def maybe():
        return not plain and draw(st.booleans())

    messages, record = [{"role": "system", "content": text("Sys")}] if maybe() else [], {}
    thinks, calls = maybe(), maybe()
    for _ in range(draw(st.sampled_from([1, 2, 3, 11]))):
        messages.append({"role": "user", "content": text("Ask")})
        if calls and maybe():
            call = {"name": "stock", "arguments": {"item": text("Arg").split()[0]}}
            number, record["tools"] = f"id{next(numbers):07d}", TOOLS
            calling = [{"id": number, "type": "function", "function": call}]
            messages.append({"role": "assistant", "content": "", "tool_calls": calling})
            messages.append({"role": "tool", "name": "stock", "tool_call_id": number, "content": text("Res")})
        messages.append({"role": "assistant", "content": text("Say")})
        if thinks and maybe():
            messages[-1] |= dict.fromkeys(("reasoning_content", "thinking"), text("Why"))
        if maybe() and maybe():
            messages[-1]["weight"] = 0
    return record | {"messages": messages}


def words(value):
    return set(re.findall(r"(?:Sys|Ask|Arg|Res|Say|Why)\d+x", value if isinstance(value, str) else json.dumps(value)))


def assert_follows_the_rule(name, record, examples):
    tokenizer, messages = real_templates.tokenizer(name), record["messages"]
    spans = [
        (token_ids(example[:start]).tolist(), example[start:end].tolist())
        for example in examples
        for start, end in np.flatnonzero(np.diff(example >= 0, prepend=False, append=False)).reshape(-1, 2)
    ]
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1)]
    assert len(spans) == len(turns)
    for at, (context, labels) in zip(turns, spans, strict=True):
        shown = [{key: value for key, value in message.items() if key != "weight"} for message in messages[:at]]
        prompt = tokenizer.apply_chat_template(shown, record.get("tools"), add_generation_prompt=True, tokenize=False)
        # A template without a field for reasoning gets it within the text.
        if not any("thinking" in message for message in shown) or labeller(name).template._has_thought_field:
            assert tokenizer.decode(context) == prompt
            assert context == tokenizer.encode(prompt, add_special_tokens=False)
        assert words(tokenizer.decode(labels)) == words(messages[at])
        stops = labeller(name).template.stop_ids
        assert labels[-1] in stops and not set(labels[:-1]) & set(stops)
        assert labels[-1] in tokenizer.added_tokens_decoder


@pytest.mark.parametrize("name", real_templates.NAMES)
@settings(max_examples=6)
@given(record=chats(plain=False) | chats(plain=True))
def test_a_chat_is_labelled_by_the_rule_or_refused_with_its_cause(name, record):
    try:
        examples = label(name, record)
    except InputError as error:
        assert CAUSES.match(str(error)), str(error)
    else:
        assert_follows_the_rule(name, record, examples)


def test_nine_in_ten_templates_take_plain_chats():
    texts = "Ask1x", "Say2x", "Ask3x", "Say4x"
    record = {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}
    refused = []
    for name in real_templates.NAMES:
        try:
            assert_follows_the_rule(name, record, label(name, record))
        except InputError as error:
            refused.append((name, str(error)))
    assert len(real_templates.NAMES) > 100 and len(refused) <= len(real_templates.NAMES) // 10, refused
