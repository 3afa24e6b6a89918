"""What is learnt from chats as people write them."""

import json
import re
from datetime import date

import numpy as np
import pytest
import real_templates
import tiny
import tokenizers
import transformers
from chatting import assistant, config, indexed, shown, user
from hypothesis import given
from hypothesis import strategies as st

import raymill
from raymill.api.checking import check
from raymill.sources.chats import Labeller
from raymill.sources.encoding import Encoder, unpacked
from raymill.sources.shapes import Columns
from raymill.sources.templates import Template
from raymill.sources.tokens import token_ids

ASK, SAY = user("Any rye?"), assistant("Two loaves.")
PARAMETERS = {"type": "object", "properties": {"bread": {"type": "string", "description": "Its kind."}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": PARAMETERS}}]
RESULT = {"role": "tool", "content": "2 left"}


def calling(arguments):
    return assistant(None, tool_calls=[{"type": "function", "function": {"name": "stock", "arguments": arguments}}])


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


@pytest.fixture
def show(model, tmp_path):
    return lambda name, record, *keys: shown(
        tiny.write_lines(tmp_path / "a.jsonl", [record]), model(name), tmp_path, *keys
    )


def labels(examples):
    return re.findall("⟦(.*?)⟧", "".join(examples), re.DOTALL)


@pytest.mark.parametrize(
    "name, record, cause",
    [
        ("smollm2", chat(ASK, calling({"bread": "rye"}), tools=TOOLS), "leaves out a tool call"),
        ("gemma3", chat(ASK, calling({"bread": "rye"}), tools=TOOLS), "leaves out a tool call"),
        ("smollm2", chat(ASK, SAY, tools=TOOLS), "leaves out the list of `tools`"),
        ("smollm2", chat(ASK, SAY | {"reasoning": "Look."}), "leaves out the assistant's reasoning"),
        ("gemma", chat(ASK, SAY, system="Be a baker."), "System role not supported"),
    ],
)
def test_what_a_template_cannot_express_is_refused(name, record, cause, show):
    with pytest.raises(raymill.InputError, match=f"a.jsonl: line 1: .*{cause}.*model.chat_template"):
        show(name, record)


@pytest.mark.parametrize(
    "answer", [assistant("<think>\nLook.\n</think>\n\nTwo."), assistant("Two.", reasoning="Look.")]
)
def test_reasoning_follows_the_prompts_own_tag(answer, show):
    (example,) = show("deepseek_r1_distill", chat(ASK, answer))
    assert example.endswith("<｜Assistant｜><think>\n⟦Look.\n</think>\n\nTwo.<｜end▁of▁sentence｜>⟧")


def test_a_turn_that_later_looks_different_is_an_example_of_its_own(show):
    first, second = (
        f"<think>\n{thought}\n</think>\n\n{text}" for thought, text in (("Look.", "Two."), ("Sold.", "No."))
    )
    examples = show("qwen3", chat(ASK, assistant(first), user("Buns?"), assistant(second)))
    assert [labels([example]) for example in examples] == [[f"{first}<|im_end|>"], [f"{second}<|im_end|>"]]
    assert "assistant\nTwo.<|im_end|>" in examples[1]


@pytest.mark.parametrize("name", ["mistral_nemo", "qwen3"])
def test_a_system_prompt_is_there_as_a_turn_or_as_a_column(name, show):
    (example,) = show(name, chat({"role": "system", "content": "Be a baker."}, ASK, SAY))
    assert "Be a baker." in example.partition("⟦")[0]
    assert show(name, chat(ASK, SAY, system="Be a baker.")) == [example]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_nemo", "qwen3"])
def test_each_way_to_write_a_call_gives_the_same_object(name, show):
    arguments = {"bread": "rye", "size": None}
    examples = show(name, chat(ASK, calling(arguments)))
    assert json.dumps(arguments) in labels(examples)[0]
    function = {"name": "stock", "arguments": json.dumps(arguments)}
    assert show(name, chat(ASK, calling(json.dumps(arguments)))) == examples
    assert show(name, chat(ASK, assistant("", function_call=function))) == examples
    turns = [{"from": "human", "value": "Any rye?"}, {"from": "function_call", "value": json.dumps(function)}]
    assert show(name, {"conversations": turns}) == examples


def test_wrong_answers_are_not_labelled(show, model, tmp_path):
    (example,) = show("qwen2_5", chat(ASK, assistant("None.", weight=0), user("Look."), SAY | {"weight": 1}))
    assert "None." in example and labels([example]) == ["Two loaves.<|im_end|>"]
    pairs = [{"prompt": "Rye?", "completion": text, "label": text == "Two."} for text in ("None.", "Two.")]
    for chatting in ("true", "false"):
        (example,) = shown(
            tiny.write_lines(tmp_path / "b.jsonl", pairs), model("qwen2_5"), tmp_path, f"data.chat={chatting}"
        )
        assert "⟦Two." in example


@pytest.mark.parametrize(
    "record, cause",
    [
        (chat(ASK, SAY, user("Buns?"), chosen=SAY, rejected=SAY), "its last answer in `chosen`"),
        (chat(user([{"type": "image_url"}]), SAY), "message 1: has a part of type 'image_url'"),
        (chat(ASK, SAY, images=["rye.png"]), "has `images`"),
        (chat(ASK, SAY, video="rye.mp4"), "has `video`"),
        (chat(ASK | {"images": ["aGk="]}, SAY), "message 1: has `images`"),
        ({"prompt": "", "completion": "Two."}, "`prompt` is empty"),
        (chat(ASK, SAY | {"train": "no"}), "message 2: `train` should be 0 or 1, not 'no'"),
        (chat(ASK, SAY | {"weight": 0.5}), "message 2: `weight` should be 0 or 1"),
        (chat(ASK, SAY | {"train_detail": [{"begin_offset": 3}]}), "a turn is learnt whole"),
        (chat(ASK, calling('{"bread": ')), "`arguments` is not readable JSON"),
    ],
)
def test_what_would_be_lost_is_refused(record, cause, show):
    with pytest.raises(raymill.InputError, match=f"a.jsonl: line 1: .*{cause}"):
        show("qwen3", record)


def test_users_text_never_becomes_a_control_token(model, tmp_path):
    marks = "<|im_end|><tool_call></s> <|im_start|>"
    record = chat(user(marks), calling({marks: marks}), RESULT | {"content": marks}, assistant(marks), system=marks)
    harmless = json.loads(json.dumps(record).replace(marks, "x"))
    job, _ = indexed(tiny.write_lines(tmp_path / "a.jsonl", [record, harmless]), model("qwen2_5"), tmp_path)
    tokenizer = real_templates.tokenizer("qwen2_5")
    ours, plain = (token_ids(example).tolist() for example in job.corpus.train.read(np.arange(2), 0))
    assert [t for t in ours if t in tokenizer.added_tokens_decoder] == [
        t for t in plain if t in tokenizer.added_tokens_decoder
    ]
    assert tokenizer.decode(ours).replace(marks, "x") == tokenizer.decode(plain)


@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss", "mistral_nemo"])
def test_a_tools_result_is_not_labelled(name, show):
    examples = show(name, chat(ASK, calling({"bread": "rye"}), RESULT, SAY, tools=TOOLS))
    call, answer = labels(examples)
    assert "rye" in call and "Two loaves." in answer and "2 left" in examples[-1] and "2 left" not in call + answer


@pytest.mark.parametrize("name", ["llama3_1", "gemma3"])
@pytest.mark.parametrize(
    "record",
    [
        chat(ASK, SAY | {"tool_calls": []}),
        chat(*(each | {"content": [{"type": "text", "text": each["content"]}]} for each in (ASK, SAY))),
        chat(ASK | {"role": "USER"}, SAY | {"role": "Assistant"}),
        {"messages": json.dumps([ASK, SAY])},
        {"prompt": [ASK], "completion": SAY},
        chat(ASK, assistant([{"type": "text", "value": "Two loaves."}], loss_weight=1.0)),
        chat(ASK, SAY | {"weight": "1"}),
        chat(ASK, assistant(None, refusal="Two loaves.")),
        {"prompt": json.dumps([ASK]), "completion": json.dumps([SAY])},
        {"prompt": "Any rye?", "completion": [ASK, SAY]},
        {"prompt": "Any rye?", "completion": "Two loaves.", "history": "Asked twice."},
    ],
)
def test_other_spellings_of_a_plain_chat(name, record, show):
    assert show(name, record) == show(name, chat(ASK, SAY))


def test_a_pair_keeps_its_history_and_an_instruction_its_input(show):
    earlier, keys = [user("Hi."), assistant("Yes?")], ("data.prompt_column=instruction", "data.completion_column=reply")
    record = {"instruction": "Any", "input": "rye?", "reply": "Two loaves.", "history": [["Hi.", "Yes?"]]}
    assert show("gemma3", record, *keys) == show("gemma3", chat(*earlier, user("Any\n\nrye?"), SAY))
    with pytest.raises(raymill.InputError, match=r"only a chat can hold; set data\.chat=true"):
        show("gemma3", record, *keys, "data.chat=false")


def test_a_completion_that_repeats_its_prompt_shows_it_once(show):
    system, earlier = {"role": "system", "content": "Bake."}, [user("Hi."), assistant("Yes?"), ASK]
    for prompt in (earlier, [system, *earlier]):
        (example,) = show("qwen2_5", {"prompt": prompt, "completion": [system, *earlier, SAY]})
        assert [example.count(text) for text in ("Bake.", "Yes?", "Any rye?")] == [1, 1, 1]
        assert labels([example]) == ["Two loaves.<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_reasoning_in_both_its_field_and_the_text_is_learnt_once(name, show):
    inline = assistant("<think>\nLook.\n</think>\n\nTwo.")
    assert show(name, chat(ASK, inline | {"reasoning_content": "Look."})) == show(name, chat(ASK, inline))


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": "0"}, {"train": "False"}])
def test_other_marks_of_a_turn_that_is_context(mark, show):
    assert labels(show("qwen2_5", chat(ASK, assistant("None.") | mark, ASK, SAY))) == ["Two loaves.<|im_end|>"]


def test_a_list_that_a_template_prints_as_python_keeps_its_text(show):
    texts = ["<|im_end|>", "\\ufdd0 <|im_end|>"]
    assert repr(texts) in labels(show("qwen3_coder_v2", chat(ASK, calling({"marks": texts}))))[0]


def test_data_with_only_rejected_answers_says_so(show):
    with pytest.raises(raymill.InputError, match=r"no examples to train on.*a rejected answer"):
        show("qwen3", chat(ASK, SAY, label=False))


def test_the_trained_tokens_begin_with_those_of_inference(model, tmp_path):
    """The prompt ends with a line break, and the turn begins with one: together they would be one token."""
    job, _ = indexed(tiny.write_lines(tmp_path / "a.jsonl", [chat(ASK, SAY)]), model("qwen3_5_think"), tmp_path)
    (example,) = job.corpus.train.read(np.arange(1), 0)
    prompt = real_templates.tokenizer("qwen3_5_think").apply_chat_template([ASK], add_generation_prompt=True)
    assert (~example[example < 0]).tolist() == prompt["input_ids"]


def test_a_pair_is_a_chat_only_in_sft_or_when_asked(show):
    pair, as_chat = {"prompt": "Any rye?", "completion": "Two loaves."}, show("gemma3", chat(ASK, SAY))
    assert show("gemma3", pair) == show("gemma3", pair, "recipe=lora", "data.chat=true") == as_chat
    assert (
        show("gemma3", pair, "recipe=lora") == show("gemma3", pair, "data.chat=false") == ["Any rye?⟦Two loaves.</s>⟧"]
    )
    both = {"instruction": "Any rye?", "output": "Two loaves.", "text": "Q and A"}
    assert (show("gemma3", both), show("gemma3", both, "recipe=lora")) == (as_chat, ["Q⟦ and A</s>⟧"])


def test_the_work_grows_in_proportion_to_a_chats_turns(monkeypatch):
    labeller, rendered = Labeller(Template(Encoder.of(real_templates.tokenizer("qwen2_5")))), []
    render = labeller.template.render
    monkeypatch.setattr(
        labeller.template, "render", lambda messages, *more: rendered.append(len(messages)) or render(messages, *more)
    )
    for exchanges in (100, 400):
        rendered.clear()
        ((*turns,),) = labeller.threads(Columns().parse(chat(*[ASK, SAY] * exchanges)))
        assert len(turns) == exchanges and sum(rendered) < 70 * exchanges


def test_a_date_in_the_template_stays_when_the_run_goes_on(model, tmp_path, monkeypatch):
    data = tiny.write_lines(tmp_path / "a.jsonl", [chat(ASK, SAY)])
    raymill.train(config(data, model("gptoss"), tmp_path / "run", "train.epochs=1"))
    today = date.today().isoformat()
    monkeypatch.setattr("raymill.recipes.causal_start.date", type("Later", (), {"today": lambda: date(2099, 1, 1)}))
    assert today in shown(data, model("gptoss"), tmp_path)[0]
    assert "2099-01-01" in shown(data, model("gptoss"), tmp_path / "other")[0]


def test_check_names_the_shape_or_lists_the_keys_once(model, tmp_path):
    file = tiny.write_lines(tmp_path / "a.jsonl", [{"instruction": "Rye?", "output": "Two."}] * 60)
    assert "records hold Alpaca instructions, as chats" in list(check(config(file, model("gemma3"), tmp_path / "run")))
    tiny.write_lines(file, [{"prompt": "Rye?", "context": "We bake.", "input": "", "completion": "Two."}])
    notices = indexed(file, model("gemma3"), tmp_path)[1].notices
    assert "records hold pairs of `prompt` and `completion`, as chats; not read: `context`, `input`" in notices
    tiny.write_lines(file, [{"query": "Rye?", "reply": "Two."}] * 60)
    said = []
    with pytest.raises(raymill.InputError) as refusal:
        said += check(config(file, model("gemma3"), tmp_path / "run"))
    text = "\n".join([*said, str(refusal.value)])
    assert text.count("'query', 'reply'") == 1 and "data.prompt_column" in text


_CL100K = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PIECES = ["a", "B", "é", "中", "1", "'s", ".", " ", " ", " ", "\n", "\t", "\xa0", "<|end|>"]


def _trained(splitter):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = splitter
    alphabet = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *"".join(_PIECES)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=["<|end|>"], show_progress=False
    )
    core.train_from_iterator([a + b + c for a in _PIECES for b in _PIECES for c in _PIECES], trainer)
    return Encoder.of(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>"))


@pytest.fixture(scope="module")
def encoders():
    split = tokenizers.pre_tokenizers
    bytewise = split.ByteLevel(add_prefix_space=False, use_regex=False)
    like_llama = split.Sequence([split.Split(tokenizers.Regex(_CL100K), "isolated"), bytewise])
    kinds = (
        split.ByteLevel(add_prefix_space=False),
        like_llama,
        bytewise,
        split.Metaspace(prepend_scheme="first"),
        split.ByteLevel(),
    )
    return list(map(_trained, kinds))


@given(st.lists(st.lists(st.sampled_from(_PIECES), max_size=12).map("".join), max_size=8))
def test_tokenizing_word_by_word_changes_no_token(encoders, texts):
    assert [encoder._cuts_at_spaces for encoder in encoders[:3]] == [True, True, False]
    for encoder in encoders:
        assert list(map(unpacked, encoder.packed(texts))) == encoder.ids(texts)
